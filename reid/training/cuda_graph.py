"""A forward and backward pass, captured once as a CUDA graph and replayed for each batch."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from reid.methods import TrainingBatch


class StepOutput(NamedTuple):
    loss_names: list[str]
    values: Tensor  # Shape (len(loss_names) + 1,): each part of the loss, then the norm of the gradients.


class CapturedGraph:
    """Captures `run_pass(batch)`, which must set the `grad` of `parameters`. Capturing executes no kernel."""

    def __init__(
        self, run_pass: Callable[[TrainingBatch], StepOutput], batch: TrainingBatch, parameters: Sequence[Tensor]
    ) -> None:
        static_batch = tree_map(torch.clone, batch)
        self._graph, self._static_inputs, self._parameters = (
            torch.cuda.CUDAGraph(),
            tree_leaves(static_batch),
            parameters,
        )
        # The outer context restores the current stream, which torch.cuda.graph does not do if the capture fails.
        # The mode "thread_local" lets loader threads pin memory during the capture.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(self._graph, capture_error_mode="thread_local"),
            _forbid_synchronization(),
        ):
            self._output = run_pass(static_batch)
        self._gradients = [parameter.grad for parameter in parameters]

    def replay(self, batch: TrainingBatch) -> StepOutput:
        """Run the pass on `batch`. The next replay overwrites the gradients and the returned values."""
        for static_input, tensor in zip(self._static_inputs, tree_leaves(batch), strict=True):
            static_input.copy_(tensor)
        self._graph.replay()
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient
        return self._output


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Make PyTorch raise on a synchronization before CUDA sees it, because CUDA's own error is not recoverable."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
