"""Read weight files without running code from them, and map their keys onto a network's."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from reid.errors import UserError, format_truncated_list
from reid.models.legacy_checkpoint import InertObject, load_legacy_checkpoint
from reid.storage.downloads import Download

type StateDict = dict[str, Tensor]
Renames = Sequence[tuple[str, str]]


def read_state_dict(file: Path) -> StateDict:
    """Return the tensors of a safetensors or PyTorch file, unwrapped from `model`, `state_dict` and `module.`."""
    with file.open("rb") as stream:
        is_safetensors = stream.read(9)[8:] == b"{"
    try:
        content = load_file(file) if is_safetensors else _unpickle_tensors(file)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, ValueError, LookupError, OSError):
        raise UserError(
            f"{file} is cut off, is not a weight file, or cannot be read without running code from it. Download it "
            "again, or save its tensors alone as safetensors."
        ) from None
    for wrapper in ("model", "state_dict"):
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    items = content.items() if isinstance(content, dict) else ()
    if state := {str(key).removeprefix("module."): value for key, value in items if isinstance(value, Tensor)}:
        return state
    raise UserError(f"{file} holds no state dict.")


def _unpickle_tensors(file: Path) -> Any:
    if not zipfile.is_zipfile(file):
        with file.open("rb") as stream:
            return load_legacy_checkpoint(stream)
    unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    replacements: list[Any] = [(InertObject, name) for name in unsafe_names]
    with torch.serialization.safe_globals(replacements), warnings.catch_warnings(action="ignore"):
        return torch.load(file, map_location="cpu", weights_only=True)


def load_pretrained_state(pretrained: bool | str, default: Download | None, network: str) -> StateDict | None:
    """Resolve the setting `pretrained`: a path reads that file, true fetches `default`, and false returns None."""
    if isinstance(pretrained, str):
        return read_state_dict(Path(pretrained))
    if pretrained and default is None:
        raise UserError(f"{network} has no weights to download. Set `pretrained` to false or to a weight file.")
    return read_state_dict(default.fetch()) if pretrained and default else None


def copy_to_host(tensors: Mapping[str, Tensor]) -> StateDict:
    return {key: torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()) for key, value in tensors.items()}


def rename_keys(state: Mapping[str, Tensor], renames: Renames) -> StateDict:
    """Apply each regular expression in turn to every key."""

    def rename_key(key: str) -> str:
        for pattern, replacement in renames:
            key = re.sub(pattern, replacement, key)
        return key

    return {rename_key(key): value for key, value in state.items()}


def extract_prefix(state: Mapping[str, Tensor], prefix: str) -> StateDict:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def drop_prefixes(state: Mapping[str, Tensor], *prefixes: str) -> StateDict:
    return {key: value for key, value in state.items() if not key.startswith(prefixes)}


def load_state_strictly(network: nn.Module, state: StateDict, name: str, skipped: tuple[str, ...] = ()) -> None:
    """Load all of `state` or raise `UserError`. Keys that start with one of `skipped` keep their values."""
    expected, provided = drop_prefixes(network.state_dict(), *skipped), drop_prefixes(state, *skipped)
    problems = {
        "missing": [key for key in expected if key not in provided and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in provided if key not in expected],
        "of another shape": [
            f"{key} {list(value.shape)}, not {list(expected[key].shape)}"
            for key, value in provided.items()
            if key in expected and value.shape != expected[key].shape
        ],
    }
    if messages := [f"{problem}: {format_truncated_list(keys, 3)}" for problem, keys in problems.items() if keys]:
        raise UserError(f"The weights do not fit {name} with these settings. Tensors {'; '.join(messages)}.")
    network.load_state_dict(provided, strict=False)
