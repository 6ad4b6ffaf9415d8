"""The interface between the driver and whatever runs tasks, and the executor that runs them in this process."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Protocol

import torch

from reid.execution.failures import classify_exception, is_cuda_fault
from reid.execution.resources import ResourceAllocation
from reid.execution.task_queue import Attempt, TaskQueue
from reid.runtime.device import Device
from reid.runtime.task import FailureKind
from reid.trial.runner import release_gpu_memory


class ExecutorListener(Protocol):
    def handle_free_slot(self, slot_count: int) -> None:
        """Called before the executor takes a task from the queue. `slot_count` tasks can run at once."""

    def handle_attempt_start(self, attempt: Attempt) -> None: ...

    def handle_attempt_end(self, attempt: Attempt, will_retry: bool) -> None:
        """Called after the attempt has been ended in the queue."""


class Executor(ABC):
    # Whether tasks run on other machines, which read pretrained weights from the workspace instead of a local cache.
    is_distributed = False

    @abstractmethod
    def allocate(self) -> ResourceAllocation:
        """Check the machines, and return what each task gets. Raises `UserError` if no task could run."""

    @abstractmethod
    def run(self, queue: TaskQueue, listener: ExecutorListener) -> None:
        """Run tasks until `queue` is empty and `listener` adds no more."""

    def close(self) -> None:  # noqa: B027
        """Stop all workers."""


class InProcessExecutor(Executor):
    """Runs one task at a time on the calling thread, where a debugger can stop it."""

    def __init__(self, device: Device, raise_errors: bool = False) -> None:
        """With `raise_errors`, the first exception of a task propagates instead of only failing that task."""
        self._device, self._raise_errors = device, raise_errors

    def allocate(self) -> ResourceAllocation:
        return ResourceAllocation(torch.get_num_threads(), float(self._device.is_gpu), slots=1, nodes=[])

    def run(self, queue: TaskQueue, listener: ExecutorListener) -> None:
        while True:
            listener.handle_free_slot(1)
            attempt = queue.pop_attempt()
            if attempt is None:
                return
            listener.handle_attempt_start(attempt)
            will_retry = self._run_attempt(queue, attempt)
            release_gpu_memory(self._device)
            listener.handle_attempt_end(attempt, will_retry)

    def _run_attempt(self, queue: TaskQueue, attempt: Attempt) -> bool:
        device = select_attempt_device(self._device, attempt)
        try:
            attempt.task.run(device, attempt.id)
        except Exception as error:
            if is_cuda_fault(error):  # There is no other process to retry in.
                raise
            failure = classify_exception(error, device)
            if failure.kind is FailureKind.NODE_FAULT:  # Nor is there another node.
                failure = replace(failure, kind=FailureKind.ERROR)
            will_retry = queue.end_attempt(attempt, failure)
            if self._raise_errors and not will_retry:
                raise
            return will_retry
        return queue.end_attempt(attempt)


def select_attempt_device(device: Device, attempt: Attempt) -> Device:
    return replace(device, eager_only=True) if attempt.eager_only else device
