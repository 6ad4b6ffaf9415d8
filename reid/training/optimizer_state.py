"""An optimizer's complete state as JSON plus named tensors, so that a checkpoint needs no pickle."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from reid.errors import UserError
from reid.models.weights import StateDict, extract_prefix

STATE_PREFIX = "optimizer."
# The resuming process sets these: `lr` comes from the schedule at every step, and the flags depend on the device.
UNSAVED_GROUP_KEYS = ("params", "param_names", "lr", "fused", "foreach", "capturable")


def flatten_optimizer_state(optimizer: Optimizer) -> tuple[dict[str, Any], StateDict]:
    """Return `optimizer`'s `state` and `param_groups` as a JSON tree, and the tensors that the tree names."""
    state_dict = optimizer.state_dict()
    tensors: StateDict = {}
    groups = [
        {key: value for key, value in group.items() if key not in UNSAVED_GROUP_KEYS and not callable(value)}
        for group in state_dict["param_groups"]
    ]
    tree = {
        "state": _encode_value(state_dict["state"], "optimizer", tensors),
        "param_groups": _encode_value(groups, "param_groups", tensors),
    }
    return tree, tensors


def restore_optimizer_state(optimizer: Optimizer, tree: dict[str, Any] | None, tensors: StateDict) -> None:
    """Load the output of `flatten_optimizer_state`. With `tree=None`, only per-parameter tensors were saved."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if tree is None:
        state: dict[Any, Any] = {}
        for name, tensor in extract_prefix(tensors, STATE_PREFIX).items():
            index_text, key = name.split(".", 1)
            state.setdefault(int(index_text), {})[key] = tensor.clone()
    else:
        state = _decode_value(tree["state"], tensors, torch.device("cpu"))
        groups = _decode_value(tree["param_groups"], tensors, parameters[0].device)
        for group, saved_group in zip(optimizer.param_groups, groups, strict=True):
            group.update(saved_group)
    # load_state_dict chooses each tensor's device. It also casts it to the parameter's dtype, which is undone below.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    for index, parameter in enumerate(parameters):
        for key, saved in state.get(index, {}).items():
            optimizer.state[parameter][key] = _place_value(saved, optimizer.state[parameter].get(key), parameter)


def _place_value(saved: Any, loaded: Any, parameter: Tensor) -> Any:
    """Return `saved`, with its dtypes unchanged, on the device of `loaded` or else of `parameter`."""
    if not (isinstance(saved, Tensor) and isinstance(loaded, Tensor)):
        return tree_map_only(Tensor, lambda tensor: tensor.to(parameter.device), saved)
    # Fused kernels walk raw memory, so state must be channels-last wherever the parameter is.
    template = parameter if saved.shape == parameter.shape and saved.ndim > 1 else loaded
    return torch.empty_like(template, dtype=saved.dtype).copy_(saved)


def _encode_value(value: Any, name: str, tensors: StateDict) -> Any:
    """Encode `value` as JSON, and add its tensors to `tensors` under names that start with `name`."""
    match value:
        case Tensor():
            tensors[name] = value
            return {"tensor": name}
        case np.generic():
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case torch.dtype():
            return {"dtype": str(value).removeprefix("torch.")}
        case dict():
            return {"dict": [[key, _encode_value(item, f"{name}.{key}", tensors)] for key, item in value.items()]}
        case list() | tuple():
            items = [_encode_value(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
    raise UserError(
        f"The optimizer keeps a value of type {type(value).__name__} in {name}, which a checkpoint cannot store. "
        "Use tensors, numbers, strings, lists, tuples and dicts."
    )


def _decode_value(value: Any, tensors: StateDict, device: torch.device) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name].to(device, copy=True)
        case {"dtype": name}:
            return getattr(torch, name)
        case {"dict": pairs}:
            return {key: _decode_value(item, tensors, device) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_decode_value(items, tensors, device))
        case list():
            return [_decode_value(item, tensors, device) for item in value]
    return value
