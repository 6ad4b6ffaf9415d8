import shutil

import mlflow
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import reid
from reid.storage.workspace import Workspace
from reid.sweep_results.sweep_record import open_sweep
from reid.tracking import artifacts
from reid.tracking.store import get_tracking_uri
from tests.helpers import ROOT, TINY, get_mlflow_runs, run_sweep_in_process, save_image, write_sweep
from tests.storage.test_s3 import endpoint  # noqa: F401
from tests.tracking.test_runs import synchronize

METHOD_SOURCE = """
from reid.methods.baseline import Baseline
from signs import SIGN

class Negated(Baseline):
    def embed(self, images):
        return SIGN * super().embed(images)
"""


@pytest.fixture
def log_trial(workspace_root, workspace, tmp_path, monkeypatch):
    """Return a function that logs one trial of a user's method, and returns the URI of its model."""
    (tmp_path / "negated.py").write_text(METHOD_SOURCE)
    (tmp_path / "signs.py").write_text("SIGN = -1\n")
    run_sweep_in_process(
        write_sweep(tmp_path / "study.yaml", {"method": ["negated.py"]}, TINY | {"epochs": 1}), workspace
    )

    def log():
        synchronize(workspace_root, open_sweep(workspace_root, "study"))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{workspace}/mlflow.db")
        return f"runs:/{get_mlflow_runs(workspace, 'study')[1][0].info.run_id}/model"

    return log


def test_pyfunc_model_loads_and_registers_without_its_trial(log_trial, workspace, tmp_path):
    files = [str(save_image(tmp_path / f"{index}.png")) for index in range(2)]
    expected = reid.load_model("negated", method="negated.py").embed(files)
    uri = log_trial()
    shutil.rmtree(workspace / "trials")
    for name in ("negated.py", "signs.py"):
        (tmp_path / name).unlink()
    model = mlflow.pyfunc.load_model(uri)
    for images in (files, pd.DataFrame({"image": files}), np.array([Image.open(file) for file in files])):
        np.testing.assert_array_equal(model.predict(images), expected)
    version = mlflow.register_model(uri, "best").version
    np.testing.assert_array_equal(mlflow.pyfunc.load_model(f"models:/best/{version}").predict(files), expected)
    assert {file.suffix for file in workspace.glob("mlflow-artifacts/*/artifacts/model/**/*.*")} == {
        ".py",
        ".safetensors",
    }


def test_pyfunc_model_refers_to_trial_where_links_are_impossible(log_trial, workspace, tmp_path, monkeypatch):
    def fail_to_link(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(artifacts.os, "link", fail_to_link)
    files, uri = [str(save_image(tmp_path / "car.png"))], log_trial()
    assert not list(workspace.glob("mlflow-artifacts/**/*.safetensors"))
    expected = reid.load_model("negated", method="negated.py").embed(files)
    np.testing.assert_array_equal(mlflow.pyfunc.load_model(uri).predict(files), expected)


@pytest.mark.slow
def test_s3_workspace_copies_no_weights_until_model_is_loaded(endpoint, tmp_path, monkeypatch):  # noqa: F811
    environment = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing")
    for name, value in (environment | {"AWS_EC2_METADATA_DISABLED": "true", "REID_CACHE": "cache"}).items():
        monkeypatch.setenv(name, value)
    uri = f"s3://models/workspace?endpoint_override={endpoint}&scheme=http&region=us-east-1&allow_bucket_creation=true"
    remote, stored = Workspace.from_uri(uri), ROOT / "tests/stored/format-1"
    remote.filesystem.create_dir("models")
    for file in stored.rglob("*"):
        if file.is_file():
            (remote / file.relative_to(stored).as_posix()).write_bytes(file.read_bytes())
    synchronize(remote, open_sweep(remote, "study"))
    assert not list(tmp_path.rglob("*.safetensors"))

    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri := get_tracking_uri(remote))
    (run,) = [run for run in get_mlflow_runs(tracking_uri, "study")[1] if run.info.status == "FINISHED"]
    model = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model", model_config={"workspace": uri})
    files = [str(save_image(tmp_path / "car.png"))]
    expected = reid.load_model(*stored.glob("trials/*/attempts/*/model.safetensors")).embed(files)
    np.testing.assert_array_equal(model.predict(files), expected)
