"""Ordered parallel maps with bounded prefetching, process pools and periodic background calls."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.context import SpawnContext, SpawnProcess
from types import ModuleType

from reid.utils.cgroup import read_cpu_quota


def get_core_count() -> int:
    """Return how many cores this process can keep busy, given its CPU affinity and its cgroup quota."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = read_cpu_quota()
    return core_count if quota is None else max(1, min(core_count, int(quota)))


def raise_gc_threshold() -> None:
    """Importing torch and timm allocates millions of long-lived objects, which each collection would traverse."""
    gc.set_threshold(50_000)


def map_in_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], workers: int
) -> Iterator[Result]:
    """Yield `function(task)` in the order of `tasks`, computed ahead by `workers` threads."""
    return _map_prefetched(ThreadPoolExecutor(workers), function, tasks, workers + 1)


def map_in_processes[Task, Result](function: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[Result]:
    """Yield `function(task)` in order, with up to one process per core and at least four tasks per process."""
    workers = min(get_core_count(), len(tasks) // 4)
    if workers < 2:
        return map(function, tasks)
    return _map_prefetched(create_process_pool(workers), function, tasks, 2 * workers)


def create_process_pool(workers: int, initializer: Callable[[], None] | None = None) -> Executor:
    """Create a pool of spawned processes that exit with their parent. Each calls `initializer` once."""
    return ProcessPoolExecutor(workers, _SpawnContextWithoutMain(), _initialize_worker, (pickle.dumps(initializer),))


class _ProcessWithoutMain(SpawnProcess):
    def start(self) -> None:
        """Hide `__main__`, which a spawned process would otherwise rerun. A user's script may have no main guard."""
        main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main_module


class _SpawnContextWithoutMain(SpawnContext):
    Process = _ProcessWithoutMain


def _map_prefetched[Task, Result](
    pool: Executor, function: Callable[[Task], Result], tasks: Iterable[Task], prefetch_count: int
) -> Iterator[Result]:
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker(pickled_initializer: bytes) -> None:
    """Ignore SIGINT, and exit when the parent does. The workers of a killed parent would otherwise block forever."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    if initializer := pickle.loads(pickled_initializer):  # Unpickled last, since its imports can take seconds.
        initializer()


@contextmanager
def run_periodically(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` every `seconds` in a background thread, until the block exits."""
    stop_event = threading.Event()

    def run_loop() -> None:
        while not stop_event.wait(seconds):
            action()

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
