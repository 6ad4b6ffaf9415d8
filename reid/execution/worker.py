"""A worker process runs one attempt after another, and keeps its imports, CUDA context and compiled code."""

import faulthandler
import gc
import logging
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from reid.data.decode_pool import get_decode_pool
from reid.execution.events import AttemptOutcome
from reid.execution.executor import select_attempt_device
from reid.execution.failures import classify_exception
from reid.execution.output_capture import capture_output
from reid.execution.resources import ResourceConfig
from reid.execution.task_queue import Attempt
from reid.runtime.cuda_check import find_cuda_problem
from reid.runtime.device import Device
from reid.runtime.task import Failure, FailureKind
from reid.storage.nfs import refresh_directory
from reid.storage.workspace import Workspace
from reid.trial.runner import release_gpu_memory
from reid.utils.concurrency import raise_gc_threshold
from reid.utils.logging import get_logger, package_logger
from reid.utils.memory_importer import unload_packages
from reid.utils.worker_context import use_worker_context

logger = get_logger(__name__)

MAX_CACHED_COMPILATIONS = 100  # Beyond this many compiled frames, a worker drops them to bound its memory.
MAX_LEAKED_GPU_BYTES = 2**29  # cuBLAS workspaces stay allocated, but a leaked model is larger than this.


@dataclass(frozen=True)
class WorkerConfig:
    workspace: Workspace
    resources: ResourceConfig
    thread_count: int
    uses_gpu: bool


class Worker:
    """Create it, and call `run_attempt`, on one thread: cuDNN and dynamo keep state for each thread."""

    def __init__(self, config: WorkerConfig) -> None:
        raise_gc_threshold()
        self._config = config
        self._device: Device | None = None
        self._user_code_version: str | None = None
        self._default_recompile_limits: dict[str, int] = {}

    def run_attempt(self, attempt: Attempt, on_warning: Callable[[str], None]) -> AttemptOutcome:
        """Run the task of `attempt`, and pass each warning that reid logs to `on_warning`. Never raises."""
        # A user's code may patch any library, so a process that has run it runs nothing else.
        if self._user_code_version not in (None, attempt.task.user_code_version):
            return AttemptOutcome(was_declined=True)
        self._user_code_version = attempt.task.user_code_version
        try:
            with _exit_on_stall(self._config.resources.stall_minutes) as report_progress, ExitStack() as stack:
                if problem := self._find_node_problem():
                    return AttemptOutcome(Failure(FailureKind.NODE_UNUSABLE, problem))
                if log_file := attempt.task.get_log_file(attempt.id):
                    stack.enter_context(capture_output(log_file))
                    logger.info(f"Running in process {os.getpid()} on {socket.gethostname()}.")
                stack.enter_context(_forward_warnings(on_warning))
                stack.enter_context(use_worker_context(workspace=self._config.workspace, on_progress=report_progress))
                return AttemptOutcome(is_worker_reusable=self._run_task(attempt))
        except BaseException as error:  # Includes SystemExit, which would silently end this thread.
            device = self._device and select_attempt_device(self._device, attempt)
            return AttemptOutcome(classify_exception(error, device))

    def close(self) -> None:
        """Stop the decoding processes. If Ray killed them, their files would stay behind."""
        if self._device:
            get_decode_pool(self._device).close()

    def _find_node_problem(self) -> str | None:
        """A node that joins during a sweep has not been checked by the driver."""
        workspace = self._config.workspace
        refresh_directory(workspace)
        if self._device:
            return None
        if not workspace.is_initialized():
            return f"The node cannot read the workspace {workspace}."
        return find_cuda_problem() if self._config.uses_gpu else None

    def _run_task(self, attempt: Attempt) -> bool:
        """Return whether the process is fit for another task."""
        config, is_first_task = self._config, self._device is None
        device = self._device = self._device or config.resources.select_device("cuda" if config.uses_gpu else "cpu")
        torch.set_num_threads(config.thread_count)
        # This node may have looked for the task's inputs before another node wrote them.
        refresh_directory(config.workspace.derived_directory, depth=1)
        refresh_directory(config.workspace.parsers_directory)
        self._renew_recompile_budget()
        settings_before = _get_global_torch_settings()
        attempt.task.run(select_attempt_device(device, attempt), attempt.id)
        unload_packages()  # Module-level state of a user's file must not reach the next trial.
        gc.collect()
        if is_first_task:
            gc.freeze()  # Later collections then skip the millions of objects that imports created.
        release_gpu_memory(device)
        has_leaked = device.is_gpu and torch.cuda.memory_allocated() > MAX_LEAKED_GPU_BYTES
        return not has_leaked and _get_global_torch_settings() == settings_before

    def _renew_recompile_budget(self) -> None:
        """Give each task as many recompilations as a fresh process has.

        Dynamo counts the variants of a function over the life of the process, and beyond its limit it silently runs
        the function eagerly. Trials with different settings each add a variant.
        """
        if "torch._dynamo" not in sys.modules:
            return
        counters, config = torch._dynamo.utils.counters, torch._dynamo.config
        if counters["frames"]["total"] > MAX_CACHED_COMPILATIONS:
            torch.compiler.reset()
            counters.clear()
        for name in ("recompile_limit", "accumulated_recompile_limit"):
            default = self._default_recompile_limits.setdefault(name, getattr(config, name))
            setattr(config, name, default + counters["frames"]["total"])


def _get_global_torch_settings() -> tuple[Any, ...]:
    """Return the process-wide settings that change results, and that a user's method might leave changed."""
    backends: Any = torch.backends
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        [settings.fp32_precision for settings in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)],
        (backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic, backends.mkldnn.enabled),
    )


class _WarningHandler(logging.Handler):
    def __init__(self, on_warning: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._on_warning = on_warning

    def emit(self, record: logging.LogRecord) -> None:
        self._on_warning(record.getMessage())


@contextmanager
def _forward_warnings(on_warning: Callable[[str], None]) -> Iterator[None]:
    handler = _WarningHandler(on_warning)
    package_logger.addHandler(handler)
    try:
        yield
    finally:
        package_logger.removeHandler(handler)


@contextmanager
def _exit_on_stall(timeout_minutes: float) -> Iterator[Callable[[], None]]:
    """Yield `report_progress`. If it is not called in time, print every thread's traceback and exit the process.

    The timer runs in C, so it fires even if the hang holds the GIL.
    """
    armed_at = -math.inf

    def report_progress() -> None:
        nonlocal armed_at
        if time.monotonic() - armed_at > 1:
            armed_at = time.monotonic()
            faulthandler.dump_traceback_later(60 * timeout_minutes + 1, exit=True, file=2)

    report_progress()
    try:
        yield report_progress
    finally:
        faulthandler.cancel_dump_traceback_later()
