"""The parts of `reid bench`, and the projection of their rates onto the weather paper's grid."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from pathlib import Path
from typing import Any

import numpy as np

from reid.benchmarks.fixture import BenchmarkFixture
from reid.benchmarks.inference import time_embedding, time_scoring
from reid.benchmarks.preprocessing import time_decoding, time_depth, time_weather
from reid.benchmarks.timing import REFERENCE_LABEL, Measurement, time_interleaved
from reid.benchmarks.training import measure_capped_memory, time_prompts, time_rewrites, time_training
from reid.data.decode_pool import get_decode_pool
from reid.errors import UserError, format_unknown_name
from reid.ingest.readers.list_files import UAV_VEID, VRU
from reid.methods.registry import MethodCode
from reid.runtime.device import Device
from reid.sweep.config import Sweep

PAPER_IMAGE_COUNTS = {"vru": VRU["train"].images, "uav-veid": UAV_VEID["train"].images}


def time_help(_fixture: BenchmarkFixture, _codes: Sequence[MethodCode]) -> Iterator[Measurement]:
    def run_help() -> int:
        subprocess.run([sys.executable, "-m", "reid", "--help"], capture_output=True, check=True)
        return 1

    yield Measurement("reid --help", "s", 1 / time_interleaved([run_help], Device.select("cpu"))[0].rate)


PARTS = {
    "training": time_training,
    "prompts": time_prompts,
    "embedding": time_embedding,
    "weather": time_weather,
    "depth": time_depth,
    "decoding": time_decoding,
    "scoring": time_scoring,
    "memory": measure_capped_memory,
    "help": time_help,
    "rewrites": time_rewrites,
}
DEFAULT_PARTS = [name for name in PARTS if name != "rewrites"]  # That part compiles each method several times.


def run_benchmarks(
    parts: Sequence[str], codes: Sequence[MethodCode], settings: Mapping[str, Any], device: Device, full: bool
) -> Iterator[Measurement]:
    """Yield the measurements of `parts` as they are taken. `full` selects the published sizes."""
    if unknown_parts := [part for part in parts if part not in PARTS]:
        raise UserError(format_unknown_name("part", unknown_parts[0], PARTS))
    measurements = []
    with tempfile.TemporaryDirectory() as directory:
        fixture = BenchmarkFixture(Path(directory), device, full, settings)
        if not {"scoring", "help"}.issuperset(parts or DEFAULT_PARTS):
            _ = fixture.training_files  # Generated once here, and not in each worker process.
        for part in parts or DEFAULT_PARTS:
            if part in ("embedding", "weather", "depth"):
                wait(get_decode_pool(device).start())  # A real task has them a few seconds after it starts.
            for measurement in PARTS[part](fixture, codes):
                measurements.append(measurement)
                yield measurement
    if full and not settings:
        yield from project_paper_hours(measurements)


def project_paper_hours(measurements: Sequence[Measurement]) -> Iterator[Measurement]:
    """Yield the training hours of sweeps/paper.yaml, if `measurements` cover every stage of its methods."""
    rates = {
        match.groups(): np.array([row.ours, row.other])
        for row in measurements
        if row.beside == REFERENCE_LABEL and (match := re.match(r"(Train|Learn) (\w+)", row.work))
    }
    hours = np.zeros(2)
    for config in (point.config for point in Sweep.read("paper", {}).expand_grid()):
        for verb, epochs in (("Train", config.recipe.epochs), ("Learn", config.total_epochs - config.recipe.epochs)):
            if epochs and (verb, config.code.name) not in rates:
                return
            if epochs:
                hours += epochs * PAPER_IMAGE_COUNTS[config.data.dataset] / rates[verb, config.code.name] / 3600
    yield Measurement("Train all of sweeps/paper.yaml, projected", "hours", hours[0], REFERENCE_LABEL, hours[1])
