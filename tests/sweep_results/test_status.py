import json
import time

import pytest

from reid.cli import status as status_command
from reid.sweep_results.sweep_record import GridPointRecord, PlannedEvaluation, SweepRecord
from reid.training.history import EpochMetrics
from reid.trial.store import AttemptRecord, TrialStore
from tests.helpers import run_cli

METHODS = {"fast-0": "fast", "fast-1": "fast", "slow-0": "slow", "slow-1": "slow"}


@pytest.fixture
def save_attempt(workspace_root):
    """Save a sweep of four waiting trials of 10 epochs, and return a function that records a trial's progress."""
    evaluations = [PlannedEvaluation(fingerprint="evaluation", protocol="protocol", labels={})]
    cells = [
        GridPointRecord(trial=trial_id, axes={"dataset": "cars", "method": method}, epochs=10, evaluations=evaluations)
        for trial_id, method in METHODS.items()
    ]
    SweepRecord(name="study", cells=cells, uses=[]).save_to_workspace(workspace_root)

    def save(trial_id, epoch_count=0, seconds=1, failure=None):
        epoch = EpochMetrics(stage="main", steps=1, losses={}, lr=0.1, images=100, seconds=seconds, finished_at=0)
        attempt = AttemptRecord(
            started_at=0, updated_at=time.time(), history=[epoch] * epoch_count, failure=failure, ended=bool(failure)
        )
        attempt.save(TrialStore.from_id(workspace_root, trial_id).get_attempt_directory("attempt") / "progress.json")

    return save


def test_status_estimates_time_left_from_each_methods_speed(save_attempt):
    assert run_cli("status", "study", "--json").json["seconds_left"] is None
    save_attempt("fast-0", epoch_count=4, seconds=10)
    save_attempt("slow-0", epoch_count=2, seconds=30)
    status = run_cli("status", "study", "--json").json
    assert [row["seconds_left"] for row in status["trials"]] == [60, None, 240, None]
    assert status["seconds_left"] == (60 + 100 + 240 + 300) / 2


def test_status_prints_command_that_reproduces_failure(save_attempt, workspace, monkeypatch):
    save_attempt("slow-1", failure="The loss is NaN.")
    output = run_cli("status", "study").check().out
    assert "slow-1: The loss is NaN." in output
    assert "reid train --trial slow-1\n" in output
    monkeypatch.delenv("REID_WORKSPACE")
    output = run_cli("status", "study", "--workspace", workspace).check().out
    assert f"reid train --trial slow-1 --workspace {workspace}\n" in output


@pytest.mark.parametrize("as_json", [False, True])
def test_status_watch_follows_sweep_until_it_ends(save_attempt, monkeypatch, as_json):
    save_attempt("fast-0", epoch_count=4, seconds=10)
    remaining_ids = list(METHODS)
    monkeypatch.setattr(status_command.time, "sleep", lambda _: save_attempt(remaining_ids.pop(), failure="Error."))
    lines = run_cli("status", "study", "--watch", *(["--json"] if as_json else [])).check().out.splitlines()
    if as_json:
        assert [json.loads(line)["seconds_left"] for line in lines] == [360, 260, 160, 60, None]
    else:
        assert lines[0] == "study: 1 running, 3 waiting; about 6 min of training left"
        assert lines[-1] == "study: 4 failed"
