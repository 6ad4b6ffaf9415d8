"""A user's method that equals the baseline, except for the fault that it injects in its third epoch."""

import logging
import os
import signal
import sys
import time
from pathlib import Path

import torch

from reid.methods.baseline import Baseline

FAULT_EPOCH = 2


class Faulty(Baseline):
    class Settings(Baseline.Settings):
        fault: str = "none"
        signals: str = ""  # A directory through which the test and the trial communicate.

    def __init__(self, settings, identities):
        super().__init__(settings, identities)
        if settings.fault == "exits when built":
            sys.exit(0)
        if settings.fault == "cuda error on a bad node" and "BAD_NODE" in os.environ:
            raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")

    def before_step(self, clock):
        fault, signals = self.settings.fault, Path(self.settings.signals)
        if fault == "killed in every epoch" and clock.epoch and create_once(signals / f"epoch {clock.epoch}"):
            kill_after_checkpoint()
        if clock.epoch != FAULT_EPOCH:
            return
        if fault in ("raises", "out of memory", "always killed"):
            (signals / f"{fault} {os.getpid()}").touch()
        if fault == "raises" or (fault == "raises once" and create_once(signals / "raised")):
            print("about to raise")
            raise ValueError("a bug in the method")
        if fault == "exits":
            sys.exit(0)
        if fault == "out of memory":
            torch.empty(2**50)
        if fault == "needs a whole gpu" and get_assigned_gpus() < 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if fault == "always killed":
            kill_after_checkpoint()
        if fault == "hangs" and create_once(signals / "hung"):
            time.sleep(10_000)
        if fault == "waits":
            logging.getLogger("reid.faulty").warning("A warning from the worker.")
        if fault == "waits" and create_once(signals / "waiting"):
            time.sleep(1)
            (signals / "waiting" / str(os.getpid())).touch()
            while not (signals / "go").exists():
                time.sleep(0.05)


def create_once(directory):
    """Return True for the first of all callers, in any process."""
    try:
        directory.mkdir()
    except FileExistsError:
        return False
    return True


def kill_after_checkpoint():
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)


def get_assigned_gpus():
    return sys.modules["ray"].get_runtime_context().get_assigned_resources()["GPU"]
