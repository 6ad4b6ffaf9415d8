"""Trace a loss or gradient that is not finite to the operation and the source line that produced it."""

import math
import re
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from reid.methods import Losses

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_LIBRARY_PREFIXES = (
    f"{_PACKAGE_DIRECTORY}/",
    f"{Path(torch.__file__).parent.parent}/",
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")),
    "<",
)
_METHOD_PREFIXES = tuple(f"{_PACKAGE_DIRECTORY / package}/" for package in ("methods", "losses", "models"))
_FRAME_PATTERN = re.compile(r'File "(?P<file>.+?)", line (?P<line>\d+), in .*\n *(?P<code>.*)')


class NonFiniteLossError(Exception):
    """A loss or its gradient is NaN or infinite."""


def trace_non_finite_loss(compute_losses: Callable[[], Losses]) -> str | None:
    """Run `compute_losses` again, and describe the first operation that turns finite values into others."""
    with _NonFiniteOutputDetector() as detector:
        compute_losses()
    return detector.first_nan or detector.first_infinity


def trace_non_finite_gradient(
    compute_losses: Callable[[], Losses], parameters: Sequence[Tensor]
) -> tuple[str | None, str | None]:
    """Run `compute_losses` again and differentiate each part separately.

    Returns:
        The name of the first part whose gradient is not finite, and a description of the backward operation that
        made it so. Both are None if the fault does not recur.
    """
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    # Anomaly mode stores the forward stack trace in each node of the autograd graph.
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly(check_nan=False):
        losses = {name: loss for name, loss in compute_losses().items() if loss.grad_fn}
    origins: list[str] = []
    for node in _iterate_graph_nodes([loss.grad_fn for loss in losses.values()]):
        node.register_hook(_create_gradient_hook(node, origins))
    for name, loss in losses.items():
        origins.clear()
        if not _are_finite(torch.autograd.grad(loss, trainable, retain_graph=True, allow_unused=True)):
            return name, origins[0] if origins else None
    return None, None


def _create_gradient_hook(node: Node, origins: list[str]) -> Callable[[Any, Any], None]:
    operation, stack = node.name(), node.metadata.get("traceback_", [])  # type: ignore[attr-defined]

    def check_gradients(input_gradients: Any, output_gradients: Any) -> None:
        if not _are_finite(input_gradients) and _are_finite(output_gradients):
            origins.append(_describe_origin(operation, stack))

    return check_gradients


def _iterate_graph_nodes(roots: Sequence[Node | None]) -> Iterator[Node]:
    pending, visited = list(roots), set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
            yield node


class _NonFiniteOutputDetector(TorchFunctionMode):
    """Records the first operations that create NaN and infinity. Masking with a constant infinity is not counted."""

    first_nan: str | None = None
    first_infinity: str | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.first_nan:
            return function(*args, **(kwargs or {}))
        inputs = (args, kwargs)
        had_nan, were_finite = _contains_nan(inputs), _are_finite(inputs)  # Before an in-place operation runs.
        output = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "").strip("_")
        if "empty" in name or name == "get":  # Uninitialized memory, or an attribute lookup.
            return output
        if not had_nan and _contains_nan(output):
            is_consequence = self.first_infinity and not were_finite
            self.first_nan = self.first_infinity if is_consequence else _describe_origin(name, traceback.format_stack())
        elif were_finite and not self.first_infinity and not _are_finite(output):
            self.first_infinity = _describe_origin(name, traceback.format_stack())
        return output


def _list_float_tensors(values: Any) -> list[Tensor]:
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return [tensor.detach().to_dense() for tensor in tensors]


def _contains_nan(values: Any) -> bool:
    return any(tensor.isnan().any() for tensor in _list_float_tensors(values))


def _are_finite(values: Any) -> bool:
    scalars = [leaf for leaf in tree_leaves(values) if isinstance(leaf, float)]
    return all(map(math.isfinite, scalars)) and all(tensor.isfinite().all() for tensor in _list_float_tensors(values))


def _describe_origin(operation: str, stack: Sequence[str]) -> str:
    """Name `operation` and the innermost line of `stack` in the user's code, or else in a built-in method."""
    frames = [frame for entry in stack if (frame := _FRAME_PATTERN.search(entry))]
    start = max((index for index, frame in enumerate(frames) if frame["file"].endswith("train_step.py")), default=0)
    user_frames = [frame for frame in frames[start:] if not frame["file"].startswith(_LIBRARY_PREFIXES)]
    candidates = user_frames or [frame for frame in frames[start:] if frame["file"].startswith(_METHOD_PREFIXES)]
    if not candidates:
        return operation
    return (
        f"{operation} at {Path(candidates[-1]['file']).name}, line {candidates[-1]['line']}: `{candidates[-1]['code']}`"
    )
