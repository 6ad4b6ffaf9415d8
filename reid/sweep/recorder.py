"""Keep a sweep's record, results.csv, MLflow runs and progress output up to date while the driver runs."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock, Timeout

from reid.errors import UserError
from reid.storage.hashing import compute_fingerprint
from reid.storage.paths import get_node_cache_directory
from reid.storage.workspace import Workspace
from reid.sweep.config import Sweep
from reid.sweep.launch_record import save_launch_record
from reid.sweep.record_writer import SweepRecordWriter
from reid.sweep_results.sweep_record import SweepRecord
from reid.sweep_results.table import Row, write_results
from reid.tracking.synchronizer import MlflowSynchronizer
from reid.trial.task import TrialTask
from reid.utils.concurrency import run_periodically
from reid.utils.logging import get_logger, track_progress

logger = get_logger(__name__)

UPDATE_INTERVAL_SECONDS = 2
MAX_WRITING_TIME_FRACTION = 0.02  # Rewriting results.csv reads every result of the sweep.


class SweepRecorder:
    """Holds the sweep's lock from construction until `close`."""

    def __init__(self, workspace: Workspace, sweep: Sweep) -> None:
        self._workspace, self._sweep, self._name = workspace, sweep, sweep.config.name
        self._stack = ExitStack()
        self._stack.enter_context(acquire_sweep_lock(workspace, self._name))
        self._writer = SweepRecordWriter(workspace, sweep)
        self._mlflow = self._stack.enter_context(MlflowSynchronizer(workspace, self._name))
        self._running: dict[str, TrialTask] = {}
        self._ended_trial_count = self._ended_epoch_count = 0
        self._are_results_stale = False
        self._next_results_write_at = 0.0
        self.record: SweepRecord | None = None
        self.rows: list[Row] = []

    def close(self) -> None:
        self._stack.close()

    def validate_record(self, record: SweepRecord) -> None:
        self._writer.validate(record)

    def save_record(self, record: SweepRecord) -> None:
        self.record = self._writer.save(record)
        self._mlflow.set_record(self.record)
        self._are_results_stale = True

    def save_launch_record(self, pending: Sequence[TrialTask]) -> None:
        save_launch_record(self._workspace, self._sweep, [request.trial for request in pending])

    def write_results(self) -> None:
        """Rewrite results.csv and `rows`, if a trial has ended or the record has changed since the last call."""
        if self.record and self._are_results_stale:
            self._are_results_stale = False
            started_at = time.monotonic()
            try:
                self.rows = write_results(self._workspace, self.record)
            except BaseException:
                self._are_results_stale = True
                raise
            self._next_results_write_at = started_at + (time.monotonic() - started_at) / MAX_WRITING_TIME_FRACTION

    def handle_trial_start(self, request: TrialTask) -> None:
        self._running[request.trial.id] = request
        self._mlflow.mark_started(request.trial.id)

    def handle_trial_end(self, request: TrialTask, failure: str | None, total_count: int) -> None:
        trial_id = request.trial.id
        self._running.pop(trial_id, None)
        self._ended_trial_count += 1
        self._ended_epoch_count += request.last_epoch
        self._are_results_stale = True
        self._mlflow.mark_ended(trial_id)
        prefix = f"[{self._ended_trial_count}/{total_count}] {trial_id}"
        if failure:
            logger.error(f"{prefix} failed: {failure}")
        else:
            logger.info(f"{prefix} paused at epoch {request.pause_at}" if request.pause_at else f"{prefix} finished")

    @contextmanager
    def update_in_background(self, total_epochs: int | None) -> Iterator[None]:
        """Rewrite results.csv, and show a progress bar if `total_epochs` is known, off the thread that starts tasks."""
        with ExitStack() as stack:
            advance = stack.enter_context(track_progress("Epochs", total_epochs)) if total_epochs else None
            shown_count = 0

            def update() -> None:
                nonlocal shown_count
                with suppress(OSError, UserError):  # The write after the last trial raises a lasting error.
                    if advance:
                        epoch_count = self._count_epochs()
                        advance(epoch_count - shown_count)
                        shown_count = epoch_count
                    if time.monotonic() > self._next_results_write_at:
                        self.write_results()

            stack.enter_context(run_periodically(update, UPDATE_INTERVAL_SECONDS))
            yield

    def _count_epochs(self) -> int:
        ended_count, running = self._ended_epoch_count, list(self._running.values())
        return ended_count + sum(min(item.last_epoch, item.trial.store.count_completed_epochs()) for item in running)


@contextmanager
def acquire_sweep_lock(workspace: Workspace, name: str) -> Iterator[None]:
    """The operating system releases the lock when its holder exits, so a crash leaves no stale lock."""
    lock = FileLock(get_node_cache_directory() / f"{compute_fingerprint(str(workspace), name)}.lock")
    try:
        acquired = lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"The sweep '{name}' is already running on this machine. See `reid status {name}`.") from None
    with acquired:
        yield
