"""Exact k-reciprocal re-ranking (Zhong et al., 2017), with every N x N matrix stored sparsely."""

from itertools import pairwise

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from reid.evaluation.ranking import DistanceChunks, get_chunk_row_count
from reid.models.distance import Distance
from reid.utils.logging import track_progress

BLOCK_ROWS = 64


def prepare_reranked_distances(
    embeddings: Tensor, query_count: int, distance: Distance, k1: int = 20, k2: int = 6, original_weight: float = 0.3
) -> DistanceChunks:
    """Return a function that computes re-ranked distances from a chunk of queries to the gallery.

    Args:
        embeddings: (images, ...): `query_count` queries, followed by the gallery.
        query_count: The number of queries.
        distance: The original distance. Cosine distance is half of the paper's squared Euclidean distance.
        k1: The size of the neighborhood that reciprocal neighbors are taken from.
        k2: The size of the neighborhood for local query expansion.
        original_weight: The paper's lambda: the weight of the original distance against the Jaccard distance.
    """
    neighbors, max_distances = _find_nearest_neighbors(embeddings, distance, max(k1 + 1, k2))
    reciprocal_sets = _build_expanded_reciprocal_sets(neighbors, k1)
    features = _encode_reciprocal_features(reciprocal_sets, embeddings, max_distances, distance)
    query_expansion = _build_adjacency_matrix(neighbors[:, :k2]).astype(np.float32) / neighbors[:, :k2].shape[1]
    query_features = query_expansion[:query_count] @ features
    inverted_index = (query_expansion[query_count:] @ features).T.tocsr()  # (images, gallery)
    compute_gallery_distances = distance(embeddings[query_count:])

    def compute_distances(chunk: slice) -> Tensor:
        original = compute_gallery_distances(embeddings[:query_count][chunk])
        original.div_(max_distances[:query_count][chunk, None])
        intersection = torch.from_numpy(_sum_pairwise_minima(query_features[chunk], inverted_index)).to(original.device)
        jaccard = intersection.div_(intersection - 2).add_(1)
        return jaccard.lerp_(original, original_weight)

    return compute_distances


def _find_nearest_neighbors(embeddings: Tensor, distance: Distance, count: int) -> tuple[np.ndarray, Tensor]:
    """Return each image's `count` nearest indices, starting with its own, and its largest distance to any image."""
    image_count = len(embeddings)
    compute_distances, row_count = distance(embeddings), get_chunk_row_count(image_count, embeddings.device)
    neighbors = np.empty((image_count, min(count, image_count)), np.int32)
    max_distances = embeddings.new_empty(image_count)
    with track_progress("Finding neighbors", image_count) as advance:
        for start in range(0, image_count, row_count):
            chunk = slice(start, start + row_count)
            distances = compute_distances(embeddings[chunk])
            # Without the lower bound, dividing by this would amplify a collapsed model's rounding errors.
            max_distances[chunk] = distances.amax(1).clamp(min=1e-3)
            distances.diagonal(start).fill_(-torch.inf)
            neighbors[chunk] = distances.topk(neighbors.shape[1], largest=False).indices.cpu().numpy()
            advance(len(distances))
    return neighbors, max_distances


def _build_adjacency_matrix(neighbors: np.ndarray) -> sparse.csr_array:
    image_count, neighbor_count = neighbors.shape
    row_offsets = np.arange(image_count + 1, dtype=np.int32) * neighbor_count
    values = np.ones(neighbors.size, np.int32)
    return sparse.csr_array((values, neighbors.flatten(), row_offsets), shape=(image_count, image_count))


def _build_expanded_reciprocal_sets(neighbors: np.ndarray, k: int) -> sparse.csr_array:
    """Equations 3 and 4: each k-reciprocal set, plus its members' k/2-reciprocal sets that overlap it by over 2/3."""
    full_sets, half_sets = (_build_adjacency_matrix(neighbors[:, : size + 1]) for size in (k, round(k / 2)))
    full_sets, half_sets = full_sets.multiply(full_sets.T).tocsr(), half_sets.multiply(half_sets.T).tocsr()
    overlaps = (full_sets @ half_sets.T).multiply(full_sets).tocsr()
    overlaps.data = (3 * overlaps.data > 2 * np.diff(half_sets.indptr)[overlaps.indices]).astype(np.int32)
    overlaps.eliminate_zeros()
    return (full_sets + overlaps @ half_sets).tocsr()


def _encode_reciprocal_features(
    sets: sparse.csr_array, embeddings: Tensor, max_distances: Tensor, distance: Distance
) -> sparse.csr_array:
    """Equation 7: weight the members of each row of `sets` by exp(-distance), normalized to sum to 1."""
    weights = np.empty(sets.nnz, np.float32)
    with track_progress("Weighting neighbors", len(embeddings)) as advance:
        for start in range(0, len(embeddings), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            row_offsets = sets.indptr[start : start + BLOCK_ROWS + 1]
            entries = slice(row_offsets[0], row_offsets[-1])
            # A block of rows needs distances only to the union of its own members.
            members, columns = np.unique(sets.indices[entries], return_inverse=True)
            distances = distance(embeddings[torch.from_numpy(members).long()])(embeddings[block])
            rows = np.repeat(np.arange(len(distances)), np.diff(row_offsets))
            similarities = np.exp(-(distances / max_distances[block, None]).cpu().numpy()[rows, columns])
            weights[entries] = similarities / np.bincount(rows, similarities)[rows]
            advance(len(distances))
    return sparse.csr_array((weights, sets.indices, sets.indptr), shape=sets.shape)


def _sum_pairwise_minima(query_features: sparse.csr_array, inverted_index: sparse.csr_array) -> np.ndarray:
    """Return the numerator of equation 10, (queries, gallery). Features sum to 1, so the denominator is 2 minus it."""
    sums = np.empty((query_features.shape[0], inverted_index.shape[1]), np.float32)
    for row, (start, end) in enumerate(pairwise(query_features.indptr)):
        postings = inverted_index[query_features.indices[start:end]]
        minima = np.minimum(postings.data, np.repeat(query_features.data[start:end], np.diff(postings.indptr)))
        sums[row] = np.bincount(postings.indices, minima, inverted_index.shape[1])
    return sums
