from pathlib import Path

import pytest

import reid
from tests.helpers import TINY, format_set_options, run_cli

SOURCE = """
import torch
from reid.methods.baseline import Baseline

class CameraAware(Baseline):
    def embed(self, images, cameras):
        features = super().embed(images)
        return features + (cameras[:, None] * torch.arange(features.shape[1])).sin()
"""


def test_embed_with_cameras_reproduces_trial_score(trained):
    Path("camera_aware.py").write_text(SOURCE)
    options = format_set_options(TINY | {"epochs": 0, "image_size": [32, 48]})
    output = run_cli("train", "--dataset=cars", "--method=camera_aware.py", "--json", *options).json
    model = reid.load_model(output["trial"], method="camera_aware.py")
    vehicles = list(range(14, 26))
    query_files, gallery_files = ([f"images/car{n}_{camera}.jpg" for n in vehicles] for camera in ("north", "south"))

    query, gallery = model.embed(query_files, ["north"] * 12), model.embed(gallery_files, ["south"] * 12)
    expected = output["results"][0]["threshold_1pct"]
    assert reid.score(query, gallery, vehicles, vehicles)["threshold_1pct"] == pytest.approx(expected, abs=1e-5)
    without_cameras = reid.score(model.embed(query_files), model.embed(gallery_files), vehicles, vehicles)
    assert without_cameras["threshold_1pct"] != pytest.approx(expected, abs=0.01)
    assert "counts as unknown" in run_cli("embed", output["trial"], "images", "--method=camera_aware.py").check().err
    with pytest.raises(reid.UserError, match="cameras has 1 entries"):
        model.embed(query_files, ["north"])
