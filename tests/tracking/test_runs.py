import json
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow import MlflowClient
from mlflow.entities import Metric
from mlflow.utils.validation import _validate_metric_name

from reid.storage.workspace import Workspace
from reid.sweep_results.table import write_results
from reid.tracking import store
from reid.tracking.names import escape_metric_name
from reid.tracking.reports import log_report
from reid.tracking.synchronizer import MlflowSynchronizer
from tests.helpers import ROOT, get_mlflow_runs
from tests.report.fabricated import (
    fabricate_search,
    fabricate_sweep,
    fabricate_trial,
    plan_evaluation,
    plan_trial,
    save_record,
)

WEATHERS = {"clean": 0, "rain": 20}


def synchronize(workspace, record, launched=()):
    with MlflowSynchronizer(workspace, record.name) as synchronizer:
        synchronizer.set_record(record)
        for trial_id in launched:
            synchronizer.mark_started(trial_id)
            synchronizer.mark_ended(trial_id)


def describe_runs(store_location):
    """Return all that a user sees of each run, by trial id."""
    client, runs = get_mlflow_runs(store_location, "study")
    return {
        run.data.tags["reid.trial"]: {
            "info": (run.info.run_name, run.info.status, run.info.start_time, run.info.end_time),
            "params": run.data.params,
            "tags": {key: value for key, value in run.data.tags.items() if key != "reid.artifacts"},
            "latest": run.data.metrics,
            "history": {
                key: sorted(
                    (point.step, point.value, point.timestamp)
                    for point in client.get_metric_history(run.info.run_id, key)
                )
                for key in run.data.metrics
            },
            "inputs": sorted(json.dumps(item.to_dictionary(), sort_keys=True) for item in run.inputs.dataset_inputs),
        }
        for run in runs
    }


def list_run_ids(store_location):
    return {run.info.run_id for run in get_mlflow_runs(store_location, "study")[1]}


def test_bulk_insert_equals_client_logging(workspace_root, workspace):
    record = fabricate_search(workspace_root)
    synchronize(workspace_root, record, launched=[point.trial for point in record.cells])
    expected = describe_runs(workspace)
    client, runs = get_mlflow_runs(workspace, "study")
    for run in runs:
        client.delete_run(run.info.run_id)
    with mock.patch.object(MlflowClient, "log_batch", side_effect=AssertionError):
        synchronize(workspace_root, record)
    assert list_run_ids(workspace).isdisjoint(run.info.run_id for run in runs)
    assert describe_runs(workspace) == expected

    for point, candidate in zip(record.cells, record.search.candidates, strict=True):
        run = expected[point.trial]
        assert [entry[:2] for entry in run["history"]["search/score"]] == list(enumerate(candidate.scores, 1))
        assert [entry[0] for entry in run["history"]["cars/test/clean/mAP"]] == [2, 4][: len(candidate.scores)]
        assert run["tags"]["reid.pruned"] == json.dumps(candidate.state == "pruned")


def test_failing_bulk_insert_falls_back_to_client(workspace_root, workspace):
    record = fabricate_sweep(workspace_root, {"adasp": 70}, WEATHERS, seeds=1)
    with mock.patch("reid.tracking.database._insert_metrics", side_effect=sqlite3.OperationalError("no such column")):
        synchronize(workspace_root, record)
    (run,) = get_mlflow_runs(workspace, "study")[1]
    assert run.data.metrics["mAP"] == pytest.approx(70, abs=2)
    assert [directory.name for directory in (workspace / "mlflow-artifacts").iterdir()] == [run.info.run_id]


def test_run_has_inputs_source_and_utilization(workspace_root, workspace):
    record = fabricate_sweep(workspace_root, {"adasp": 70}, WEATHERS, seeds=1, losses=("total", "ce@1", "ce+1", "ce_1"))
    synchronize(workspace_root, record)
    (run,) = get_mlflow_runs(workspace, "study")[1]
    inputs = {(item.dataset.name, item.dataset.digest, item.tags[0].value) for item in run.inputs.dataset_inputs}
    assert inputs == {("cars", "7ea10c0ffee5", "training"), ("cars/test", "5b1e0c0ffee5", "evaluation")}
    assert {"mlflow.source.name", "reid.version", "reid.method_version"} <= run.data.tags.keys()
    metrics = run.data.metrics
    assert metrics["system/cpu_utilization_percentage"] == 90
    assert metrics["tar_1pct"] == pytest.approx(0.9 * metrics["cars/test/clean/mAP"])
    assert len({value for key, value in metrics.items() if key.startswith("loss/")}) == 4


@given(*[st.text("a1é_-./ @+\n", max_size=6) | st.just("a" * 300)] * 2)
def test_escape_metric_name_is_valid_and_injective(first, second):
    _validate_metric_name(f"loss/{escape_metric_name(first)}")
    assert (escape_metric_name(first) == escape_metric_name(second)) == (first == second)


def test_metric_name_stands_for_one_set_of_images(workspace_root, workspace):
    keys = ("rain-ground-seed0-v1", "rain-ground-lime-seed0-v1", "rain-dpt-seed0-v1")
    points = [plan_trial(f"m{index}", [plan_evaluation("rain", key)], weather="rain") for index, key in enumerate(keys)]
    for point in points:
        fabricate_trial(workspace_root, point, [50])
    for launch in ([points[0]], points[1:]):
        synchronize(workspace_root, save_record(workspace_root, launch))
    runs = describe_runs(workspace)
    assert [sorted(key for key in runs[point.trial]["latest"] if key.endswith("mAP")) for point in points] == [
        ["cars/test/rain/mAP", "mAP"],
        *(
            [f"cars/test/rain/{key}/{point.evaluations[0].fingerprint}/mAP"]
            for key, point in zip(keys[1:], points[1:], strict=True)
        ),
    ]


def test_workspaces_on_one_store_keep_each_others_runs(shared_store, tmp_path):
    first, second, copied, moved = (Workspace.from_uri(tmp_path / name) for name in ("a", "b", "copy", "moved"))
    first_record = fabricate_sweep(first, {"adasp": 70}, WEATHERS, seeds=2)
    synchronize(first, first_record)
    client, runs = get_mlflow_runs(shared_store, "study")
    shutil.copytree(first.path, copied.path)
    synchronize(second, fabricate_sweep(second, {"adasp": 60}, WEATHERS, seeds=1))
    synchronize(copied, fabricate_sweep(copied, {"adasp": 50}, WEATHERS, seeds=1))
    assert [client.get_run(run.info.run_id).to_dictionary() for run in runs] == [
        {**run.to_dictionary(), "outputs": {"model_outputs": []}} for run in runs
    ]
    run_ids = list_run_ids(shared_store)
    assert len(run_ids) == 4

    Path(first.path).rename(moved.path)
    synchronize(moved, save_record(moved, first_record.cells[:1]))
    assert list_run_ids(shared_store) == run_ids
    current = {run.data.params["seed"]: client.get_run(run.info.run_id).data.tags["reid.current"] for run in runs}
    assert current == {"0": "true", "1": "false"}


def test_runs_without_owner_tag_are_adopted_only_with_evidence(shared_store, workspace_root, workspace):
    record = fabricate_sweep(workspace_root, {"adasp": 70}, WEATHERS, seeds=2)
    completions = [
        json.loads((workspace / "trials" / point.trial / "trained.json").read_text()) for point in record.cells
    ]
    client = MlflowClient(shared_store)
    experiment_id = client.create_experiment("study")

    def create_run(point, run_tags, timestamp):
        run = client.create_run(experiment_id, tags={"reid.trial": point.trial, "reid.current": "true"} | run_tags)
        client.log_batch(run.info.run_id, [Metric("lr", 0.001, timestamp, 1)])
        return run.info.run_id

    first_epoch_end = int(1000 * completions[1]["history"][0]["finished_at"])
    own_ids = [
        create_run(record.cells[0], {"reid.weights": completions[0]["attempt"]}, 0),
        create_run(record.cells[1], {}, first_epoch_end),
    ]
    foreign_ids = [create_run(record.cells[0], {"reid.weights": "0" * 12}, 0), create_run(record.cells[1], {}, 5)]
    foreign_runs = [client.get_run(run_id).to_dictionary() for run_id in foreign_ids]
    synchronize(workspace_root, record)
    assert list_run_ids(shared_store) == {*own_ids, *foreign_ids}
    assert [client.get_run(run_id).to_dictionary() for run_id in foreign_ids] == foreign_runs
    assert all("mAP" in client.get_run(run_id).data.metrics for run_id in own_ids)


def test_failing_artifact_affects_no_other_run_and_is_retried(shared_store, workspace_root, workspace, capsys):
    record = fabricate_sweep(workspace_root, {"adasp": 70}, WEATHERS)
    (weights,) = workspace.glob("trials/*-s0-*/attempts/*/model.safetensors")
    weights.rename(workspace / "hidden")
    synchronize(workspace_root, record)
    client, runs = get_mlflow_runs(shared_store, "study")

    def list_seeds_with_model():
        return sorted(
            run.data.params["seed"] for run in runs if len(client.list_artifacts(run.info.run_id, "model")) == 2
        )

    assert [(run.info.status, "mAP" in run.data.metrics) for run in runs] == [("FINISHED", True)] * 3
    assert list_seeds_with_model() == ["1", "2"]
    assert capsys.readouterr().err.count("lacks part of the run") == 1
    (workspace / "hidden").rename(weights)
    synchronize(workspace_root, record)
    assert list_seeds_with_model() == ["0", "1", "2"]


@pytest.mark.parametrize("is_on_network", [False, True])
def test_weights_are_linked_not_copied(workspace_root, workspace, tmp_path, monkeypatch, is_on_network):
    monkeypatch.setenv("REID_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "_is_on_network_file_system", lambda _: is_on_network)
    store.get_database_file(workspace_root).parent.mkdir(parents=True, exist_ok=True)
    (workspace / "mlflow.db").rename(store.get_database_file(workspace_root))
    synchronize(workspace_root, fabricate_sweep(workspace_root, {"adasp": 70}, WEATHERS, seeds=1))
    (weights,) = workspace.glob("trials/*/attempts/*/model.safetensors")
    others = set(tmp_path.rglob("*.safetensors")) - {weights}
    assert [file.samefile(weights) for file in others] == [True, True]
    assert set(store.find_model_links(workspace_root, [Workspace.from_uri(weights)])) == others


def test_copied_workspace_keeps_runs_and_registered_models(workspace_root, workspace, tmp_path):
    record = fabricate_sweep(workspace_root, {"adasp": 70}, WEATHERS, seeds=1)
    synchronize(workspace_root, record)
    client, (run,) = get_mlflow_runs(workspace, "study")
    client.create_registered_model("best")
    client.create_model_version("best", f"{run.info.artifact_uri}/model", run.info.run_id)
    copy = shutil.copytree(workspace, tmp_path / "copy 100%")
    synchronize(Workspace.from_uri(copy), record)
    client = MlflowClient(store.get_tracking_uri(Workspace.from_uri(copy)))
    directory = copy / "mlflow-artifacts" / run.info.run_id / "artifacts"
    assert client.get_run(run.info.run_id).info.artifact_uri == directory.as_uri()
    assert client.get_model_version("best", 1).source == (directory / "model").as_uri()
    assert (directory / "model.safetensors").samefile(*copy.glob("trials/*/attempts/*/model.safetensors"))


def test_unchanged_sweep_does_not_import_mlflow(workspace_root, workspace):
    record = fabricate_sweep(workspace_root, {"adasp": 70}, WEATHERS, seeds=1)
    write_results(workspace_root, record)
    synchronize(workspace_root, record)
    log_report(workspace_root, "study", {"report.html": b""})
    script = f"""
import sys
from reid.storage.workspace import Workspace
from reid.sweep_results.sweep_record import open_sweep
from reid.tracking.synchronizer import MlflowSynchronizer
workspace = Workspace.from_uri({str(workspace)!r})
with MlflowSynchronizer(workspace, "study") as synchronizer:
    synchronizer.set_record(open_sweep(workspace, "study"))
assert "mlflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)

    run_ids = list_run_ids(workspace)
    synchronize(workspace_root, fabricate_sweep(workspace_root, {"adasp": 70}, WEATHERS, seeds=1))  # Retrained.
    assert len(list_run_ids(workspace) - run_ids) == len(list_run_ids(workspace)) == 1


@pytest.mark.parametrize("is_embedded", [True, False])
def test_summary_run_has_results_and_latest_report(workspace_root, workspace, request, is_embedded):
    store_location = workspace if is_embedded else request.getfixturevalue("shared_store")
    record = fabricate_sweep(workspace_root, {"adasp": 70}, WEATHERS, seeds=1)
    write_results(workspace_root, record)
    synchronize(workspace_root, record)
    for name in ("old.html", "report.html"):
        log_report(workspace_root, "study", {name: b"page"})
    client, (trial_run,) = get_mlflow_runs(store_location, "study")
    (run,) = client.search_runs([trial_run.info.experiment_id], "tags.`reid.summary` = 'true'")
    assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["report", "results.csv"]
    assert [file.path for file in client.list_artifacts(run.info.run_id, "report")] == ["report/report.html"]
