"""Retrieval metrics from chunks of a distance matrix.

The rank of a true match is its position among the query's true matches, plus the number of negatives (gallery images of
other identities) that are at least as close. Counting those is cheaper than sorting the gallery for every query.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reid.errors import UserError
from reid.evaluation.metrics import METRICS, OPERATING_POINT_FIELDS, RetrievalMetrics
from reid.evaluation.verification import TIE_TOLERANCE, OperatingPoint, VerificationAccumulator
from reid.utils.logging import track_progress

CHUNK_DISTANCES = 2**25  # Entries of the distance matrix that are in memory at once on a CPU.
GPU_CHUNK_DISTANCES = 2**26  # Each chunk costs a few synchronizations, so a GPU gets larger ones.
CPU_BLOCK_DISTANCES = 2**20  # Entries counted at once on a CPU, so that repeated passes hit the cache.
MAX_LINEAR_SCANS = 24  # With more true matches per query, sorting the row is faster than one scan per match.

# Maps a slice of queries to their (queries, gallery) distances. The caller may overwrite the result.
type DistanceChunks = Callable[[slice], Tensor]


class RetrievalLabels(NamedTuple):
    """Integer labels, each of shape (images,), of the queries or of the gallery. Both use the same encoding.

    A gallery image with the query's identity is excluded from the query's ranking if it has the same exclusion group,
    the same image id, or a frame that is less than `min_frame_gap` away. A rule whose labels are None does not apply.
    """

    identities: np.ndarray
    exclusion_groups: np.ndarray | None = None  # A camera or a track.
    frames: np.ndarray | None = None  # Offset per sequence, so that frames of different sequences are far apart.
    image_ids: np.ndarray | None = None
    min_frame_gap: int = 0

    def select_rows(self, rows: np.ndarray | slice) -> "RetrievalLabels":
        values: list[Any] = [value[rows] if isinstance(value, np.ndarray) else value for value in self]
        return RetrievalLabels(*values)


@dataclass(frozen=True)
class RankingResult:
    """Per-query metrics, each of shape (queries,) and 0 for a query with no true match, and verification metrics."""

    first_rank: np.ndarray
    average_precision: np.ndarray
    inverse_negative_penalty: np.ndarray  # INP: the number of true matches over the rank of the last one.
    first_match: np.ndarray  # The gallery index of the best-ranked true match, or -1.
    neighbors: np.ndarray  # (queries, neighbor_count) gallery indices, nearest first, padded with -1.
    operating_points: dict[float, OperatingPoint]  # By false-accept rate.


def get_chunk_row_count(column_count: int, device: torch.device) -> int:
    """Return how many rows of a distance matrix with `column_count` columns to hold on `device` at once."""
    return max(1, (GPU_CHUNK_DISTANCES if device.type == "cuda" else CHUNK_DISTANCES) // column_count)


def average_operating_points(draws: Sequence[RankingResult]) -> dict[float, OperatingPoint]:
    """Average over `draws`, for each false-accept rate that all of them could measure."""
    return {
        rate: OperatingPoint(*np.mean([draw.operating_points[rate] for draw in draws], axis=0).tolist())
        for rate in draws[0].operating_points
        if all(rate in draw.operating_points for draw in draws)
    }


def average_metrics(draws: Sequence[RankingResult]) -> RetrievalMetrics:
    """Average over the queries that have a true match, then over `draws` (the splits into query and gallery)."""
    draw_means = []
    for draw in draws:
        has_match = draw.first_rank > 0
        if not has_match.any():
            raise UserError(
                f"None of the {len(has_match):,} queries has a true match: a gallery image with the same identity "
                "that is not the query image itself and, if cameras are given, is from another camera."
            )
        hits = [draw.first_rank <= rank for rank in (1, 5, 10)]
        per_query = (draw.average_precision, *hits, draw.inverse_negative_penalty)
        draw_means.append([100 * values[has_match].mean() for values in per_query])
    metrics = dict(zip(METRICS, np.mean(draw_means, axis=0).tolist(), strict=True))
    for rate, point in average_operating_points(draws).items():
        if fields := OPERATING_POINT_FIELDS.get(rate):
            metrics |= {fields.true_accept_rate: point.true_accept_rate, fields.threshold: point.threshold}
    matched_count = int((draws[0].first_rank > 0).sum())
    return RetrievalMetrics(**metrics, queries=matched_count, unmatched=len(draws[0].first_rank) - matched_count)


def rank_queries(
    compute_distances: DistanceChunks,
    query: RetrievalLabels,
    gallery: RetrievalLabels,
    device: torch.device,
    neighbor_count: int = 0,
    false_accept_rates: Sequence[float] = tuple(OPERATING_POINT_FIELDS),
) -> RankingResult:
    """Rank the gallery for every query. Ties count against the model.

    Args:
        compute_distances: Returns the distances of one chunk of queries, on `device`.
        query: The labels of the matrix's rows.
        gallery: The labels of its columns.
        device: Determines the chunk size.
        neighbor_count: How many nearest gallery indices to return for each query.
        false_accept_rates: The fractions at which to compute operating points.
    """
    query_count, gallery_count = len(query.identities), len(gallery.identities)
    gallery_order = np.argsort(gallery.identities, kind="stable")
    sorted_identities = gallery.identities[gallery_order]
    starts = np.searchsorted(sorted_identities, query.identities, "left")
    counts = np.searchsorted(sorted_identities, query.identities, "right") - starts
    verification = VerificationAccumulator(query_count * gallery_count - int(counts.sum()), false_accept_rates)
    # The index arrays of one same-identity pair take about eight times the memory of one distance.
    row_count = get_chunk_row_count(gallery_count + 8 * int(counts.max()), device)

    chunk_results = []
    with track_progress("Ranking", query_count) as advance:
        for start in range(0, query_count, row_count):
            chunk = slice(start, start + row_count)
            offsets = np.arange(max(1, counts[chunk].max()))
            columns = gallery_order[np.minimum(starts[chunk, None] + offsets, gallery_count - 1)]
            is_same_identity = offsets < counts[chunk, None]
            is_match = is_same_identity & ~_find_excluded_pairs(query.select_rows(chunk), gallery.select_rows(columns))
            chunk_results.append(
                _rank_chunk(compute_distances(chunk), columns, is_same_identity, is_match, neighbor_count, verification)
            )
            advance(len(columns))
    per_query = {name: np.concatenate([result[name] for result in chunk_results]) for name in chunk_results[0]}
    return RankingResult(**per_query, operating_points=verification.compute_operating_points())


def _find_excluded_pairs(query: RetrievalLabels, gallery: RetrievalLabels) -> np.ndarray:
    """Apply the exclusion rules to (queries,) labels and the (queries, candidates) labels of their candidates."""
    is_excluded = np.zeros(gallery.identities.shape, bool)
    if query.exclusion_groups is not None and gallery.exclusion_groups is not None:
        is_excluded |= gallery.exclusion_groups == query.exclusion_groups[:, None]
    if query.image_ids is not None and gallery.image_ids is not None:
        is_excluded |= gallery.image_ids == query.image_ids[:, None]
    if query.frames is not None and gallery.frames is not None:
        is_excluded |= np.abs(gallery.frames - query.frames[:, None]) < query.min_frame_gap
    return is_excluded


def _rank_chunk(
    distances: Tensor,
    columns: np.ndarray,
    is_same_identity: np.ndarray,
    is_match: np.ndarray,
    neighbor_count: int,
    verification: VerificationAccumulator,
) -> dict[str, np.ndarray]:
    """Return the chunk's per-query fields of `RankingResult`, and add its pairs to `verification`.

    `columns` (queries, candidates) holds the gallery indices of each query's identity, then padding. `is_same_identity`
    marks the entries that are not padding, and `is_match` those that are not excluded either.
    """
    indices, same_identity_mask, match_mask = (
        torch.from_numpy(array).to(distances.device) for array in (columns, is_same_identity, is_match)
    )
    positives, order = distances.gather(1, indices).masked_fill_(~match_mask, torch.inf).sort(1)
    limits = positives + TIE_TOLERANCE
    # Only negatives stay finite. Padding may repeat any column, so it adds zero.
    negatives = distances.scatter_add_(1, indices, torch.where(same_identity_mask, torch.inf, 0.0).to(distances.dtype))

    match_counts = is_match.sum(1)
    positions = np.arange(1, positives.shape[1] + 1)
    is_valid = positions <= match_counts[:, None]
    ranks = positions + _count_at_most(negatives, limits).cpu().numpy()
    last_rank = np.take_along_axis(ranks, np.maximum(match_counts - 1, 0)[:, None], 1)[:, 0]
    positive_columns = indices.gather(1, order)
    verification.update(negatives, positives.cpu().numpy()[is_valid])
    return {
        "first_rank": np.where(match_counts > 0, ranks[:, 0], 0),
        "average_precision": (positions / ranks * is_valid).sum(1) / np.maximum(match_counts, 1),
        "inverse_negative_penalty": match_counts / last_rank,
        "first_match": np.where(match_counts > 0, positive_columns[:, 0].cpu().numpy(), -1),
        "neighbors": _find_neighbors(negatives, limits, positive_columns, neighbor_count),
    }


def _count_at_most(distances: Tensor, limits: Tensor) -> Tensor:
    """Count the entries of each row of `distances` that are <= each of that row's `limits` (rows, limits)."""
    row_count = len(distances) if distances.is_cuda else max(1, CPU_BLOCK_DISTANCES // distances.shape[1])
    counts = []
    for block, block_limits in zip(distances.split(row_count), limits.split(row_count), strict=True):
        if limits.shape[1] <= MAX_LINEAR_SCANS and distances.shape[1] < 2**24:  # A float32 sum is exact up to 2**24.
            is_within = torch.empty_like(block)
            sums = [torch.le(block, limit[:, None], out=is_within).sum(1) for limit in block_limits.T]
            counts.append(torch.stack(sums, dim=1).long())
        else:
            # NumPy's sort is vectorized and builds no index array.
            sorted_block = block.sort().values if block.is_cuda else torch.from_numpy(np.sort(block.numpy()))
            counts.append(torch.searchsorted(sorted_block, block_limits.contiguous(), right=True))
    return torch.cat(counts)


def _find_neighbors(negatives: Tensor, positives: Tensor, positive_columns: Tensor, count: int) -> np.ndarray:
    """Merge each row's nearest `negatives` with its sorted `positives`, and return the first `count` columns."""
    neighbors = np.full((len(negatives), count), -1, np.int32)
    if count:
        nearest_negatives, negative_columns = negatives.topk(min(count, negatives.shape[1]), largest=False)
        merged, order = torch.cat([nearest_negatives, positives[:, :count]], dim=1).sort(dim=1, stable=True)
        columns = torch.cat([negative_columns, positive_columns[:, :count]], dim=1).gather(1, order)
        neighbors[:, : columns.shape[1]] = columns.masked_fill(merged.isinf(), -1)[:, :count].cpu().numpy()
    return neighbors
