"""CPU and GPU utilization over an interval, such as an epoch."""

import time
from contextlib import suppress
from statistics import mean

import psutil
import torch

from reid.runtime.device import Device

SAMPLE_INTERVAL_SECONDS = 1


class UtilizationMeter:
    """Measures from its construction until `summarize`. Call `sample` after each step."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._started_at, self._initial_cpu_seconds = time.perf_counter(), time.process_time()
        self._sampled_at = -float(SAMPLE_INTERVAL_SECONDS)
        self._gpu_percentages: list[int] = []

    def sample(self) -> None:
        if self._device.is_gpu and time.perf_counter() - self._sampled_at >= SAMPLE_INTERVAL_SECONDS:
            import pynvml

            self._sampled_at = time.perf_counter()
            with suppress(pynvml.NVMLError, RuntimeError):  # MIG instances and WSL do not report utilization.
                self._gpu_percentages.append(torch.cuda.utilization())

    def summarize(self) -> dict[str, float]:
        """Return metrics under MLflow's names. CPU utilization is this process's, and 100 is one core."""
        cpu_seconds = time.process_time() - self._initial_cpu_seconds
        metrics = {
            "cpu_utilization_percentage": 100 * cpu_seconds / (time.perf_counter() - self._started_at),
            "process_memory_megabytes": psutil.Process().memory_info().rss / 1e6,
        }
        if self._device.is_gpu:
            metrics["gpu_memory_usage_megabytes"] = torch.cuda.memory_reserved() / 1e6
        if self._gpu_percentages:
            metrics["gpu_utilization_percentage"] = mean(self._gpu_percentages)
        return {name: round(value, 1) for name, value in metrics.items()}
