"""Keep glibc from unmapping freed activations, which the next training step would have to page-fault in again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from reid.runtime.device import Device

# Fragmentation adds up to a third to peak memory, which a machine may not have for larger batches than 64 x 128 x 128.
MAX_BATCH_PIXELS = 2**20
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # From malloc.h.
RETAINING_OPTIONS = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
# Setting these options disables glibc's dynamic thresholds for good, so each is restored to its dynamic maximum.
NORMAL_OPTIONS = {M_MMAP_MAX: 2**16, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}


@contextmanager
def retain_freed_memory(device: Device, batch_pixels: int) -> Iterator[None]:
    """Reuse freed host memory within the block, and release it afterwards. It affects only a CPU under glibc."""
    if device.is_gpu or batch_pixels > MAX_BATCH_PIXELS or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in RETAINING_OPTIONS.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in NORMAL_OPTIONS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
