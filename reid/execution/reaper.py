"""Clean up embedded Ray after its driver is killed. Ray's agents would linger for a minute and leave their files."""

import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def reap_on_driver_exit(processes: Iterable[psutil.Process], directory: str) -> Iterator[None]:
    """If this process dies inside the block, a helper process kills `processes` and deletes `directory`."""
    command = [sys.executable, "-P", __file__, directory, *(str(process.pid) for process in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        try:
            yield
        finally:
            reaper.kill()


def _wait_and_reap(directory: str, *process_ids: str) -> None:
    # Resolve the ids now. psutil then refuses to signal a later process that reuses one.
    processes = [process for process in psutil.process_iter() if str(process.pid) in process_ids]
    sys.stdin.read()  # Returns when the driver has exited.
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    _wait_and_reap(*sys.argv[1:])
