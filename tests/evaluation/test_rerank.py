from unittest import mock

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from reid.evaluation import ranking, rerank
from reid.models.distance import prepare_cosine_distance


def rerank_densely(embeddings, query_count, k1, k2, original_weight):
    """Apply the equations of Zhong et al. (2017) one image at a time."""
    unit_vectors = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    distances = ((unit_vectors[:, None] - unit_vectors) ** 2).sum(2)
    distances /= distances.max(1, keepdims=True)
    order = distances.argsort(1)

    def find_reciprocal_neighbors(image, k):
        return {neighbor for neighbor in order[image, : k + 1] if image in order[neighbor, : k + 1]}

    features = np.zeros_like(distances)
    for image in range(len(embeddings)):
        neighbors = find_reciprocal_neighbors(image, k1)
        half_sets = [find_reciprocal_neighbors(neighbor, round(k1 / 2)) for neighbor in neighbors]
        members = list(neighbors.union(*(half for half in half_sets if 3 * len(half & neighbors) > 2 * len(half))))
        features[image, members] = np.exp(-distances[image, members]) / np.exp(-distances[image, members]).sum()
    features = features[order[:, :k2]].mean(1)
    pairs = features[:query_count, None], features[query_count:]
    jaccard = 1 - np.minimum(*pairs).sum(2) / np.maximum(*pairs).sum(2)
    return (1 - original_weight) * jaccard + original_weight * distances[:query_count, query_count:]


@given(
    query_count=st.integers(1, 20),
    gallery_count=st.integers(2, 70),
    parameters=st.sampled_from([(20, 6, 0.3), (5, 1, 0.0), (7, 3, 0.6)]),
    seed=st.integers(0, 999),
)
def test_reranked_distances_match_dense_implementation(query_count, gallery_count, parameters, seed):
    rng, image_count = np.random.default_rng(seed), query_count + gallery_count
    embeddings = rng.normal(size=(6, 8))[rng.integers(0, 6, image_count)] + rng.normal(size=(image_count, 8))
    with mock.patch.object(rerank, "BLOCK_ROWS", 7), mock.patch.object(ranking, "CHUNK_DISTANCES", 400):
        compute_distances = rerank.prepare_reranked_distances(
            torch.tensor(embeddings).float(), query_count, prepare_cosine_distance, *parameters
        )
    actual = torch.cat([compute_distances(slice(start, start + 3)) for start in range(0, query_count, 3)])
    np.testing.assert_allclose(actual, rerank_densely(embeddings, query_count, *parameters), atol=1e-4)
