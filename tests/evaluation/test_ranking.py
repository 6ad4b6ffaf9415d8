from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reid.evaluation import ranking
from reid.evaluation.ranking import RetrievalLabels, average_metrics, rank_queries
from reid.evaluation.scoring import score_embeddings
from reid.runtime.device import Device

CPU = torch.device("cpu")


def is_excluded(query, gallery, row, column):
    return query.identities[row] == gallery.identities[column] and (
        (query.exclusion_groups is not None and query.exclusion_groups[row] == gallery.exclusion_groups[column])
        or (query.image_ids is not None and query.image_ids[row] == gallery.image_ids[column])
        or abs(query.frames[row] - gallery.frames[column]) < query.min_frame_gap
    )


def sort_gallery(distances, query, gallery, row):
    """Return (distance, is_match) for each gallery image that is not excluded. Negatives come first within a tie."""
    return sorted(
        (distances[row, column], gallery.identities[column] == query.identities[row])
        for column in range(distances.shape[1])
        if not is_excluded(query, gallery, row, column)
    )


@st.composite
def sample_problem(draw):
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    shape = (draw(st.integers(1, 12)), draw(st.integers(1, 40)))
    identity_count, level_count = draw(st.integers(1, 8)), draw(st.sampled_from([1, 3, 1000]))
    has_cameras, has_image_ids, min_frame_gap = draw(st.booleans()), draw(st.booleans()), draw(st.integers(0, 2))
    query, gallery = (
        RetrievalLabels(
            identities=rng.integers(0, identity_count, count),
            exclusion_groups=rng.integers(0, 2, count) if has_cameras else None,
            frames=rng.integers(0, 8, count),
            image_ids=rng.integers(0, 5, count) if has_image_ids else None,
            min_frame_gap=min_frame_gap,
        )
        for count in shape
    )
    return (rng.integers(0, level_count, shape) / level_count).astype(np.float32), query, gallery


@given(problem=sample_problem(), chunk_size=st.sampled_from([1, 500, 2**20]), max_scans=st.sampled_from([0, 99]))
def test_rank_queries_matches_sorting(problem, chunk_size, max_scans):
    distances, query, gallery = problem
    limits = {"CHUNK_DISTANCES": chunk_size, "CPU_BLOCK_DISTANCES": chunk_size // 4, "MAX_LINEAR_SCANS": max_scans}
    with mock.patch.multiple(ranking, **limits):
        result = rank_queries(lambda rows: torch.tensor(distances[rows]), query, gallery, CPU, neighbor_count=5)
    for row in range(len(distances)):
        expected = sort_gallery(distances, query, gallery, row)
        ranks = [rank for rank, (_, is_match) in enumerate(expected, 1) if is_match]
        actual = [
            (distances[row, column], identity == query.identities[row])
            for column, identity in enumerate(gallery.identities)
        ]
        assert [actual[column] for column in result.neighbors[row] if column >= 0] == expected[:5]
        if not ranks:
            assert (result.first_rank[row], result.average_precision[row], result.first_match[row]) == (0, 0, -1)
            continue
        assert result.first_rank[row] == ranks[0]
        assert actual[result.first_match[row]] == expected[ranks[0] - 1]
        assert result.average_precision[row] == pytest.approx(np.mean(np.arange(1, len(ranks) + 1) / ranks))
        assert result.inverse_negative_penalty[row] == pytest.approx(len(ranks) / ranks[-1])


@given(problem=sample_problem(), chunk_size=st.sampled_from([1, 200, 2**20]))
def test_rank_queries_operating_points_match_threshold_scan(problem, chunk_size):
    distances, query, gallery = problem
    percentages = (1, 10, 29)
    with mock.patch.object(ranking, "CHUNK_DISTANCES", chunk_size):
        points = rank_queries(
            lambda rows: torch.tensor(distances[rows]),
            query,
            gallery,
            CPU,
            false_accept_rates=[percentage / 100 for percentage in percentages],
        ).operating_points
    pairs = [pair for row in range(len(distances)) for pair in sort_gallery(distances, query, gallery, row)]
    positives = np.array([distance for distance, is_match in pairs if is_match])
    negatives = np.array([distance for distance, is_match in pairs if not is_match])
    for percentage in percentages:
        if percentage * len(negatives) < 100:
            assert percentage / 100 not in points
            continue
        threshold = max(value for value in negatives if 100 * (negatives < value).sum() <= percentage * len(negatives))
        point = points[percentage / 100]
        assert threshold - 1e-5 < point.threshold < threshold
        assert point.true_accept_rate == pytest.approx(100 * (positives < threshold).sum() / max(1, len(positives)))


def test_rank_queries_requests_one_chunk_at_a_time():
    chunk_sizes, labels = [], RetrievalLabels(np.arange(1000))

    def compute_distances(rows):
        chunk_sizes.append(len(labels.identities[rows]))
        return torch.rand(chunk_sizes[-1], 1000)

    with mock.patch.object(ranking, "CHUNK_DISTANCES", 50_000):
        rank_queries(compute_distances, labels, labels, CPU)
    assert sum(chunk_sizes) == 1000
    assert max(chunk_sizes) <= 50


def test_average_metrics_matches_worked_example():
    distances = torch.tensor([0.1, 0.2, 0.3, 0.4]).repeat(3, 1)
    query, gallery = RetrievalLabels(np.array([0, 1, 9])), RetrievalLabels(np.array([0, 1, 2, 0]))
    metrics = average_metrics([rank_queries(lambda rows: distances[rows], query, gallery, CPU)])
    expected = {"mAP": 62.5, "rank1": 50, "rank5": 100, "rank10": 100, "mINP": 50, "queries": 2, "unmatched": 1}
    assert metrics.model_dump(exclude_none=True) == expected


def test_average_metrics_reports_true_accept_rates():
    # 1,000 negatives at 0.001, 0.002, ...: 1% admits ten of them, and 0.1% admits one.
    distances = torch.cat([torch.arange(1, 1001) / 1000, torch.tensor([0.0015, 0.002, 0.0105, 0.5])])[None]
    query, gallery = RetrievalLabels(np.array([0])), RetrievalLabels(np.array([1] * 1000 + [0] * 4))
    metrics = average_metrics([rank_queries(lambda rows: distances[rows], query, gallery, CPU)])
    assert (metrics.tar_1pct, metrics.tar_0p1pct) == (75, 25)
    assert (metrics.threshold_1pct, metrics.threshold_0p1pct) == pytest.approx((0.011, 0.002), abs=1e-5)


@pytest.mark.parametrize("width", [3, 257, 2048])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_score_embeddings_ranks_collapsed_model_last(width, is_scaled):
    generator, labels = torch.Generator().manual_seed(0), RetrievalLabels(np.arange(203))
    embeddings = torch.rand(width, generator=generator).repeat(203, 1)
    embeddings *= 1 + is_scaled * torch.rand(203, 1, generator=generator)
    result = score_embeddings(embeddings, embeddings, labels, labels)
    assert (result.first_rank == 203).all()
    assert average_metrics([result]).tar_1pct == 0


@pytest.mark.gpu
@pytest.mark.parametrize("rerank", [False, True])
@pytest.mark.parametrize("identity_count", [5, 400])
def test_score_embeddings_on_gpu_matches_cpu(identity_count, rerank):
    rng, counts = np.random.default_rng(0), (200, 900)
    query, gallery = (torch.tensor(rng.normal(size=(count, 16))).float() for count in counts)
    labels = [RetrievalLabels(rng.integers(0, identity_count, count), rng.integers(0, 3, count)) for count in counts]
    expected, actual = (
        average_metrics([score_embeddings(query, gallery.to(target), *labels, rerank=rerank, neighbor_count=5)])
        for target in (CPU, Device.select("cuda").target)
    )
    assert actual.model_dump() == pytest.approx(expected.model_dump(), abs=0.05)
    assert actual.threshold_1pct == pytest.approx(expected.threshold_1pct, abs=1e-3)
