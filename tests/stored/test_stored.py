"""Each released format's workspace has a finished trial, and one that was stopped after its first epoch."""

import json
import shutil
from pathlib import Path

import pytest

import reid as api
from reid.storage.paths import FORMAT_VERSION
from tests.helpers import run_cli, run_sweep_in_process, snapshot_directory

STORED_DIRECTORY = Path(__file__).parent


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), autouse=True)
def _copy_stored_workspace(request, workspace):
    shutil.copytree(STORED_DIRECTORY / f"format-{request.param}", workspace)


def test_stored_workspace_opens_and_reports(workspace):
    assert run_cli("data", "show", "cars", "--json").json["images"] == 18
    assert [row["state"] for row in run_cli("status", "study", "--json").json["trials"]] == ["finished", "stopped"]
    assert run_cli("report", "study").code == 0
    assert len(list(workspace.glob("sweeps/study/report/figures/*retrievals*"))) == 2


def test_stored_model_reproduces_stored_scores(tmp_path, workspace):
    stored = api.results("study").to_pylist()
    shutil.copy(*workspace.glob("trials/*/attempts/*/model.safetensors"), tmp_path)
    shutil.rmtree(workspace / "trials")
    recomputed = run_cli("eval", "model.safetensors", "--weather=clean", "--weather=fog", "--json").json["results"]
    assert [row["mAP"] for row in recomputed] == pytest.approx([row["mAP"] for row in stored])


def test_stored_trial_resumes_from_checkpoint(workspace):
    (finished,) = workspace.glob("trials/*-baseline-*")
    (progress,) = workspace.glob("trials/*-small-*/attempts/*/progress.json")
    before, first_epoch = snapshot_directory(finished), json.loads(progress.read_text())["history"]
    run_sweep_in_process(STORED_DIRECTORY / "study.yaml", workspace)
    history = json.loads((progress.parents[2] / "trained.json").read_text())["history"]
    assert (history[:1], len(history), snapshot_directory(finished)) == (first_epoch, 2, before)
    assert len(api.results("study")) == 4


@pytest.mark.parametrize("command", [("data", "list"), ("status", "study"), ("clean", "--yes"), ("sweep", "demo")])
def test_newer_workspace_format_is_rejected_without_writes(workspace, command):
    (workspace / "workspace.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}))
    before = snapshot_directory(workspace)
    assert "Upgrade reid" in run_cli(*command).user_error
    assert snapshot_directory(workspace) == before
