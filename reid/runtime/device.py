"""The compute device: precision, transfers between host and device, and which optimizations apply."""

import platform
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from reid.errors import UserError, format_unknown_name
from reid.runtime.cuda_check import find_cuda_problem
from reid.utils.concurrency import get_core_count

DEVICE_NAMES = ("auto", "cpu", "cuda")
MAX_PREFETCHED_BATCHES = 2  # The host blocks when it is this many batches ahead of the GPU.


@dataclass(frozen=True)
class Device:
    """A torch device and the settings that govern how work runs on it. None of them is part of a trial's id.

    Attributes:
        target: Where tensors are allocated.
        mixed: Use half precision where the hardware supports it.
        compiles: Force `torch.compile` on or off. With None, the tuned path compiles long stages.
        experimental: Also allow optimizations that no GPU has yet shown to be correct and faster.
        eager_only: Disable the tuned path and `torch.compile`, as in the retry after a worker crash.
    """

    target: torch.device
    mixed: bool = True
    compiles: bool | None = None
    experimental: bool = False
    eager_only: bool = False

    @classmethod
    def select(
        cls, name: str = "auto", mixed: bool = True, compiles: bool | None = None, experimental: bool = False
    ) -> Self:
        """Return the device for `name`. Raises `UserError` if the machine has a GPU that PyTorch cannot use."""
        if name not in DEVICE_NAMES:
            raise UserError(format_unknown_name("device", name, DEVICE_NAMES))
        if name != "cpu" and (problem := find_cuda_problem()):
            raise UserError(f"{problem} To run on the CPU instead, use --device cpu or `resources: {{gpu: 0}}`.")
        if torch.get_num_threads() > get_core_count():  # PyTorch's default ignores a container's CPU quota.
            torch.set_num_threads(get_core_count())
        if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
            return cls(torch.device("cpu"), mixed, compiles, experimental)
        if not torch.cuda.is_available():
            raise UserError(
                "A GPU was requested, but PyTorch sees none. Check `nvidia-smi`, and that PyTorch is a CUDA build."
            )
        torch.backends.cudnn.benchmark = True
        # TF32 keeps 10 mantissa bits, which would move distances by far more than the tolerance for ties.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        return cls(torch.device("cuda"), mixed, compiles, experimental)

    @property
    def is_gpu(self) -> bool:
        return self.target.type == "cuda"

    @property
    def has_gpu_bf16(self) -> bool:
        return self.is_gpu and torch.cuda.is_bf16_supported(including_emulation=False)

    @property
    def uses_tuned_path(self) -> bool:
        """Whether CUDA graphs, automatic compilation, the side stream and process decoding are enabled."""
        return self.is_gpu and not self.eager_only and (self.has_gpu_bf16 or self.experimental)

    @property
    def name(self) -> str:
        if self.is_gpu:
            return torch.cuda.get_device_name(self.target)
        return f"CPU ({platform.machine()}, threads: {torch.get_num_threads()})"

    @property
    def precision(self) -> torch.dtype:
        """The autocast dtype for inference."""
        if not (self.is_gpu and self.mixed):
            return torch.float32
        return torch.bfloat16 if self.has_gpu_bf16 else torch.float16

    @property
    def training_precision(self) -> torch.dtype:
        """The autocast dtype for training. Unlike inference, it is bf16 on a CPU that has bf16 instructions."""
        has_cpu_bf16 = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
        return torch.bfloat16 if self.mixed and not self.is_gpu and has_cpu_bf16 else self.precision

    @property
    def decode_threads(self) -> int:
        """One when the network runs on the CPU and needs its cores; up to eight when it runs on a GPU."""
        return min(8, torch.get_num_threads()) if self.is_gpu else 1

    @property
    def decode_processes(self) -> int:
        return self.decode_threads if self.uses_tuned_path else 0

    @property
    def weather_batch_pixels(self) -> int:
        """Pixels per weather batch: enough to saturate a GPU, or few enough to stay in a CPU's cache."""
        return 2**23 if self.is_gpu else 2**18

    def move_module[Network: nn.Module](self, network: Network) -> Network:
        return network.to(self.target, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def pin_memory(self, array: np.ndarray | Tensor) -> Tensor:
        """Return a host tensor that `copy_to_device` can transfer asynchronously. Call it in a loader thread."""
        tensor = torch.as_tensor(array)
        return tensor.pin_memory() if self.is_gpu else tensor

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.target, non_blocking=True)

    def copy_to_host_async(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start copying `tensor` to the host. The returned function blocks until the copy is complete."""
        copy = tensor.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)) if self.is_gpu else None

        def wait_for_copy() -> Tensor:
            if done:
                done.synchronize()
            return copy

        return wait_for_copy

    def create_tensor(self, values: Any, dtype: type = np.float32) -> Tensor:
        """Create a small device tensor without the synchronization of `torch.tensor(values, device=...)`."""
        return self.copy_to_device(self.pin_memory(np.array(values, dtype)))

    def autocast(self, training: bool = False) -> AbstractContextManager[Any]:
        precision = self.training_precision if training else self.precision
        half = precision != torch.float32
        return torch.autocast(self.target.type, precision if half else None, enabled=half)

    def prefetch_on_side_stream[Result](self, batches: Iterator[Result]) -> Iterator[Result]:
        """Advance `batches` on a side stream, so that their transfers and kernels overlap the consumer's work."""
        if not self.uses_tuned_path:
            yield from batches
            return
        main_stream, side_stream = torch.cuda.current_stream(), _get_side_stream()
        side_stream.wait_stream(main_stream)
        # Holding a batch until the main stream has consumed it keeps the allocator from reusing its memory.
        in_use: deque[tuple[torch.Event, Result]] = deque()
        try:
            while True:
                with torch.cuda.stream(side_stream):
                    batch = next(batches, None)
                main_stream.wait_stream(side_stream)
                if batch is None:
                    return
                yield batch
                in_use.append((main_stream.record_event(torch.cuda.Event(blocking=True)), batch))
                if len(in_use) > MAX_PREFETCHED_BATCHES:
                    in_use[0][0].synchronize()
                    in_use.popleft()
        finally:
            side_stream.wait_stream(main_stream)

    def create_grad_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.target.type, enabled=self.precision == torch.float16)

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.target)


@cache
def _get_side_stream() -> torch.cuda.Stream:
    """All loaders share one stream, because the caching allocator keeps a separate pool per stream."""
    return torch.cuda.Stream()


def full_precision[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate `function` to run outside autocast, with half-precision tensor arguments cast to float32."""

    def upcast_tensor(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value

    @wraps(function)
    def call_without_autocast(*args: Any, **kwargs: Any) -> Result:
        with torch.autocast(args[0].device.type, enabled=False):
            return function(*map(upcast_tensor, args), **kwargs)

    return call_without_autocast
