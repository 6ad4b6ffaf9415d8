"""Read what the attempts of a trial printed."""

import codecs
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from reid.storage.paths import StoragePath
from reid.trial.store import AttemptRecord, TrialStore

POLL_INTERVAL_SECONDS = 1
# A trial's next attempt, such as its evaluation or a retry, may first have to start a worker process.
NEXT_ATTEMPT_TIMEOUT_SECONDS = 30


class TrialLogReader:
    """Returns the output of all attempts in order, each part once."""

    def __init__(self, store: TrialStore) -> None:
        self._store = store
        self._offsets: dict[str, int] = {}  # Bytes of the log that were returned, by attempt id.
        self._closed_ids: set[str] = set()
        self._current_id: str | None = None
        self.is_running = False

    def read_new_output(self) -> bytes:
        self._store.refresh()
        attempts = self._store.load_attempts()
        self.is_running = any(record.is_alive for record in attempts.values())
        return b"".join(self._read_attempt(attempt_id, record) for attempt_id, record in attempts.items())

    def _read_attempt(self, attempt_id: str, record: AttemptRecord) -> bytes:
        is_new = attempt_id not in self._offsets
        offset = self._offsets.get(attempt_id, 0)
        output = _read_if_present(self._store.get_log_file(attempt_id))[offset:]
        self._offsets[attempt_id] = offset + len(output)
        if record.failure and attempt_id not in self._closed_ids:
            self._closed_ids.add(attempt_id)
            output += _read_if_present(self._store.get_traceback_file(attempt_id))
            output += f"Failed: {record.failure}\n".encode()
        if attempt_id == self._current_id or not (output or is_new):
            return output
        self._current_id = attempt_id
        started_at = datetime.fromtimestamp(record.started_at).isoformat(" ", "seconds")
        return f"==> Attempt {attempt_id}, started {started_at} <==\n".encode() + output


def stream_trial_logs(store: TrialStore, follow: bool) -> Iterator[str]:
    """Yield the output so far. With `follow`, go on yielding new output until the trial has ended."""
    reader, deadline = TrialLogReader(store), 0.0
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    while True:
        is_scored = bool(store.list_finished_evaluations())
        yield decoder.decode(reader.read_new_output())
        if reader.is_running:
            deadline = time.monotonic() + NEXT_ATTEMPT_TIMEOUT_SECONDS
        if not follow or (not reader.is_running and (is_scored or time.monotonic() > deadline)):
            return
        time.sleep(POLL_INTERVAL_SECONDS)


def _read_if_present(file: StoragePath) -> bytes:
    with suppress(FileNotFoundError):
        return file.read_bytes()
    return b""
