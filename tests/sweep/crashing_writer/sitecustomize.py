"""Kills the first process that writes each kind of file in CRASH_WRITING, and leaves that file half written."""

import os
import signal
import sys


def _crash_on_rename(event, arguments):
    if event != "os.rename":
        return
    source, target = arguments[:2]
    for kind in os.environ["CRASH_WRITING"].split():
        if kind in str(target):
            try:
                os.mkdir(os.path.join(os.environ["CRASH_DIRECTORY"], kind))
            except FileExistsError:
                continue
            os.truncate(source, os.path.getsize(source) // 2)
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(_crash_on_rename)
