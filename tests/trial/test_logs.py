import time

from reid.trial import logs
from reid.trial.store import AttemptRecord, TrialStore
from tests.helpers import run_cli


def write_attempt(store, attempt_id, started_at, output, **fields):
    AttemptRecord(started_at=started_at, updated_at=time.time(), **fields).save(store.get_progress_file(attempt_id))
    store.get_log_file(attempt_id).write_bytes(output)


def test_logs_follow_prints_each_attempt_once_and_in_order(workspace_root, monkeypatch):
    store, accent = TrialStore.from_id(workspace_root, "trial"), "é".encode()
    write_attempt(store, "b", 1, b"first \xff " + accent[:1])

    def fail_first_attempt():
        store.get_traceback_file("b").write_bytes(b"Traceback\n")
        write_attempt(store, "b", 1, b"first \xff " + accent + b"\n", ended=True, failure="the cause")

    def finish_second_attempt():
        write_attempt(store, "a", 2, b"second\nlast\n", ended=True)
        monkeypatch.setattr(TrialStore, "list_finished_evaluations", lambda store: {"fingerprint"})

    events = [fail_first_attempt, lambda: write_attempt(store, "a", 2, b"second\n"), finish_second_attempt]
    monkeypatch.setattr(logs.time, "sleep", lambda seconds: events.pop(0)())
    followed = run_cli("logs", "trial", "--follow").check().out
    lines = [line.partition(",")[0] for line in followed.splitlines()]
    assert lines == [
        "==> Attempt b",
        "first \ufffd é",
        "Traceback",
        "Failed: the cause",
        "==> Attempt a",
        "second",
        "last",
    ]
    assert run_cli("logs", "tri").check().out == followed
