"""Compile several benchmarks at once, each in its own process, and then time them one at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Protocol

import torch

from reid.benchmarks.timing import Measurement
from reid.runtime.device import Device
from reid.utils.concurrency import create_process_pool, get_core_count, raise_gc_threshold

GPU_BYTES_PER_PROCESS = 8.5 * 2**30


class CompiledBenchmark(Protocol):
    def warm_up(self) -> None: ...

    def measure(self) -> list[Measurement]: ...


_worker_benchmarks: list[CompiledBenchmark] = []  # In a worker process, the one benchmark that it has warmed up.


def run_compiled_benchmarks(benchmarks: Sequence[CompiledBenchmark], device: Device) -> Iterator[list[Measurement]]:
    """Yield the measurements of each benchmark. On a GPU, the order follows groups that fit its memory."""
    if not device.is_gpu:
        for benchmark in benchmarks:
            benchmark.warm_up()
            yield benchmark.measure()
        return
    group_size = max(1, min(get_core_count(), int(torch.cuda.mem_get_info()[0] / GPU_BYTES_PER_PROCESS)))
    group_count = math.ceil(len(benchmarks) / group_size)
    for group in (benchmarks[index::group_count] for index in range(group_count)):
        with ExitStack() as stack:
            workers = [stack.enter_context(create_process_pool(1, raise_gc_threshold)) for _ in group]
            for future in [
                worker.submit(_warm_up_benchmark, benchmark) for worker, benchmark in zip(workers, group, strict=True)
            ]:
                future.result()
            for worker in workers:
                yield worker.submit(_measure_benchmark).result()
                worker.shutdown(wait=True)


def _warm_up_benchmark(benchmark: CompiledBenchmark) -> None:
    Device.select("cuda")  # Sets this process's cuDNN options.
    benchmark.warm_up()
    _worker_benchmarks.append(benchmark)


def _measure_benchmark() -> list[Measurement]:
    return _worker_benchmarks.pop().measure()
