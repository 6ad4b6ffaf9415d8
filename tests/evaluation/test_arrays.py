from unittest import mock

import numpy as np
import pytest

import reid
from reid.evaluation import self_matches
from tests.helpers import run_cli

# In order of distance from the query: a true match, a negative, and another true match.
ARRAYS = {
    "query": np.array([[1.0, 0]]),
    "gallery": np.array([[50.0, 1], [3, 1], [1, 1]]),
    "query_ids": np.array(["007"]),
    "gallery_ids": np.array(["007", "7", "007"]),
}
NOISE = np.random.default_rng(0).normal(size=(200, 32)).astype(np.float32)
IDENTITIES = np.arange(200) % 50
ROWS = np.arange(200)
SHUFFLED_ROWS = np.random.default_rng(1).permutation(200)


def run_score_command(**overrides):
    np.savez("embeddings.npz", **{key: value for key, value in (ARRAYS | overrides).items() if value is not None})
    return run_cli("score", "embeddings.npz", "--json")


def test_score_counts_every_match_without_cameras():
    expected = {"mAP": 250 / 3, "rank1": 100, "rank5": 100, "rank10": 100, "mINP": 200 / 3, "queries": 1}
    unmeasurable = dict.fromkeys(["tar_1pct", "tar_0p1pct", "threshold_1pct", "threshold_0p1pct"])
    assert run_score_command().json == pytest.approx(expected | {"unmatched": 0} | unmeasurable)


def test_score_applies_camera_rule_only_with_several_cameras():
    assert run_score_command(query_cameras=[1], gallery_cameras=[1, 1, 2]).json["mAP"] == 50
    assert run_score_command(query_cameras=[4], gallery_cameras=[4, 4, 4]).json == run_score_command().json


@pytest.mark.parametrize(
    "overrides",
    [
        {"gallery": ARRAYS["gallery"] * 1e200},
        {"gallery": (ARRAYS["gallery"] * 1e-30).astype(np.float32)},
        {"gallery": (ARRAYS["gallery"] * 1e3).astype(np.float16)},
        {"gallery": np.asfortranarray(ARRAYS["gallery"].astype(">i2"))},
        {"gallery_ids": ARRAYS["gallery_ids"].astype("S")[:, None]},
        {"query_ids": [2**60 + 1], "gallery_ids": np.array([2**60 + 1, 2**60, 2**60 + 1])},
        {"paths": np.array([{}], object)},
    ],
)
def test_score_is_independent_of_dtype_and_scale(overrides):
    assert run_score_command(**overrides).json == run_score_command().json


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"query": np.array([[np.nan, 0]])}, "1 of 1 query embeddings are not finite"),
        ({"gallery": np.array([[1, 0], [1, 1], [-np.inf, 0]])}, "the first in row 2"),
        ({"gallery_ids": None}, "missing: gallery_ids"),
        ({"query_cameras": [1]}, "missing: gallery_cameras"),
        ({"gallery_image_ids": [1, 2, 3]}, "missing: query_image_ids"),
        ({"query_cams": [1], "gallery_cams": [1, 1, 2]}, "Did you mean 'gallery_cameras'"),
        ({"query": np.ones((1, 3))}, "query has 3 columns, but gallery has 2"),
        ({"query": np.ones((0, 2))}, "a row for each image"),
        ({"gallery_ids": ["a", "b"]}, "gallery has 3 rows"),
        ({"query_ids": [7]}, "Both must be strings, or both numbers"),
        ({"query_ids": np.array(["007"], object)}, "Python objects"),
        ({"query_ids": ["other"]}, "None of the 1 queries has a true match"),
    ],
)
def test_score_rejects_invalid_arrays(overrides, message):
    assert message in run_score_command(**overrides).user_error


def compute_rank1_without_self(query_rows, gallery_rows):
    unit_vectors = NOISE / np.linalg.norm(NOISE, axis=1, keepdims=True)
    hits = []
    for row in query_rows:
        candidates = gallery_rows[gallery_rows != row]
        if IDENTITIES[row] in IDENTITIES[candidates]:
            hits.append(
                IDENTITIES[candidates[(unit_vectors[candidates] @ unit_vectors[row]).argmax()]] == IDENTITIES[row]
            )
    return 100 * np.mean(hits)


@pytest.mark.parametrize(
    ("query_rows", "gallery_rows"),
    [(ROWS, ROWS), (ROWS, SHUFFLED_ROWS), (ROWS[:120], SHUFFLED_ROWS[:150]), (ROWS[:50], np.tile(ROWS, 2))],
    ids=["equal", "permuted", "overlapping", "repeated"],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_score_never_matches_image_with_itself(query_rows, gallery_rows, dtype):
    arrays = (
        NOISE[query_rows],
        (3 * NOISE[gallery_rows]).astype(dtype),
        IDENTITIES[query_rows],
        IDENTITIES[gallery_rows],
    )
    with mock.patch.object(self_matches, "MAX_BLOCK_QUERIES", 7):
        metrics = reid.score(*arrays)
    assert metrics["rank1"] == pytest.approx(compute_rank1_without_self(query_rows, gallery_rows))
    assert metrics == reid.score(*arrays, query_image_ids=query_rows, gallery_image_ids=gallery_rows)


@pytest.mark.parametrize("options", [{"rerank": True}, {"query_cameras": [0] * 200, "gallery_cameras": [1] * 200}])
def test_score_excludes_self_matches_with_reranking_and_across_cameras(options):
    assert reid.score(NOISE, NOISE, IDENTITIES, IDENTITIES, **options)["rank1"] < 10


@pytest.mark.parametrize("identities", [IDENTITIES, ROWS], ids=["four images each", "one image each"])
@pytest.mark.parametrize("value", [0, 1])
def test_score_ranks_collapsed_model_last(identities, value):
    embeddings = np.full((200, 8), value)
    metrics = reid.score(embeddings, embeddings, identities, identities)
    assert (metrics["rank10"], metrics["queries"], metrics["tar_1pct"]) == (0, 200, 0)
    assert metrics["mAP"] < 1.5


def test_score_keeps_collapsed_queries_of_partly_collapsed_model():
    embeddings = NOISE[IDENTITIES] + 0.01 * NOISE
    embeddings[IDENTITIES < 25] = 1
    metrics = reid.score(embeddings, embeddings, IDENTITIES, IDENTITIES)
    assert (metrics["rank1"], metrics["queries"]) == (50, 200)


def test_score_needs_image_ids_if_different_images_have_equal_embeddings():
    arrays = (np.eye(3), np.eye(3), [0, 1, 2], [0, 1, 2])
    with pytest.raises(reid.UserError, match=r"other than itself.*query_image_ids"):
        reid.score(*arrays)
    assert reid.score(*arrays, query_image_ids=list("abc"), gallery_image_ids=list("def"))["mAP"] == 100
