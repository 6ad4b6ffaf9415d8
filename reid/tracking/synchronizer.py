"""Keeps MLflow up to date from a background thread. No error here stops a sweep."""

import threading
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from reid import __version__
from reid.storage.hashing import compute_fingerprint
from reid.storage.workspace import Workspace
from reid.sweep_results.sweep_record import SweepRecord
from reid.tracking import tags
from reid.tracking.artifacts import RunArtifacts
from reid.tracking.database import read_sync_state
from reid.tracking.snapshot import TrackedTrial
from reid.tracking.store import (
    format_mlflow_error,
    get_database_file,
    get_server_uri,
    get_tracking_uri,
    strip_credentials,
)
from reid.trial.store import TrialStore
from reid.utils.concurrency import run_periodically
from reid.utils.logging import get_logger

if TYPE_CHECKING:
    from reid.tracking.session import TrackingSession

logger = get_logger(__name__)

UPDATE_INTERVAL_SECONDS = 1
RETRY_DELAY_SECONDS = 15
ARTIFACT_SECONDS_PER_UPDATE = 5  # Slow uploads delay the metrics of running trials by about this long.
MIN_RUNS_TO_ANNOUNCE = 100


class MlflowSynchronizer:
    """A context manager. The driver's calls only record what has changed, and never wait for MLflow."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name = workspace, name
        self._stack = ExitStack()
        # The driver writes these.
        self._lock = threading.Lock()
        self._new_record: SweepRecord | None = None
        self._running_ids: set[str] = set()
        self._launched_ids: set[str] = set()
        self._stale_ids: set[str] = set()
        # Only `_update_store` uses these.
        self._record: SweepRecord | None = None
        self._trials: dict[str, TrackedTrial] = {}
        self._session: TrackingSession | None = None
        self._pending_artifacts: dict[str, RunArtifacts] = {}
        self._failed_ids: set[str] = set()
        self._retry_at = 0.0
        self._has_warned = False

    def __enter__(self) -> Self:
        self._stack.enter_context(run_periodically(self._update_store, UPDATE_INTERVAL_SECONDS))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()
        self._stale_ids |= self._running_ids | self._failed_ids
        self._running_ids, self._failed_ids, self._retry_at = set(), set(), 0
        self._update_store(is_final=True)

    def set_record(self, record: SweepRecord) -> None:
        """Mirror `record` from now on."""
        # A search modifies its history in place, and changes are found by comparing with the previous record.
        search = record.search and record.search.model_copy(deep=True)
        with self._lock:
            self._new_record = record.model_copy(update={"search": search})

    def mark_started(self, trial_id: str) -> None:
        with self._lock:
            self._running_ids.add(trial_id)
            self._launched_ids.add(trial_id)

    def mark_ended(self, trial_id: str) -> None:
        with self._lock:
            self._running_ids.discard(trial_id)
            self._stale_ids.add(trial_id)

    def _update_store(self, is_final: bool = False) -> None:
        if time.monotonic() < self._retry_at:
            return
        with self._lock:
            new_record, self._new_record = self._new_record, None
            # Cleared before writing, so that a trial that ends during the write is written again.
            stale_ids, self._stale_ids = self._stale_ids, set()
            running_ids, launched_ids = set(self._running_ids), set(self._launched_ids)
        record = self._record = new_record or self._record
        if record is None:
            return
        try:
            if self._session is None and not launched_ids and self._is_up_to_date(record):
                return
            if self._session is None or new_record:
                stale_ids |= self._switch_record(record)
            self._write_runs(record, stale_ids | running_ids, running_ids, launched_ids, is_final)
        except Exception as error:
            # A request may have succeeded although its response was lost, so the next session rereads the store.
            self._session, self._retry_at = None, time.monotonic() + RETRY_DELAY_SECONDS
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    f"MLflow at {strip_credentials(get_tracking_uri(self._workspace))} is failing "
                    f"({format_mlflow_error(error, self._workspace)}). The sweep continues. Its runs are logged when "
                    "MLflow responds, now or the next time that you run this command."
                )

    def _switch_record(self, record: SweepRecord) -> set[str]:
        """Open a session if there is none, and return the ids of the started trials whose entries have changed."""
        from reid.tracking.session import TrackingSession

        previous_trials = self._trials if self._session else {}
        self._session = self._session or TrackingSession(self._workspace, self._name, self._handle_run_error)
        self._session.set_record(record)
        candidates = record.search.candidates if record.search else []
        by_index = {(candidate.method, candidate.index): candidate for candidate in candidates}
        self._trials = {
            trial_id: TrackedTrial(
                point, None if point.candidate is None else by_index.get((point.axes["method"], point.candidate))
            )
            for trial_id, point in record.group_by_trial().items()
        }
        started_ids = {directory.name for directory in self._workspace.trials_directory.list_directory()}
        return {
            trial_id
            for trial_id in started_ids & self._trials.keys()
            if previous_trials.get(trial_id) != self._trials[trial_id]
        }

    def _write_runs(
        self, record: SweepRecord, trial_ids: set[str], running_ids: set[str], launched_ids: set[str], is_final: bool
    ) -> None:
        assert self._session
        trials = {trial_id: trial for trial_id, trial in self._trials.items() if trial_id in trial_ids}
        if (missing_count := self._session.count_missing_runs(trials.keys() - launched_ids)) >= MIN_RUNS_TO_ANNOUNCE:
            logger.info(f"Logging {missing_count:,} earlier trials to MLflow.")
        # Metrics come first, so that no upload delays or blocks them.
        self._pending_artifacts |= self._session.write_runs(trials, running_ids, launched_ids)
        deadline = time.monotonic() + ARTIFACT_SECONDS_PER_UPDATE
        for trial_id in list(self._pending_artifacts):
            if time.monotonic() > deadline and not is_final:
                break
            artifacts = self._pending_artifacts.pop(trial_id)
            if trial_id not in self._failed_ids:  # Those are retried once, when the sweep ends.
                self._session.write_artifacts(trial_id, artifacts)
        if is_final:
            self._session.write_summary(record)
            if not get_server_uri() and not self._failed_ids and self._session.are_all_runs_finished(self._trials):
                self._session.experiment.set_tag(tags.SYNC_FINGERPRINT, self._compute_sync_state(record)[1])

    def _handle_run_error(self, trial_id: str, error: Exception) -> None:
        self._failed_ids.add(trial_id)
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"MLflow lacks part of the run of {trial_id} ({format_mlflow_error(error, self._workspace)}). Other "
                "runs are not affected. It is retried when the sweep ends, and the next time that you run this command."
            )

    def _is_up_to_date(self, record: SweepRecord) -> bool:
        """Return whether an earlier launch left the embedded store complete. This avoids importing MLflow."""
        if get_server_uri():
            return False
        stored, expected = self._compute_sync_state(record)
        return stored == expected

    def _compute_sync_state(self, record: SweepRecord) -> tuple[str | None, str]:
        """Return the stored fingerprint, and that of everything that the runs of finished trials depend on."""
        stored, run_count = read_sync_state(get_database_file(self._workspace), self._name)
        stores = [TrialStore.from_id(self._workspace, point.trial) for point in record.cells]
        markers = self._workspace.filesystem.get_file_info([store.marker.path for store in stores])
        content = record.model_dump_json(include={"cells", "labels", "search"})
        times = [marker.mtime_ns for marker in markers]
        return stored, compute_fingerprint(__version__, str(self._workspace), content, times, run_count)
