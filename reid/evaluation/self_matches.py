"""Recognize images that are in both query and gallery, when only their embeddings are known."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid.evaluation.ranking import get_chunk_row_count
from reid.evaluation.verification import TIE_TOLERANCE
from reid.models.distance import prepare_cosine_distance

# The cosine distance of unit vectors that are 5e-4 apart. That covers another batch size, or a cast to float16.
MAX_SELF_DISTANCE = 5e-4**2 / 2
MAX_BLOCK_QUERIES = 256


def infer_image_ids(
    query: Tensor, gallery: Tensor, query_identities: np.ndarray, gallery_identities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return image ids for the rows of `query` and `gallery` (images, width), equal where two rows are one image.

    Rows are one image if they have the same identity and the same embedding, up to scale and rounding. If another
    identity has that embedding too, the model has collapsed and equality proves nothing. The query then gives up one
    such match (unless it is the only one) and keeps the others as ties, so that it still gets a score.
    """
    query_ids, gallery_ids = np.full(len(query), -1), np.arange(len(gallery))
    compute_gallery_distances = prepare_cosine_distance(gallery)
    gallery_counts = np.bincount(gallery_identities, minlength=query_identities.max() + 1)
    for rows, columns in _iterate_identity_blocks(query_identities, gallery_identities, gallery.device):
        block = query[rows].to(gallery.device)
        cosines = F.normalize(block.double(), eps=1e-300) @ F.normalize(gallery[columns].double(), eps=1e-300).T
        is_equal = (cosines >= 1 - MAX_SELF_DISTANCE).cpu().numpy()
        is_equal &= query_identities[rows, None] == gallery_identities[columns]
        has_equal = is_equal.any(1)
        if not has_equal.any():
            continue
        rows, is_equal = rows[has_equal], is_equal[has_equal]
        is_tied = (compute_gallery_distances(block[has_equal]) <= TIE_TOLERANCE).cpu().numpy()
        is_collapsed = (is_tied & (query_identities[rows, None] != gallery_identities)).any(1)

        first_equal = columns[is_equal.argmax(1)]
        is_excluded = ~is_collapsed | (gallery_counts[query_identities[rows]] > 1)
        query_ids[rows[is_excluded]] = first_equal[is_excluded]
        copy_rows, copy_columns = np.nonzero(is_equal & ~is_collapsed[:, None])
        gallery_ids[columns[copy_columns]] = first_equal[copy_rows]
    return query_ids, gallery_ids


def _iterate_identity_blocks(
    query_identities: np.ndarray, gallery_identities: np.ndarray, device: torch.device
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (query indices, gallery indices) of small blocks that together contain every same-identity pair."""
    query_order = np.argsort(query_identities, kind="stable")
    gallery_order = np.argsort(gallery_identities, kind="stable")
    sorted_identities = gallery_identities[gallery_order]
    row_count = min(MAX_BLOCK_QUERIES, get_chunk_row_count(len(gallery_order), device))
    for rows in np.split(query_order, range(row_count, len(query_order), row_count)):
        start, end = np.searchsorted(sorted_identities, [query_identities[rows[0]], query_identities[rows[-1]] + 1])
        columns = gallery_order[start:end]
        yield rows, columns[np.isin(sorted_identities[start:end], query_identities[rows])]
