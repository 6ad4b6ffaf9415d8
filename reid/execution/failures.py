"""Classify a task's exception, which decides whether and where the task is retried."""

import errno
import re
import traceback

import torch

from reid.errors import UserError
from reid.runtime.device import Device
from reid.runtime.task import Failure, FailureKind
from reid.training.forward_backward import TunedPathError
from reid.trial.attempt import format_exception_summary

_OUT_OF_MEMORY = re.compile(r"CUDA (error: )?out of memory|CU(BLAS|DNN)_STATUS_(\w+_)?ALLOC(ATION)?_FAILED")
_CUDA_FAULT = re.compile(r"CUDA (driver |unknown )?error|cuDNN error|CU(BLAS|DNN)_STATUS_")
_MOUNT_ERRORS = (errno.EIO, errno.ESTALE)
_KERNEL_ASSERTION = "device-side assert"  # An index out of range, for example. It fails on every node.


def is_cuda_fault(error: BaseException) -> bool:
    """Return whether `error` leaves the process unable to use its GPU."""
    return isinstance(error, RuntimeError) and bool(_CUDA_FAULT.search(str(error)))


def classify_exception(error: BaseException, device: Device | None = None) -> Failure:
    """`device` is the one that the task ran on, if it got that far."""
    message = str(error)
    if isinstance(error, UserError) or _KERNEL_ASSERTION in message:
        kind = FailureKind.ERROR
    elif isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(message):
        kind = FailureKind.OUT_OF_MEMORY
    elif is_cuda_fault(error) or isinstance(error, ImportError) or getattr(error, "errno", None) in _MOUNT_ERRORS:
        kind = FailureKind.NODE_FAULT
    else:
        kind = FailureKind.ERROR
    is_device_error = isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError)
    return Failure(
        kind,
        format_exception_summary(error),
        "".join(traceback.format_exception(error)),
        may_succeed_eagerly=isinstance(error, TunedPathError)
        or bool(is_device_error and device and device.uses_tuned_path),
    )
