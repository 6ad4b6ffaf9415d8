import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import reid
from reid.inference import search
from reid.methods.registry import METHODS
from tests.helpers import DATA, PARSER, RECIPE, TINY, create_two_camera_rows, format_set_options, run_cli


def read_embeddings():
    paths, embeddings = pq.read_table("embeddings.parquet").to_pydict().values()
    return paths, np.array(embeddings)


def test_embed_reproduces_trial_score(trained, trial):
    assert run_cli("embed", trial, "images", "--json").json["images"] == 52
    embeddings = dict(zip(*read_embeddings(), strict=True))
    query, gallery = (
        torch.tensor(np.array([embeddings[f"images/car{vehicle}_{camera}.jpg"] for vehicle in range(14, 26)]))
        for camera in ("north", "south")
    )
    identities = np.array([f"car{vehicle}" for vehicle in range(12)], dtype=object)
    (expected,) = (row for row in trained["results"] if (row["split"], row["test_weather"]) == ("test", "clean"))
    assert reid.score(query, gallery, identities, list(identities))["mAP"] == pytest.approx(expected["mAP"])
    assert "--overwrite" in run_cli("embed", trial, "images").user_error

    path = "images/car1_north.jpg"
    actual = reid.load_model(trial).embed([Path(path), Image.open(path)])
    np.testing.assert_allclose(actual, [embeddings[path]] * 2, atol=1e-5)


@pytest.mark.parametrize("gallery", ["images", "embeddings.parquet"])
@pytest.mark.parametrize("exclude_self", [False, True])
def test_search_returns_nearest_images(trial, gallery, exclude_self):
    run_cli("embed", trial, "images").check()
    paths, embeddings = read_embeddings()
    distances = 1 - embeddings @ embeddings[3]
    expected = distances.argsort()[1:5] if exclude_self else distances.argsort()[:4]
    options = ["--gallery", gallery, "--top=4", "--json", *(["--exclude-self"] if exclude_self else [])]
    with mock.patch.object(search, "MAX_BLOCK_ROWS", 3):
        (result,) = run_cli("search", trial, paths[3], *options).json["queries"]
    assert [match["path"] for match in result["matches"]] == [paths[index] for index in expected]
    assert [match["distance"] for match in result["matches"]] == pytest.approx(distances[expected], abs=1e-5)


def test_search_draws_from_another_directory_and_rejects_another_model(trial, tmp_path, monkeypatch, workspace):
    run_cli("embed", trial, "images").check()
    monkeypatch.chdir(workspace)
    options = (tmp_path / "images/car1_north.jpg", "--gallery", tmp_path / "embeddings.parquet")
    assert "images/car1_north.jpg" in run_cli("search", trial, *options, "--draw", "matches.png").out
    assert Image.open("matches.png").size == (810, 156)
    settings = format_set_options(TINY | {"epochs": 0})
    other_trial = run_cli("train", "--dataset=cars", "--method=baseline", "--json", *settings).json["trial"]
    assert "another model" in run_cli("search", other_trial, *options).user_error
    assert "no validation identities" in run_cli("search", other_trial, *options, "--far=0.01").user_error


@pytest.mark.parametrize("top", [1, 7, 100])
def test_model_search_matches_full_sort(trial, top):
    model, rng = reid.load_model(trial), np.random.default_rng(0)
    queries, gallery = (rng.normal(size=(count, *model.embedding_shape)) for count in (9, 23))
    norms = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(gallery, axis=1))
    expected = 1 - queries @ gallery.T / norms
    with mock.patch.multiple(search, MAX_BLOCK_ROWS=5, QUERY_CHUNK_ROWS={"cpu": 4, "cuda": 4}):
        positions, distances = model.search(queries, gallery, top)
        accepted = model.search(queries, gallery, top, max_distance=0.9)
    np.testing.assert_array_equal(positions, expected.argsort(1)[:, :top])
    np.testing.assert_allclose(distances, np.sort(expected)[:, :top], atol=1e-5)
    np.testing.assert_array_equal(accepted.positions, np.where(distances < 0.9, positions, -1))


def test_embed_and_search_name_invalid_input(trial, tmp_path):
    (tmp_path / "images/empty.jpg").touch()
    assert "empty.jpg: empty" in run_cli("embed", trial, "images").user_error
    assert not list(tmp_path.glob("*embeddings*"))
    model = reid.load_model(trial)
    with pytest.raises(reid.UserError, match=r"absent\.jpg is missing"):
        model.embed(["images/car1_north.jpg", "absent.jpg"])
    embeddings = model.embed(["images/car1_north.jpg"])
    with pytest.raises(reid.UserError, match="gallery embeddings are not finite"):
        model.search(embeddings, embeddings * np.nan)
    shutil.copy("cars.csv", "cars.parquet")
    assert "not a file that" in run_cli("search", trial, "cars.parquet", "--gallery", "images").user_error


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_every_method_embeds_searches_and_exports(name, tmp_path):
    create_two_camera_rows(tmp_path, 1, 1)
    # Training sets the batch-norm statistics. Without them, some networks give every image nearly the same embedding.
    settings = DATA | RECIPE | {"epochs": 1} | (PARSER if name == "tvrvi" else {})
    if name in ("baseline", "adasp", "allweather", "tvrvi"):
        settings["backbone"] = "test_resnet"
    options = format_set_options(settings)
    trial = run_cli("train", "--dataset=synthetic", "--method", name, "--json", *options).json["trial"]
    run_cli("embed", trial, "images").check()
    results = run_cli("search", trial, "images", "--gallery", "embeddings.parquet", "--json").json["queries"]
    assert len(results) == 4
    for result in results:
        nearest, runner_up = result["matches"][:2]
        assert nearest["path"] == result["query"]
        assert runner_up["distance"] - nearest["distance"] > 1e-5  # A collapsed model would tie.
    if name == "tvrvi":
        assert "one vector per image" in run_cli("export", trial).user_error
    else:
        run_cli("export", trial).check()
    shutil.rmtree(tmp_path / "workspace")
    (tmp_path / "model.onnx").unlink(missing_ok=True)
