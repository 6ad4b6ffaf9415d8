import platform
import subprocess
import sys

import pytest

from reid.runtime.host_memory import MAX_BATCH_PIXELS

# In a process of its own, because only the main thread's arena can hold a block of this size.
SCRIPT = """
import sys, psutil, torch
from reid.runtime.device import Device
from reid.runtime.host_memory import retain_freed_memory

def print_resident_mib():
    print(psutil.Process().memory_info().rss >> 20)

print_resident_mib()
with retain_freed_memory(Device(torch.device("cpu")), int(sys.argv[1])):
    torch.ones(2**28, dtype=torch.uint8)
    print_resident_mib()
print_resident_mib()
torch.ones(2**28, dtype=torch.uint8)
print_resident_mib()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("batch_pixels", "is_retained"), [(MAX_BATCH_PIXELS, True), (MAX_BATCH_PIXELS + 1, False)])
def test_freed_memory_is_retained_only_within_the_block(batch_pixels, is_retained):
    before, *later = map(int, subprocess.check_output([sys.executable, "-c", SCRIPT, str(batch_pixels)]).split())
    assert [resident_mib - before > 128 for resident_mib in later] == [is_retained, False, False]
