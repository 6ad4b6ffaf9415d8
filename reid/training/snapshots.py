"""In-memory copies of mutable training state, so that a step can be rolled back and run again."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from reid.runtime.device import Device


class RandomState(NamedTuple):
    """The state of PyTorch's generators. Reading it does not synchronize with a GPU."""

    cpu: Tensor
    cuda: Tensor | None

    @classmethod
    def capture(cls, device: Device) -> Self:
        return cls(torch.get_rng_state(), torch.cuda.get_rng_state() if device.is_gpu else None)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.cuda is not None:
            torch.cuda.set_rng_state(self.cuda)


class TensorSnapshot:
    """A copy of the values of `tensors`, which can be refreshed and written back in place."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._copies = [tensor.detach().clone() for tensor in self._tensors]

    def refresh(self) -> None:
        _copy_tensors(self._copies, self._tensors)

    def restore(self) -> None:
        _copy_tensors(self._tensors, self._copies)


@torch.no_grad()
def _copy_tensors(destinations: list[Tensor], sources: list[Tensor]) -> None:
    if destinations:
        torch._foreach_copy_(destinations, sources)


class ModuleSnapshot:
    """All that a forward pass can change: random state, buffers and, with `include_parameters`, parameters."""

    def __init__(self, module: nn.Module, device: Device, include_parameters: bool) -> None:
        self._random_state = RandomState.capture(device)
        self._buffer_slots = [
            (owner, name, buffer) for owner in module.modules() for name, buffer in owner.named_buffers(recurse=False)
        ]
        self._values = TensorSnapshot([*module.buffers(), *(module.parameters() if include_parameters else [])])

    def find_rebound_buffer(self) -> str | None:
        """Return the name of a buffer that was assigned a new tensor instead of being updated in place."""
        return next((name for owner, name, buffer in self._buffer_slots if getattr(owner, name) is not buffer), None)

    def restore(self) -> None:
        for owner, name, buffer in self._buffer_slots:
            setattr(owner, name, buffer)
        self._values.restore()
        self._random_state.restore()
