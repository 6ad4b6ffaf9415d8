from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import reid
from reid.data.dataset import Dataset
from tests.helpers import TINY, format_set_options, run_cli

CAMERA_METHOD = """
import torch

from reid.methods.baseline import Baseline


class CameraOffset(Baseline):
    def embed(self, images, cameras):
        features = torch.nn.functional.normalize(super().embed(images))
        return features + (cameras[:, None] == torch.arange(features.shape[1]))
"""


@pytest.mark.parametrize("far", [0.01, 0.2], ids=["stored", "computed"])
def test_calibrate_gives_false_accept_rate_on_validation_pairs(trial, workspace_root, far):
    dataset = Dataset.open(workspace_root, "cars").with_validation(8)
    images = dataset.index.take(dataset.get_protocol("validation").rows)
    model = reid.load_model(trial)
    embeddings, identities = model.embed(images["name"].to_pylist()), images["identity"].to_numpy()
    distances = 1 - embeddings @ embeddings.T
    is_negative = identities[:, None] != identities
    is_positive = ~is_negative & ~np.eye(len(identities), dtype=bool)

    threshold, true_accept_rate = reid.calibrate(model, far)
    assert (distances[is_negative] < threshold).mean() <= far < (distances[is_negative] < threshold + 1e-5).mean()
    assert true_accept_rate == pytest.approx(100 * (distances[is_positive] < threshold).mean())


def test_calibrate_treats_cameras_as_the_search_does(trained, workspace_root):
    Path("offset.py").write_text(CAMERA_METHOD)
    options = format_set_options(TINY | {"validation": 8})
    trial = run_cli("train", "--dataset=cars", "--method=offset.py", "--json", *options).json["trial"]
    dataset = Dataset.open(workspace_root, "cars").with_validation(8)
    images = dataset.index.take(dataset.get_protocol("validation").rows)
    model, identities = reid.load_model(trial, method="offset.py"), images["identity"].to_numpy()
    embeddings = model.embed(images["name"].to_pylist())
    # With two cameras, the camera rule removes no pair of different vehicles.
    negatives = (1 - embeddings @ embeddings.T)[identities[:, None] != identities]

    result = run_cli("search", trial, "images", "--gallery=images", "--method=offset.py", "--far=0.01", "--json")
    threshold = result.json["threshold"]
    assert (negatives < threshold).mean() <= 0.01 < (negatives < threshold + 1e-5).mean()
    assert result.err.count("every camera counts as unknown") == 1
    (row,) = run_cli("eval", trial, "--method=offset.py", "--split=validation", "--json").json["results"]
    assert reid.calibrate(model, 0.01, with_cameras=True).threshold == row["threshold_1pct"] != threshold


def test_search_with_far_keeps_only_matches_below_threshold(trained, trial):
    arguments = ("search", trial, "images", "--gallery=images", "--top=52", "--json")
    unfiltered = run_cli(*arguments).json["queries"]
    output = run_cli(*arguments, "--far=0.01", "--weather=fog").json
    (row,) = (row for row in trained["results"] if (row["split"], row["test_weather"]) == ("validation", "fog"))
    assert output["threshold"] == row["threshold_1pct"]
    for result, expected in zip(output["queries"], unfiltered, strict=True):
        assert result["matches"] == [match for match in expected["matches"] if match["distance"] < output["threshold"]]
    assert 52 <= sum(len(result["matches"]) for result in output["queries"]) < 52 * 52 / 2


def test_calibrate_generates_missing_weather(trial):
    threshold = reid.calibrate(reid.load_model(trial), 0.01, weather="night").threshold
    (row,) = run_cli("eval", trial, "--weather=night", "--split=validation", "--json").json["results"]
    assert threshold == pytest.approx(row["threshold_1pct"])


def test_search_reports_no_match(trial):
    Image.new("RGB", (24, 20), "white").save("blank.png")
    result = run_cli("search", trial, "blank.png", "--gallery=images", "--max-distance=1e-4", "--draw=matches.png")
    result.check()
    assert "No match" in result.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--far=1"], "a fraction between 0 and 1"),
        (["--far=0.001"], "needs at least 1,000 pairs"),
        (["--far=0.01", "--max-distance=0.5"], "Give only one"),
        (["--weather=fog"], "Add --far"),
        (["--max-distance=nan"], "finite"),
    ],
)
def test_search_rejects_invalid_threshold_options(trial, options, message):
    assert message in run_cli("search", trial, "images", "--gallery=images", *options).user_error
