"""Throughput and peak memory of workloads."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil
import torch

from reid.runtime.device import Device
from reid.utils.concurrency import run_periodically

TIMED_RUNS = 3
REFERENCE_LABEL = "the reference pipeline"

type Workload = Callable[[], int]  # Returns the number of items that it processed.


class Measurement(NamedTuple):
    """One row of the benchmark's table. The field names are the keys of `reid bench --json`."""

    work: str
    unit: str
    ours: float
    beside: str | None = None  # What `other` measures.
    other: float | None = None
    peak_bytes: int | None = None


class Timing(NamedTuple):
    rate: float  # The median over the timed runs, in items per second.
    peak_bytes: int  # Above what was allocated before the run.


def time_interleaved(workloads: Sequence[Workload], device: Device) -> list[Timing]:
    """Warm each workload up once, then time them in rotation, so that background load affects all of them alike."""
    rounds = [[_time_run(workload, device) for workload in workloads] for _ in range(1 + TIMED_RUNS)]
    return [
        Timing(statistics.median(run.rate for run in runs[1:]), max(run.peak_bytes for run in runs))
        for runs in zip(*rounds, strict=True)
    ]


def _time_run(workload: Workload, device: Device) -> Timing:
    process = psutil.Process()

    def get_memory_bytes() -> int:
        return torch.cuda.max_memory_allocated() if device.is_gpu else process.memory_info().rss

    device.synchronize()
    if device.is_gpu:
        torch.cuda.reset_peak_memory_stats()
    samples = [get_memory_bytes()]
    # A GPU's allocator tracks its own peak. Resident memory on the host has to be sampled.
    with run_periodically(lambda: samples.append(get_memory_bytes()), 60 if device.is_gpu else 0.02):
        started_at = time.perf_counter()
        item_count = workload()
        device.synchronize()
        seconds = time.perf_counter() - started_at
    return Timing(item_count / seconds, max(*samples, get_memory_bytes()) - samples[0])
