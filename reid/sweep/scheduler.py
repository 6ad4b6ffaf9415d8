"""The interface through which a search adds trials to a running sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from reid.sweep.config import GridPoint
from reid.sweep_results.sweep_record import SweepRecord
from reid.trial.store import EvaluationRecord


@dataclass(frozen=True, eq=False)
class TrialRequest:
    point: GridPoint
    pause_at: int | None = None  # Score the weights of this epoch and stop, keeping the checkpoint.


class TrialScheduler(Protocol):
    def suggest_trials(self) -> Sequence[TrialRequest]:
        """Called whenever a slot is free. The sweep ends when this returns nothing and no trial is unfinished."""

    def report_trial(self, request: TrialRequest, results: list[EvaluationRecord], failure: str | None) -> None:
        """Called once for each request. Stored results are reported before the next call of `suggest_trials`."""

    def annotate_record(self, record: SweepRecord) -> SweepRecord:
        """Return `record`, which has one cell for each grid point, with what the scheduler wants stored in it."""
