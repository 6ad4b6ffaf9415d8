"""The driver with the in-process executor. test_embedded.py and test_faults.py run it on Ray."""

import gc
import os
import re
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from reid.execution import ray_executor
from reid.execution.executor import InProcessExecutor
from reid.preprocessing import depth
from reid.preprocessing.weather_shards import WeatherShardTask
from reid.runtime.device import Device
from reid.storage import nfs
from reid.storage.paths import StoragePath
from reid.sweep import recorder
from reid.sweep.config import Sweep
from reid.sweep.driver import SweepDriver
from reid.sweep.planner import SweepPlan
from reid.sweep.run import run_sweep
from reid.sweep.scheduler import TrialRequest
from reid.training.trainer import Trainer
from reid.trial import runner
from reid.trial.data_config import DatasetCache
from reid.trial.evaluation_files import store_results
from reid.trial.runner import EvaluationTask, TrainingTask
from tests.helpers import TINY, run_cli, write_sweep
from tests.sweep.conftest import FAULTY


@pytest.fixture(autouse=True)
def _disable_mlflow(monkeypatch):
    """Creating its store takes seconds, and tests/tracking covers it."""
    monkeypatch.setattr(recorder, "MlflowSynchronizer", lambda *arguments: MagicMock())


@pytest.fixture
def run_study(workspace_root):
    def run(grid=None, settings=None, **sections):
        sweep = Sweep.read(str(write_sweep(Path("study.yaml"), grid, TINY | (settings or {}), **sections)), {})
        return run_sweep(sweep, workspace_root, executor=InProcessExecutor(Device.select("cpu")))

    return run


def get_status_by_method():
    return {trial["method"]: trial for trial in run_cli("status", "study", "--json").json["trials"]}


class ListScheduler:
    def __init__(self, batches):
        self.batches, self.events = list(batches), []

    def suggest_trials(self):
        self.events.append("suggest")
        return self.batches.pop(0) if self.batches else ()

    def report_trial(self, request, results, failure):
        self.events.append((request.point.axes["seed"], request.pause_at, len(results), failure))

    def annotate_record(self, record):
        return record


def test_driver_asks_the_scheduler_when_a_slot_is_free_and_reports_each_request_once(workspace_root, cpu, capsys):
    file = write_sweep(Path("study.yaml"), {"seed": [0, 1]}, TINY | {"validation": 2})
    sweep = Sweep.read(str(file), {})
    first, second = sweep.expand_grid()

    def run_scheduler():
        batches = [[TrialRequest(first, 1)], [TrialRequest(second, 1), TrialRequest(second, 1), TrialRequest(second)]]
        scheduler = ListScheduler(batches)
        with SweepDriver(workspace_root, sweep, InProcessExecutor(cpu)) as driver:
            driver.run(SweepPlan("study", DatasetCache(workspace_root), sweep.config.evaluate, True), scheduler)
        assert [cell.pause_at for cell in driver.record.cells] == [1, None]
        return scheduler.events

    reports = [(0, 1, 1, None), (1, 1, 1, None), (1, 1, 1, None), (1, None, 1, None)]
    assert run_scheduler() == ["suggest", reports[0], "suggest", *reports[1:], "suggest"]
    assert re.findall(r"Epoch (\d)/2", capsys.readouterr().err) == ["1", "1", "2"]
    assert run_scheduler() == ["suggest", reports[0], "suggest", *reports[1:], "suggest"]
    assert "Epoch" not in capsys.readouterr().err


def test_driver_fails_only_the_trials_that_need_a_failed_input(run_study, monkeypatch):
    monkeypatch.setattr(WeatherShardTask, "run", lambda *arguments: 1 / 0)
    methods = [{"name": name, "method": "baseline", "set": {"weather": name}} for name in ("clean", "fog")]
    result = run_study({"method": methods}, {"epochs": 1})
    status = get_status_by_method()
    assert (status["clean"]["state"], status["fog"]["state"]) == ("finished", "failed")
    assert result.failures == {status["fog"]["trial"]: "ZeroDivisionError: division by zero"}
    assert run_cli("logs", status["fog"]["trial"]).check().out.count("1 / 0") == 1


@pytest.mark.parametrize("fault", ["exits", "exits when built"])
def test_driver_survives_sys_exit_in_a_method(run_study, fault):
    result = run_study(
        {"method": [{"name": "bad", "method": FAULTY, "set": {"fault": fault}}, "baseline"]}, {"epochs": 3}
    )
    assert [row["method"] for row in result.rows] == ["baseline"]
    (message,) = result.failures.values()
    assert re.search(r"called sys.exit\(0\).*faulty.py, line \d+", message)
    assert run_cli("train", "--trial", *result.failures).code == 1


def test_driver_retries_eagerly_after_the_tuned_path_runs_out_of_memory(run_study, monkeypatch, capsys):
    run_epochs = Trainer.run_epochs

    def fail_unless_eager(trainer):
        if not trainer.device.eager_only:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return run_epochs(trainer)

    monkeypatch.setattr(Trainer, "run_epochs", fail_unless_eager)
    monkeypatch.setattr(Device, "uses_tuned_path", property(lambda device: not device.eager_only))
    monkeypatch.setattr(
        runner, "store_results", lambda *args: store_results(*args[:-1], replace(args[-1], eager_only=True))
    )
    result = run_study(settings={"epochs": 1})
    assert (result.failures, len(result.rows)) == ({}, 1)
    assert len(re.findall(r"Retrying train/\S+ in eager mode: OutOfMemoryError", capsys.readouterr().err)) == 1


def test_driver_frees_the_trainer_before_scoring(run_study, monkeypatch):
    trainers, post_init, evaluate = [], Trainer.__post_init__, EvaluationTask.run
    monkeypatch.setattr(Trainer, "__post_init__", lambda self: trainers.append(weakref.ref(self)) or post_init(self))

    def evaluate_alone(task, *arguments):
        gc.collect()  # As `release_gpu_memory` does on a GPU.
        assert [reference() for reference in trainers] == [None]
        evaluate(task, *arguments)

    monkeypatch.setattr(EvaluationTask, "run", evaluate_alone)
    assert run_study(settings={"epochs": 1}).failures == {}


def test_driver_sees_results_that_an_nfs_client_has_cached_as_missing(run_study, monkeypatch):
    """A model of the driver's NFS client: a failed lookup is cached until the parent directory is listed."""
    missing_paths, is_worker = set(), False
    exists, read_bytes, scandir = StoragePath.exists, StoragePath.read_bytes, os.scandir

    def look_up(file):
        if not is_worker and "/trials/" in file.path and not exists(file):
            missing_paths.add(file.path)
        return exists(file) and (is_worker or file.path not in missing_paths)

    def read_through_cache(file):
        if not look_up(file):
            raise FileNotFoundError(file.path)
        return read_bytes(file)

    def list_and_refresh(path):
        if not is_worker:
            missing_paths.difference_update({name for name in missing_paths if Path(name).parent == Path(path)})
        return scandir(path)

    def run_on_another_node(run):
        def wrapper(task, *arguments):
            nonlocal is_worker
            task.request.trial.store.load_results([item.fingerprint for item in task.request.evaluations])  # A poll.
            assert missing_paths
            is_worker = True
            run(task, *arguments)
            is_worker = False

        return wrapper

    monkeypatch.setattr(recorder, "UPDATE_INTERVAL_SECONDS", 1000)
    monkeypatch.setattr(StoragePath, "exists", look_up)
    monkeypatch.setattr(StoragePath, "read_bytes", read_through_cache)
    monkeypatch.setattr(nfs, "os", SimpleNamespace(scandir=list_and_refresh))
    for task_type in (TrainingTask, EvaluationTask):
        monkeypatch.setattr(task_type, "run", run_on_another_node(task_type.run))
    result = run_study(settings={"epochs": 1})
    assert (result.failures, len(result.rows)) == ({}, 1)


def test_evaluation_only_trial_reads_depth_weights_from_the_workspace(run_study, workspace_root, monkeypatch):
    fetched = []

    def estimate_flat_depth(images, count, device):
        fetched.extend(download.fetch() for download in depth.DPT_FILES)
        return [np.full((depth.STORED_SIDE,) * 2, 20, np.float16)] * count

    monkeypatch.setattr(depth, "estimate_depth", estimate_flat_depth)
    stored_files = [workspace_root.weights_directory / download.stored_name for download in depth.DPT_FILES]
    for file in stored_files:
        file.write_bytes(b"as after reid fetch")
    settings = {"epochs": 0, "depth": "dpt"}
    assert run_study(settings=settings).failures == {}
    assert run_study(settings=settings, evaluate={"weather": ["clean", "fog", "rain"]}).failures == {}
    assert fetched == [file.get_local_path() for file in stored_files]


def test_sweep_reports_an_unusable_gpu_before_any_trial(monkeypatch, workspace):
    monkeypatch.setattr(ray_executor, "find_cuda_problem", lambda: "The driver is too old.")
    assert "The driver is too old." in run_cli("sweep", write_sweep(Path("study.yaml"))).user_error
    assert not (workspace / "trials").exists()


def test_train_runs_a_failed_trial_of_a_sweep_from_its_checkpoint(run_study, tmp_path):
    source = Path(FAULTY).read_text()
    (tmp_path / "mine.py").write_text(source)
    settings = {"epochs": 4, "fault": "raises once", "signals": str(tmp_path)}
    (trial_id,) = run_study({"method": "mine.py"}, settings, evaluate={"weather": ["clean", "fog"]}).failures
    assert re.search(
        r"(?s)mine.py\", line \d+, in before_step.*Failed: ValueError: a bug", run_cli("logs", trial_id[-8:]).out
    )

    (tmp_path / "mine.py").write_text(source + "\nprint('debugging', file=__import__('sys').stderr)\n")
    edited = run_cli("train", "--trial", trial_id, "--method", "mine.py", "--max-steps", 1, "--json")
    assert (edited.json["trial"], re.findall(r"Epoch (\d)/4", edited.err)) == (None, ["3"])

    (tmp_path / "mine.py").unlink()
    resumed = run_cli("train", "--trial", trial_id[-8:], "--json")
    assert (resumed.json["trial"], re.findall(r"Epoch (\d)/4", resumed.err)) == (trial_id, ["3", "4"])
    assert [row["test_weather"] for row in resumed.json["results"]] == ["clean", "fog"]
    assert get_status_by_method()["mine"]["state"] == "finished"


def test_train_runs_a_trial_that_its_sweep_never_started(run_study, monkeypatch, workspace):
    with monkeypatch.context() as patch:
        patch.setattr(InProcessExecutor, "run", lambda *arguments: None)
        run_study({"method": [FAULTY], "seed": [0, 1]}, {"epochs": 1})
    assert not (workspace / "trials").exists()
    assert "could be any of" in run_cli("train", "--trial", "faulty").user_error
    assert "no trial 'other'" in run_cli("train", "--trial", "other").user_error
    assert "'lr' cannot be set" in run_cli("train", "--trial", "-s1-", "--set", "lr=1").user_error
    assert "--seed cannot be given" in run_cli("train", "--trial", "-s1-", "--seed", 1).user_error
    assert "has started" in run_cli("logs", "faulty").user_error
    run_cli("train", "--trial", "-s1-").check()
    states = [trial["state"] for trial in run_cli("status", "study", "--json").json["trials"]]
    assert states == ["waiting", "finished"]
