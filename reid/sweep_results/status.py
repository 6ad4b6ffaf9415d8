"""The state and progress of each trial of a sweep, and an estimate of the sweep's remaining time."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import mean
from typing import Literal, Self

from reid.storage.workspace import Workspace
from reid.sweep_results.sweep_record import GridPointRecord, SweepRecord
from reid.sweep_results.table import Row, get_axis_columns
from reid.training.history import EpochMetrics
from reid.trial.store import CompletionRecord, EvaluationRecord, TrialStore

RECENT_EPOCHS = 5  # Speeds are averaged over this many epochs.

TrialState = Literal["waiting", "running", "paused", "stopped", "failed", "finished"]
UNFINISHED_STATES = ("waiting", "running", "stopped")


@dataclass(frozen=True)
class TrialStatus:
    state: TrialState
    history: list[EpochMetrics]
    results: dict[str, EvaluationRecord]  # By evaluation fingerprint.
    trained: CompletionRecord | None = None
    failure: str | None = None

    @classmethod
    def load(cls, workspace: Workspace, cell: GridPointRecord) -> Self:
        """Read the status of the trial of `cell` from its directory."""
        store = TrialStore.from_id(workspace, cell.trial)
        fingerprints = [evaluation.fingerprint for evaluation in cell.evaluations]
        completion, results = store.load_completion(), store.load_results(fingerprints, cell.pause_at)
        is_evaluated = all(fingerprint in results for fingerprint in fingerprints)
        if completion and is_evaluated:
            return cls("finished", completion.history, results, completion)
        attempt = store.load_latest_attempt()
        if attempt is None:
            return cls("waiting", [], results, completion)
        state: TrialState
        if attempt.is_alive:
            state = "running"
        elif is_evaluated:
            state = "paused"
        elif attempt.failure:
            state = "failed"
        else:
            state = "waiting" if completion else "stopped"
        history = completion.history if completion else attempt.history
        return cls(state, history, results, completion, attempt.failure if state == "failed" else None)

    @property
    def seconds_per_epoch(self) -> float | None:
        return mean(epoch.seconds for epoch in self.history[-RECENT_EPOCHS:]) if self.history else None


@dataclass(frozen=True)
class SweepStatus:
    record: SweepRecord
    trials: dict[str, tuple[GridPointRecord, TrialStatus]]  # By trial id.

    @classmethod
    def load(cls, workspace: Workspace, record: SweepRecord, previous: Self | None = None) -> Self:
        """Read each trial's status. Trials that had finished in `previous` are not read again."""
        trials = {}
        for trial_id, cell in record.group_by_trial().items():
            cached = previous.trials.get(trial_id) if previous else None
            if cached and cached[0] == cell and cached[1].state == "finished":
                trials[trial_id] = cached
            else:
                trials[trial_id] = (cell, TrialStatus.load(workspace, cell))
        return cls(record, trials)

    @property
    def is_finished(self) -> bool:
        """Whether every trial has a result or has failed, and a search has nothing more to try."""
        if self.record.search and not self.record.search.is_finished:
            return False
        return not any(status.state in UNFINISHED_STATES for _, status in self.trials.values())

    def build_rows(self) -> list[Row]:
        """Return one row per trial, as `reid status --json` prints them."""
        candidates = self.record.search.candidates if self.record.search else []
        pruned = {(candidate.method, candidate.index) for candidate in candidates if candidate.state == "pruned"}
        rows = []
        for cell, status in self.trials.values():
            seconds_left = None
            if status.state == "running" and status.seconds_per_epoch is not None:
                seconds_left = _count_remaining_epochs(cell, status) * status.seconds_per_epoch
            row = {
                "trial": cell.trial,
                **get_axis_columns(cell.axes),
                "state": status.state,
                "epoch": len(status.history),
                "epochs": cell.epochs,
                "images_per_second": status.history[-1].images_per_second if status.history else None,
                "seconds_left": seconds_left,
                "failure": status.failure,
            }
            if self.record.search:
                row["pruned"] = (cell.axes["method"], cell.candidate) in pruned
            rows.append(row)
        return rows

    def estimate_seconds_left(self) -> float | None:
        """Estimate the remaining training time, if as many trials keep running as run now.

        A trial that has not started is given the speed of other trials of its method and dataset, or else of all
        trials. Returns None if no trial is running, or if none has finished an epoch.
        """
        running_count = sum(status.state == "running" for _, status in self.trials.values())
        timings = defaultdict(list)
        for cell, status in self.trials.values():
            if (seconds := status.seconds_per_epoch) is not None:
                method = cell.axes["method"]
                for group in ((method, cell.axes["dataset"]), (method,), ()):
                    timings[group].append(seconds)
        if not (running_count and timings):
            return None
        averages = {group: mean(values) for group, values in timings.items()}

        durations = []
        scheduled_epochs: Counter[str] = Counter()
        for cell, status in self.trials.values():
            method = cell.axes["method"]
            scheduled_epochs[method] += cell.pause_at or cell.epochs
            if status.state in UNFINISHED_STATES:
                seconds = status.seconds_per_epoch or averages.get((method, cell.axes["dataset"]), averages[()])
                durations.append(_count_remaining_epochs(cell, status) * seconds)
        total_seconds = sum(durations)
        if self.record.search:
            for method, search in self.record.search.methods.items():
                unscheduled_epochs = max(0, search.expected_epochs - scheduled_epochs[method])
                total_seconds += unscheduled_epochs * averages.get((method,), averages[()])
        return max(total_seconds / running_count, *durations)


def _count_remaining_epochs(cell: GridPointRecord, status: TrialStatus) -> int:
    return max(0, (cell.pause_at or cell.epochs) - len(status.history))
