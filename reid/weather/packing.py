"""Upload many small arrays to the device in one copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from reid.runtime.device import Device
from reid.weather.batch import DeviceTensors, HostArrays

ALIGNMENT_BYTES = 16


class ArrayLayout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # In elements of `dtype`.


@dataclass(frozen=True)
class PackedArrays:
    """Dictionaries of arrays, concatenated into one pinned byte buffer."""

    buffer: Tensor
    layouts: list[dict[str, ArrayLayout]]

    @classmethod
    def pack(cls, dictionaries: Sequence[HostArrays], device: Device) -> Self:
        chunks, layouts, byte_offset = [bytes(ALIGNMENT_BYTES)], [], ALIGNMENT_BYTES
        for arrays in dictionaries:
            layout = {}
            for name, array in arrays.items():
                strides = tuple(math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
                dtype = getattr(torch, array.dtype.name)
                layout[name] = ArrayLayout(dtype, array.shape, strides, byte_offset // array.itemsize)
                chunks += [array.tobytes(), bytes(-array.nbytes % ALIGNMENT_BYTES)]
                byte_offset += array.nbytes + len(chunks[-1])
            layouts.append(layout)
        return cls(device.pin_memory(np.frombuffer(bytearray().join(chunks), np.uint8)), layouts)

    def upload(self, device: Device) -> list[DeviceTensors]:
        """Copy the buffer to `device` without blocking, and return views with the names and shapes of the arrays."""
        buffer = device.copy_to_device(self.buffer)
        dtypes = {array.dtype for layout in self.layouts for array in layout.values()}
        typed_buffers = {dtype: buffer.view(dtype) for dtype in dtypes}
        return [
            {
                name: typed_buffers[array.dtype].as_strided(array.shape, array.strides, array.offset)
                for name, array in layout.items()
            }
            for layout in self.layouts
        ]


def upload_arrays(arrays: HostArrays, device: Device) -> DeviceTensors:
    return PackedArrays.pack([arrays], device).upload(device)[0]
