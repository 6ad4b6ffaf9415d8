"""The input pipeline: decode and pin in background threads, then upload and prepare on the device."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor

from reid.runtime.device import Device
from reid.utils.concurrency import map_in_threads

type HostArrays = Sequence[np.ndarray | Tensor]


def prefetch_batches[Item, Context, Result](
    items: Iterable[Item],
    load: Callable[[Item], tuple[Context, HostArrays]],
    prepare: Callable[..., Result],
    device: Device,
) -> Iterator[Result]:
    """Yield one prepared batch for each of `items`, in order, without synchronizing with `device`.

    Args:
        items: Descriptions of the batches.
        load: Returns `(context, arrays)` for an item. It runs ahead of the consumer in several threads.
        prepare: Called as `prepare(context, *tensors)` in the consumer's thread, with `arrays` on `device`.
        device: The target device.
    """

    def load_pinned(item: Item) -> tuple[Context, list[Tensor]]:
        context, arrays = load(item)
        return context, [device.pin_memory(array) for array in arrays]

    loaded = map_in_threads(load_pinned, items, device.decode_threads)
    return device.prefetch_on_side_stream(
        prepare(context, *map(device.copy_to_device, tensors)) for context, tensors in loaded
    )
