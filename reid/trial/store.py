"""The files of one trial. Each attempt writes to its own directory, and `trained.json` names the one that counts."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from reid.errors import UserError, format_truncated_list
from reid.evaluation.metrics import RetrievalMetrics
from reid.storage.nfs import refresh_directory
from reid.storage.paths import StoragePath
from reid.storage.records import Record
from reid.storage.workspace import Workspace
from reid.training.history import EpochMetrics

HEARTBEAT_SECONDS = 10


class TrialRecord(Record):
    """The settings of a trial, stored when its first attempt starts."""

    id: str
    method: str
    method_version: str
    own_method: bool
    recipe: dict[str, Any]
    setup: dict[str, Any]
    train_fingerprint: str
    identities: int
    images: int
    condition: str
    departures: dict[str, dict[str, Any]]


class CompletionHeader(Record):
    """The part of a `CompletionRecord` that locates the results. It loads much faster, since it skips the history."""

    attempt: str


class CompletionRecord(CompletionHeader):
    """Marks training as finished. It is written after the model file of `attempt`."""

    weights_crc32: int
    history: list[EpochMetrics]
    environment: dict[str, str]


class AttemptRecord(Record):
    """The progress of an attempt, rewritten after each checkpoint and as a heartbeat."""

    started_at: float
    updated_at: float
    history: list[EpochMetrics] = []
    failure: str | None = None
    ended: bool = False

    @property
    def is_alive(self) -> bool:
        return not self.ended and time.time() - self.updated_at < 3 * HEARTBEAT_SECONDS


class EvaluationRecord(Record):
    """The scores of one evaluation. It is written after the per-query table and the contact sheet beside it."""

    labels: dict[str, Any]
    conditions: tuple[str, str]
    protocol: dict[str, Any]
    benchmark: str | None  # The benchmark's format, if the dataset and the split have its published counts.
    index: str  # The dataset's index file, relative to the workspace.
    images: list[tuple[str, str]]  # For queries and gallery: the directory of shards, and the index into them.
    scores: RetrievalMetrics
    environment: dict[str, str]
    finished_at: float


@dataclass(frozen=True)
class TrialStore:
    """The directory of a trial. Only this class knows the names in it."""

    root: StoragePath

    @classmethod
    def from_id(cls, workspace: Workspace, trial_id: str) -> Self:
        return cls(workspace.trials_directory / trial_id)

    @classmethod
    def find(cls, workspace: Workspace, text: str) -> Self | None:
        """Return the trial whose id is `text`, or else the only one whose id contains it."""
        directories = {directory.name: directory for directory in workspace.trials_directory.list_directory()}
        matches = [text] if text in directories else [name for name in directories if text in name]
        if len(matches) > 1:
            raise UserError(f"'{text}' could be any of the trials {format_truncated_list(matches)}.")
        return cls(directories[matches[0]]) if matches else None

    @property
    def record_file(self) -> StoragePath:
        return self.root / "trial.json"

    @property
    def source_file(self) -> StoragePath:
        return self.root / "method.py"

    @property
    def source_directory(self) -> StoragePath:
        return self.root / "source"

    @property
    def marker(self) -> StoragePath:
        return self.root / "trained.json"

    @property
    def attempts_directory(self) -> StoragePath:
        return self.root / "attempts"

    def get_attempt_directory(self, attempt_id: str) -> StoragePath:
        return self.attempts_directory / attempt_id

    def get_progress_file(self, attempt_id: str) -> StoragePath:
        return self.get_attempt_directory(attempt_id) / "progress.json"

    def get_log_file(self, attempt_id: str) -> StoragePath:
        return self.get_attempt_directory(attempt_id) / "output.log"

    def get_traceback_file(self, attempt_id: str) -> StoragePath:
        return self.get_attempt_directory(attempt_id) / "traceback.txt"

    def get_model_file(self, completion: CompletionRecord) -> StoragePath:
        return self.get_attempt_directory(completion.attempt) / "model.safetensors"

    def get_results_directory(self, completion: CompletionHeader) -> StoragePath:
        return self.get_attempt_directory(completion.attempt) / "evaluations"

    def get_paused_results_directory(self, epoch: int) -> StoragePath:
        return self.root / "paused" / f"epoch-{epoch:04}"

    def refresh(self) -> None:
        """Make what another node wrote for this trial visible on NFS."""
        if not (self.root.is_remote or self.root.exists()):
            refresh_directory(self.root.get_sibling(""))
        refresh_directory(self.root, depth=3)

    def list_attempts(self) -> list[StoragePath]:
        return self.attempts_directory.list_directory()

    def load_completion(self) -> CompletionRecord | None:
        return CompletionRecord.load(self.marker)

    def find_results_directory(self, epoch: int | None = None) -> StoragePath | None:
        """Return the directory for the weights at which a search paused in `epoch`, or else for the final weights."""
        if epoch is not None:
            return self.get_paused_results_directory(epoch)
        completion = CompletionHeader.load(self.marker)
        return self.get_results_directory(completion) if completion else None

    def list_finished_evaluations(self, epoch: int | None = None) -> set[str]:
        """Return the fingerprints of the evaluations in `find_results_directory(epoch)`."""
        directory = self.find_results_directory(epoch)
        names = [file.name for file in directory.list_directory()] if directory else []
        return {name.removesuffix(".json") for name in names if name.endswith(".json")}

    def load_results(self, fingerprints: Iterable[str], epoch: int | None = None) -> dict[str, EvaluationRecord]:
        """Return those of the evaluations `fingerprints` that are in `find_results_directory(epoch)`."""
        directory = self.find_results_directory(epoch)
        if directory is None:
            return {}
        return {name: record for name in fingerprints if (record := EvaluationRecord.load(directory / f"{name}.json"))}

    def load_all_results(self) -> list[EvaluationRecord]:
        """Return every evaluation of the final weights."""
        return list(self.load_results(sorted(self.list_finished_evaluations())).values())

    def load_attempts(self) -> dict[str, AttemptRecord]:
        """Return the record of each attempt by its id, in the order in which they started."""
        attempt_ids = [directory.name for directory in self.list_attempts()]
        records = {name: record for name in attempt_ids if (record := AttemptRecord.load(self.get_progress_file(name)))}
        return dict(sorted(records.items(), key=lambda item: item[1].started_at))

    def load_latest_attempt(self) -> AttemptRecord | None:
        return next(reversed(self.load_attempts().values()), None)

    def count_completed_epochs(self) -> int:
        """Return the number of checkpointed epochs of the attempt that got furthest."""
        return len(self._load_longest_history())

    def end_attempt(self, attempt_id: str, failure: str | None = None) -> None:
        """Set `ended` and `failure` in the record of `attempt_id`, after its worker crashed or was interrupted.

        With a `failure`, the record is created if the attempt never started.
        """
        file = self.get_progress_file(attempt_id)
        record = AttemptRecord.load(file)
        if record is None and failure:
            record = AttemptRecord(started_at=time.time(), updated_at=time.time(), history=self._load_longest_history())
        if record and (failure or not record.ended):
            record.model_copy(update={"ended": True, "failure": failure}).save(file)

    def _load_longest_history(self) -> list[EpochMetrics]:
        return max((record.history for record in self.load_attempts().values()), key=len, default=[])
