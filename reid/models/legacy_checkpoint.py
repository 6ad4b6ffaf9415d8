"""Read the tensors of a file in PyTorch's format from before 1.6, without running code from it.

`torch.load(weights_only=True)` rejects this format from PyTorch 2.16 on. A file is five pickles (a magic number, a
version, system information, the saved object and the list of its storages) followed by each storage's bytes.
"""

import os
import pickle
import struct
from collections import OrderedDict
from typing import Any, BinaryIO, NamedTuple

import torch

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class InertObject:
    """Replaces the scores and configuration objects that checkpoints keep beside their tensors."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...

    def __setitem__(self, *_: object) -> None: ...


class _TensorLayout(NamedTuple):
    storage_key: str
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    """Imports nothing that the file names. A tensor becomes a `_TensorLayout`, and any other object is inert."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, encoding="latin1")
        self.storage_dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        # New objects for each lookup, since a pickle can set attributes on whatever it is given.
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: _TensorLayout(*arguments[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda layout, *_: layout
        return type("InertObject", (InertObject,), {})

    def persistent_load(self, identifier: Any) -> str:
        kind, dtype, key, _device, _size, view = identifier
        if kind != "storage" or view is not None or not isinstance(dtype, torch.dtype):
            raise pickle.UnpicklingError("unsupported storage")
        self.storage_dtypes[key] = dtype
        return key


def load_legacy_checkpoint(stream: BinaryIO) -> Any:
    """Return the saved object, with the tensors in its nested dicts. Raises `UnpicklingError` if it is malformed."""
    try:
        if _RestrictedUnpickler(stream).load() != MAGIC_NUMBER:
            raise pickle.UnpicklingError("not a PyTorch file")
        _version, _system = _RestrictedUnpickler(stream).load(), _RestrictedUnpickler(stream).load()
        unpickler = _RestrictedUnpickler(stream)
        content, keys = unpickler.load(), _RestrictedUnpickler(stream).load()
        storages = {key: _read_storage(stream, unpickler.storage_dtypes[key]) for key in keys}
        return _materialize_tensors(content, storages)
    except (TypeError, AttributeError, struct.error, MemoryError) as error:
        raise pickle.UnpicklingError(str(error)) from error


def _read_storage(stream: BinaryIO, dtype: torch.dtype) -> torch.Tensor:
    (element_count,) = struct.unpack("<Q", stream.read(8))
    if element_count * dtype.itemsize > os.fstat(stream.fileno()).st_size - stream.tell():
        raise EOFError
    content = bytearray(stream.read(element_count * dtype.itemsize))
    return torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)


def _materialize_tensors(content: Any, storages: dict[str, torch.Tensor], depth: int = 3) -> Any:
    if isinstance(content, _TensorLayout):
        return storages[content.storage_key].as_strided(content.shape, content.stride, content.offset)
    if isinstance(content, dict) and depth:  # A state dict is at most two wrappers deep.
        return {key: _materialize_tensors(value, storages, depth - 1) for key, value in dict.items(content)}
    return None
