"""`reid clean`, and the sweep records that decide what it keeps."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from reid.storage.workspace import Workspace
from reid.sweep.config import Sweep
from reid.sweep.planner import SweepPlan
from reid.sweep.record_writer import SweepRecordWriter
from reid.trial.data_config import DatasetCache
from tests.helpers import TINY, run_cli, run_sweep_in_process, snapshot_directory, write_sweep

FULL_GRID = {"weather": ["clean", "fog"], "seed": [0, 1]}


def write_study(file, grid):
    Path(file).parent.mkdir(exist_ok=True)
    return write_sweep(Path(file), grid, TINY | {"epochs": 1})


@pytest.fixture(scope="module")
def trained_workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    run_sweep_in_process(write_study(directory / "study.yaml", FULL_GRID), directory / "workspace")
    shutil.rmtree(directory / "workspace" / "sweeps")
    return directory / "workspace"


@pytest.fixture(autouse=True)
def _copy_trained_workspace(trained_workspace, workspace):
    shutil.copytree(trained_workspace, workspace)


@pytest.fixture
def launch(workspace_root):
    """Save the record that launching a sweep file would. All of its trials are trained already."""

    def save_record(file, grid=None, **overrides):
        sweep = Sweep.read(str(write_study(file, grid) if grid else file), overrides)
        record = SweepPlan.from_sweep(sweep, DatasetCache(workspace_root)).build_record()
        SweepRecordWriter(workspace_root, sweep).save(record)

    return save_record


def list_trained(workspace):
    return sorted("-".join(file.parent.name.split("-")[2:4]) for file in workspace.glob("trials/*/trained.json"))


def list_weathers(name):
    return {row["train_weather"] for row in run_cli("status", name, "--json").json["trials"]}


def test_clean_deletes_trained_models_only_with_trials_option(launch, workspace):
    launch("study.yaml", FULL_GRID)
    assert run_cli("clean", "--trials", "--json").json["unused"] == []
    launch("study.yaml", {"seed": [0]})
    before = snapshot_directory(workspace)
    assert "Nothing was deleted" in run_cli("clean", "--trials").check().out
    assert snapshot_directory(workspace) == before

    trials = snapshot_directory(workspace / "trials")
    run_cli("clean", "--yes").check()
    assert (snapshot_directory(workspace / "trials"), list(workspace.glob("derived/*"))) == (trials, [])
    for index, model_file in enumerate(workspace.glob("trials/*/attempts/*/model.safetensors")):
        (workspace / f"mlflow-artifacts/{index}").mkdir(parents=True)
        (workspace / f"mlflow-artifacts/{index}/model.safetensors").hardlink_to(model_file)
    run_cli("clean", "--trials", "--yes").check()
    assert list_trained(workspace) == ["clean-s0"]
    assert [file.stat().st_nlink for file in workspace.rglob("model.safetensors")] == [2, 2]


def test_clean_keeps_seeds_added_with_set_until_record_is_replaced(launch, workspace):
    launch("study.yaml", {"seed": [0]})
    launch("study.yaml", seed=[1])
    launch("study.yaml", weather="fog")
    for _ in range(2):
        run_cli("clean", "--trials", "--yes").check()
        assert list_trained(workspace) == ["clean-s0", "clean-s1", "fog-s0"]
        launch("study.yaml")
    run_cli("sweep", "study.yaml", "--replace").check()
    run_cli("clean", "--trials", "--yes").check()
    assert list_trained(workspace) == ["clean-s0"]


def test_clean_ignores_files_that_reid_did_not_name(launch, workspace):
    launch("study.yaml", FULL_GRID)
    names = ["datasets/VRU/1.jpg", "scratch/notes.txt", "trials/mine/a.txt", "derived/a/b.parquet", "sweeps/notes.txt"]
    for name in (*names, "a.partial", os.fsdecode(b"trials/caf\xe9/a.txt")):
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).touch()
        os.utime(workspace / name, (0, 0))
    assert run_cli("clean", "--trials", "--json").json["unused"] == []


def test_sweep_rejects_name_of_another_study(launch, workspace):
    launch("fog/sweep.yaml", {"weather": ["fog"]})
    other = write_study("clear/sweep.yaml", {"weather": ["clean"]})
    before = snapshot_directory(workspace / "sweeps")
    assert "belongs to fog/sweep.yaml" in run_cli("sweep", other).user_error
    assert "launched from fog/sweep.yaml" in run_cli("report", other).user_error
    assert (snapshot_directory(workspace / "sweeps"), list_weathers("fog/sweep.yaml")) == (before, {"fog"})

    run_cli("sweep", other, "--replace").check()
    assert list_weathers(other) == {"clean"}
    assert "launched from clear/sweep.yaml" in run_cli("status", "fog/sweep.yaml").user_error


def test_sweep_name_follows_moved_file(launch):
    launch("old/study.yaml", {"seed": [0]})
    Path("old").rename("new")
    assert list_weathers("new/study.yaml") == {"clean"}
    launch("new/study.yaml")
    launch("new/study.yaml", {"weather": ["fog"]})
    assert list_weathers("new/study.yaml") == {"fog"}


def test_sweep_name_survives_moving_project_with_its_workspace(launch, tmp_path, tmp_path_factory):
    launch("study.yaml", {"seed": [0]})
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "project")
    sweep = Sweep.read(str(write_study(moved / "study.yaml", {"seed": [1]})), {})
    moved_workspace = Workspace.from_uri(moved / "workspace")
    SweepRecordWriter(moved_workspace, sweep).save(
        SweepPlan.from_sweep(sweep, DatasetCache(moved_workspace)).build_record()
    )
    text = (moved / "workspace/sweeps/study/sweep.json").read_text()
    assert [cell["axes"]["seed"] for cell in json.loads(text)["cells"]] == [1]
    assert str(moved) not in text


def test_mapping_that_drops_trials_of_its_name_warns(workspace_root, capsys):
    for grid, expected_warnings in (({"seed": [0]}, 0), (FULL_GRID, 0), ({"seed": [1]}, 1)):
        content = yaml.safe_load(write_study("study.yaml", grid).read_text()) | {"name": "notebook"}
        sweep = Sweep.from_mapping(content, {}, Path(), "The sweep")
        record = SweepPlan.from_sweep(sweep, DatasetCache(workspace_root)).build_record()
        SweepRecordWriter(workspace_root, sweep).save(record)
        assert capsys.readouterr().err.count("3 trials of the last launch of 'notebook' leave") == expected_warnings
