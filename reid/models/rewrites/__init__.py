"""Exact rewrites of layers for compiled training on a GPU.

A rewrite replaces a module's `forward` with one that computes the same function from the same parameters, with less
memory traffic. It is active only during a compiled pass, so `state_dict` keys, inference and the eager path, against
which the compiled pass is verified, always use the plain layers.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import torch
from torch import nn

from reid.errors import UserError, format_unknown_name
from reid.models.rewrites.layers import REWRITES, RewrittenForward
from reid.runtime.device import Device


def select_rewrites(device: Device) -> list[str]:
    """Return the names of the rewrites that `device` uses. Their gradients would underflow in float16."""
    if not device.is_gpu or device.training_precision == torch.float16:
        return []
    return [name for name, rewrite in REWRITES.items() if rewrite.is_default or device.experimental]


def validate_rewrite_names(names: Collection[str]) -> None:
    if unknown_names := [name for name in names if name not in REWRITES]:
        raise UserError(format_unknown_name("rewrite", unknown_names[0], REWRITES))


class LayerRewriter:
    """Applies the rewrites in `names` to the layers of `network` that they match."""

    def __init__(self, network: nn.Module, names: Collection[str]) -> None:
        self._network, self._names = network, names

    @cached_property
    def matches(self) -> list[tuple[str, nn.Module, RewrittenForward]]:
        """Each matching rewrite's name, the module, and the function that replaces the module's `forward`."""
        return [
            (name, module, forward)
            for module in self._network.modules()
            for name in self._names
            if (forward := REWRITES[name].find_forward(module))
        ]

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Swap each matching module's class for the duration of the block. Dynamo guards on classes."""
        swaps: list[tuple[nn.Module, Any, RewrittenForward]] = [
            (module, type(module), forward) for _, module, forward in self.matches
        ]
        try:
            for module, original_class, forward in swaps:
                module.__class__ = _create_subclass(original_class, forward)
            yield
        finally:
            for module, original_class, _ in swaps:
                module.__class__ = original_class


@cache
def _create_subclass(base: type[nn.Module], forward: RewrittenForward) -> Any:
    return type(f"Rewritten{base.__name__}", (base,), {"forward": forward, "__module__": __name__})
