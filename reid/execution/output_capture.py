"""Send everything that a worker prints, from Python or native code, to the log file of its attempt."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from reid.storage.paths import StoragePath
from reid.utils.concurrency import run_periodically

UPLOAD_INTERVAL_SECONDS = 5
_STANDARD_DESCRIPTORS = (1, 2)


@contextmanager
def capture_output(log_file: StoragePath) -> Iterator[None]:
    """Redirect standard output and standard error to `log_file`.

    A local or NFS file is written directly, so it keeps the last output of a process that crashes. S3 has no append,
    so there a temporary file is uploaded at intervals and at the end.
    """
    with ExitStack() as stack:
        path = stack.enter_context(_upload_periodically(log_file)) if log_file.is_remote else Path(log_file.path)
        path.parent.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(path.open("ab"))
        _flush_streams()
        for descriptor in _STANDARD_DESCRIPTORS:
            original = os.dup(descriptor)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, descriptor)
            os.dup2(file.fileno(), descriptor)
        stack.callback(_flush_streams)
        yield


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()


@contextmanager
def _upload_periodically(log_file: StoragePath) -> Iterator[Path]:
    uploaded_size = 0
    with tempfile.NamedTemporaryFile(prefix="reid-log-") as temporary_file:
        path = Path(temporary_file.name)

        def upload() -> None:
            nonlocal uploaded_size
            with suppress(OSError):  # A lost log must not fail the trial.
                if path.stat().st_size > uploaded_size:
                    content = path.read_bytes()
                    log_file.write_bytes(content)
                    uploaded_size = len(content)

        try:
            with run_periodically(upload, UPLOAD_INTERVAL_SECONDS):
                yield path
        finally:
            upload()
