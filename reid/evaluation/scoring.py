"""Rank a gallery of embeddings for each query embedding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from reid.errors import UserError
from reid.evaluation.metrics import OPERATING_POINT_FIELDS
from reid.evaluation.ranking import RankingResult, RetrievalLabels, rank_queries
from reid.models.distance import Distance, prepare_cosine_distance

VERSION = (
    1  # Part of every evaluation fingerprint. Increment it when the same model and images would score differently.
)


def validate_finite(embeddings: Tensor | np.ndarray, name: str) -> None:
    """Raise `UserError` if `embeddings` (images, ...) contains NaN or infinity. `name` is for the message."""
    # The minimum and maximum propagate NaN and infinity without allocating a mask as large as the input.
    rows = embeddings.reshape(len(embeddings), -1)
    if isinstance(rows, Tensor):
        is_finite = (rows.amin(1).isfinite() & rows.amax(1).isfinite()).cpu().numpy()
    else:
        is_finite = np.isfinite(rows.min(1)) & np.isfinite(rows.max(1))
    if not is_finite.all():
        raise UserError(
            f"{(~is_finite).sum():,} of {len(is_finite):,} {name} embeddings are not finite (NaN or infinity), the "
            f"first in row {is_finite.argmin()}. They cannot be ranked; the model may have diverged or overflowed."
        )


def score_embeddings(
    query: Tensor,
    gallery: Tensor,
    query_labels: RetrievalLabels,
    gallery_labels: RetrievalLabels,
    distance: Distance = prepare_cosine_distance,
    rerank: bool = False,
    neighbor_count: int = 0,
    false_accept_rates: Sequence[float] = tuple(OPERATING_POINT_FIELDS),
) -> RankingResult:
    """Rank `gallery` (images, ...) for each row of `query` (queries, ...), in float32 on the gallery's device.

    With `rerank`, the ranking uses k-reciprocal distances derived from `distance`. See `rank_queries` for the rest.
    """
    validate_finite(query, "query")
    validate_finite(gallery, "gallery")
    device = gallery.device
    if rerank:
        from reid.evaluation.rerank import prepare_reranked_distances

        compute_distances = prepare_reranked_distances(torch.cat([query.to(device), gallery]), len(query), distance)
    else:
        compute_gallery_distances = distance(gallery)

        def compute_distances(chunk: slice, /) -> Tensor:
            return compute_gallery_distances(query[chunk].to(device))

    return rank_queries(compute_distances, query_labels, gallery_labels, device, neighbor_count, false_accept_rates)
