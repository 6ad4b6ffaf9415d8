"""What a running attempt stores about itself: a heartbeat, its finished epochs, and why it failed."""

import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from reid.errors import UserError, get_first_line
from reid.storage.source_bundle import format_error_location
from reid.training.non_finite import NonFiniteLossError
from reid.trial.config import Trial
from reid.trial.store import HEARTBEAT_SECONDS, AttemptRecord, TrialStore
from reid.utils.concurrency import run_periodically

MAX_MESSAGE_LENGTH = 400


class MethodExitError(Exception):
    """A user's method called `sys.exit()`."""


@contextmanager
def convert_system_exit() -> Iterator[None]:
    """Turn `sys.exit()` into an ordinary error. It would otherwise end the whole command, possibly with code 0."""
    try:
        yield
    except SystemExit as error:
        converted = MethodExitError(f"the method called sys.exit({error.code!r})")
        raise converted.with_traceback(error.__traceback__) from None


def format_exception_summary(error: BaseException) -> str:
    """Describe `error` in one line, with its notes and the line of the user's method that raised it."""
    if isinstance(error, UserError | NonFiniteLossError):
        return str(error)
    context = [*getattr(error, "__notes__", ()), *filter(None, [format_error_location(error)])]
    summary = f"{type(error).__name__}: {get_first_line(error)[:MAX_MESSAGE_LENGTH]}"
    return f"{summary} ({'; '.join(context)})" if context else summary


class AttemptReporter:
    """Rewrites the attempt's `AttemptRecord`. Safe to call from several threads."""

    def __init__(self, store: TrialStore, attempt_id: str) -> None:
        self._file = store.get_progress_file(attempt_id)
        self._record = AttemptRecord(started_at=time.time(), updated_at=time.time())
        self._lock = threading.Lock()

    def update(self, **changes: object) -> None:
        with self._lock:
            self._record = self._record.model_copy(update={"updated_at": time.time(), **changes})
            self._record.save(self._file)


@contextmanager
def open_attempt(trial: Trial, attempt_id: str) -> Iterator[AttemptReporter]:
    """Keep the attempt's record up to date during the block, and store an exception that ends it."""
    store = trial.store
    store.refresh()
    trial.save_record()
    reporter = AttemptReporter(store, attempt_id)

    def send_heartbeat() -> None:
        with suppress(OSError):  # The next checkpoint reports a full disk.
            reporter.update()

    reporter.update()
    failure = None
    try:
        with run_periodically(send_heartbeat, HEARTBEAT_SECONDS), convert_system_exit():
            yield reporter
    except Exception as error:
        failure = format_exception_summary(error)
        with suppress(OSError):
            store.get_traceback_file(attempt_id).write_bytes(traceback.format_exc().encode(errors="replace"))
        raise
    finally:
        with suppress(OSError):
            reporter.update(ended=True, failure=failure)
