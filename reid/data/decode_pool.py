"""Decode and encode in other processes. Threads share one interpreter, which cannot keep up with a fast GPU."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import cache
from multiprocessing.util import Finalize
from typing import Any

from reid.data.codec import limit_to_one_thread
from reid.runtime.device import Device
from reid.utils.concurrency import create_process_pool
from reid.utils.logging import get_logger

logger = get_logger(__name__)

START_AFTER_SECONDS = 4  # Processes start after this much work in threads, which is about what starting them costs.


class DecodeWorkerPool:
    """Runs functions for several loader threads: in the calling thread at first, and in processes once they are up.

    Unlike a DataLoader's workers, the processes outlive an epoch, a stage and a trial, and also encode images.
    """

    def __init__(self, worker_count: int) -> None:
        self._worker_count, self._thread_seconds, self._lock = worker_count, 0.0, threading.RLock()
        self._pool: Executor | None = None
        self._startup_futures: list[Future[None]] = []
        self._closed = worker_count < 2

    def __call__[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        if self._pool is None or self._closed or not all(future.done() for future in self._startup_futures):
            return self._run_in_thread(function, arguments)
        try:
            return self._pool.submit(function, *arguments).result()  # Tensors are returned in shared memory.
        except Exception as error:
            result = function(*arguments)  # If the input is at fault, this raises the error again.
            self._fall_back_to_threads(error)
            return result

    def start(self) -> list[Future[None]]:
        """Start the processes if they are not running. The returned futures complete when they are ready."""
        with self._lock:
            if self._pool is None and not self._closed:
                try:
                    pool = create_process_pool(self._worker_count, limit_to_one_thread)
                    self._startup_futures = [pool.submit(time.sleep, 0) for _ in range(self._worker_count)]
                    self._pool = pool
                    # At exit, a `multiprocessing` child joins its children before it shuts their pool down.
                    Finalize(None, self.close, exitpriority=100)
                except Exception as error:
                    self._fall_back_to_threads(error)
        return self._startup_futures

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._pool:
                self._pool.shutdown()

    def _run_in_thread[Result](self, function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        started = time.perf_counter()
        result = function(*arguments)
        self._thread_seconds += time.perf_counter() - started
        if self._thread_seconds > START_AFTER_SECONDS:
            self.start()
        return result

    def _fall_back_to_threads(self, error: Exception) -> None:
        with self._lock:
            if not self._closed and threading.main_thread().is_alive():  # Python breaks the pool at exit.
                logger.warning(
                    f"Decoding in threads, which is slower, since processes failed (is /dev/shm full?): {error}"
                )
            self.close()


_get_shared_pool = cache(DecodeWorkerPool)


def get_decode_pool(device: Device) -> DecodeWorkerPool:
    return _get_shared_pool(device.decode_processes)
