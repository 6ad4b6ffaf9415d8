"""Training throughput and memory, from encoded images onwards."""

import copy
import gc
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from itertools import islice, repeat

import torch
from torch.utils.flop_counter import FlopCounterMode

from reid.benchmarks import reference_pipeline
from reid.benchmarks.fixture import BenchmarkFixture
from reid.benchmarks.parallel import run_compiled_benchmarks
from reid.benchmarks.timing import REFERENCE_LABEL, Measurement, Workload, time_interleaved
from reid.data.decode_pool import get_decode_pool
from reid.methods import Method, Stage
from reid.methods.clipreid import ClipReid
from reid.methods.registry import MethodCode
from reid.models.rewrites import LayerRewriter
from reid.models.rewrites.layers import REWRITES
from reid.preprocessing.auxiliary_inputs import open_auxiliary_reader
from reid.runtime.device import Device
from reid.runtime.host_memory import retain_freed_memory
from reid.sweep.local_run import prepare_images
from reid.training.forward_backward import WARMUP_STEPS
from reid.training.loader import LoadedBatch, TrainingSet, TrainLoader
from reid.training.train_step import TrainStep
from reid.trial.data_config import DataConfig
from reid.weather.conditions import WeatherCondition
from reid.weather.names import CLEAN, MIXED

SMALL_CARD_BYTES = 10.25 * 2**30  # An RTX 2080 Ti's 11 GB, less the CUDA context.


@dataclass
class StageBenchmark:
    """Runs one stage of a method endlessly, with nothing frozen. `rewrites` overrides the device's layer rewrites."""

    fixture: BenchmarkFixture
    code: MethodCode
    stage_index: int = -1
    rewrites: Sequence[str] | None = None

    def warm_up(self) -> None:
        """Build the method and run its first steps, which compile it."""
        device = self.fixture.device
        self.method = device.move_module(self.fixture.build_method(self.code))
        self.stage = enter_endless_stage(self.method, self.stage_index, device)
        self.batches = self.open_batches(self.method.weather or CLEAN)
        self.resident_batch = next(self.batches)
        self.step = TrainStep(self.method, self.stage, device)
        if self.rewrites is not None:
            self.step.forward_backward.rewriter = LayerRewriter(self.method, self.rewrites)
        started_at = time.perf_counter()
        self.create_workload(repeat(self.resident_batch), 1 + WARMUP_STEPS * device.is_gpu)()
        self.warm_up_seconds = time.perf_counter() - started_at
        self.execution = self.step.forward_backward.execution
        self.step.forward_backward.release_graph()

    def open_batches(self, weather: str) -> Iterator[LoadedBatch]:
        data = open_training_set(self.method, weather, self.fixture)
        return TrainLoader(self.method, self.stage, data, [0], self.fixture.device).iterate_batches(0, 0)

    def create_workload(self, batches: Iterator[LoadedBatch], step_count: int) -> Workload:
        def run_steps() -> int:
            image_count = 0
            with retain_freed_memory(self.fixture.device, self.method.settings.count_batch_pixels()):
                for batch in islice(batches, step_count):
                    self.step(batch)
                    image_count += len(batch.data.labels)
            self.step.collect_losses()
            return image_count

        return run_steps

    def release_memory(self) -> None:
        del self.method, self.stage, self.batches, self.step
        _release_gpu_memory()


class TrainingBenchmark(StageBenchmark):
    def measure(self) -> list[Measurement]:
        device, recipe = self.fixture.device, self.method.settings
        wait(get_decode_pool(device).start())  # A real trial has them a few seconds after it starts.
        sources = [
            self.batches,
            repeat(self.resident_batch),
            *([] if self.method.weather else [self.open_batches(MIXED)]),
        ]
        workloads = [self.create_workload(batches, self.fixture.steps_per_run) for batches in sources]
        from_shards, step_alone, *mixed = time_interleaved(workloads, device)
        peak_bytes = torch.cuda.memory_reserved() if device.is_gpu else from_shards.peak_bytes
        flops = from_shards.rate * _count_flops_per_image(self.stage, self.resident_batch)
        del sources, workloads
        self.release_memory()  # A small card cannot hold both pipelines at once.
        reference_rate = time_reference_training(self.fixture, self.code)

        work = f"Train {self.code.name}, {recipe.image_size} px, {recipe.batch_identities} x {recipe.batch_instances}"
        return [
            Measurement(work, "images/s", from_shards.rate, REFERENCE_LABEL, reference_rate, peak_bytes),
            Measurement(work, "images/s", from_shards.rate, "its step alone", step_alone.rate),
            *(Measurement(f"{work}, mixed weather", "images/s", run.rate, "clean", from_shards.rate) for run in mixed),
            Measurement(work, "GFLOP/s", flops / 1e9, "a matrix product", _time_matrix_product(device) / 1e9),
            Measurement(f"Warm up {self.code.name} ({self.execution})", "s", self.warm_up_seconds),
        ]


class PromptBenchmark(StageBenchmark):
    """CLIP-ReID's first stage, on image features that are already cached."""

    def measure(self) -> list[Measurement]:
        device, data = self.fixture.device, self.resident_batch.data
        step_count = 50 if device.is_gpu else 1
        padded_stage = reference_pipeline.copy_with_padded_prompts(self.method).stages()[0]
        steps = reference_pipeline.run_optimizer_steps(padded_stage, repeat((data.images, data.labels)), device, True)
        workloads = [
            self.create_workload(repeat(self.resident_batch), step_count),
            lambda: sum(islice(steps, step_count)),
        ]
        trimmed, padded = time_interleaved(workloads, device)
        work = f"Learn {self.code.name}'s prompts"
        return [Measurement(work, "images/s", trimmed.rate, REFERENCE_LABEL, padded.rate, trimmed.peak_bytes)]


class RewriteBenchmark(StageBenchmark):
    def measure(self) -> list[Measurement]:
        device = self.fixture.device
        workload = self.create_workload(repeat(self.resident_batch), max(2, self.fixture.steps_per_run // 2))
        if self.execution == "eager" and not self.step.forward_backward.fallback_reason:
            with self.step.forward_backward.rewriter.apply():  # The step applies it only when it is compiled.
                (timing,) = time_interleaved([workload], device)
        else:
            (timing,) = time_interleaved([workload], device)
        work = f"{self.code.name} step ({self.execution}), {' + '.join(self.rewrites or ['plain layers'])}"
        peak_bytes = torch.cuda.memory_reserved() if device.is_gpu else timing.peak_bytes
        self.release_memory()
        return [Measurement(work, "images/s", timing.rate, peak_bytes=peak_bytes)]


def time_training(fixture: BenchmarkFixture, codes: Sequence[MethodCode]) -> Iterator[Measurement]:
    for measurements in run_compiled_benchmarks([TrainingBenchmark(fixture, code) for code in codes], fixture.device):
        yield from measurements


def time_prompts(fixture: BenchmarkFixture, codes: Sequence[MethodCode]) -> Iterator[Measurement]:
    benchmarks = [PromptBenchmark(fixture, code, 0) for code in codes if issubclass(code.method, ClipReid)]
    for measurements in run_compiled_benchmarks(benchmarks, fixture.device):
        yield from measurements


def time_rewrites(fixture: BenchmarkFixture, codes: Sequence[MethodCode]) -> Iterator[Measurement]:
    """Time each method's step with plain layers, with each rewrite that matches it, and with all of them."""
    plain_benchmarks, benchmarks = [], []
    for code in codes:
        with torch.device("meta"):
            matches = LayerRewriter(fixture.build_method(code), REWRITES).matches
        names = [name for name in REWRITES if name in {match[0] for match in matches}]
        plain_benchmarks.append(RewriteBenchmark(fixture, code, rewrites=[]))
        for selection in [*([name] for name in names), *([names] if len(names) > 1 else [])]:
            benchmarks.append(RewriteBenchmark(fixture, code, rewrites=selection))
    plain_rates: dict[str, float] = {}
    waiting: list[Measurement] = []  # For the plain rate of their method.
    for (measurement,) in run_compiled_benchmarks([*plain_benchmarks, *benchmarks], fixture.device):
        if measurement.work.endswith("plain layers"):
            plain_rates[measurement.work.split()[0]] = measurement.ours
        waiting.append(measurement)
        for row in [row for row in waiting if row.work.split()[0] in plain_rates]:
            waiting.remove(row)
            yield row._replace(beside="plain layers", other=plain_rates[row.work.split()[0]])


class _DeviceWithoutBf16(Device):
    has_gpu_bf16 = False


def measure_capped_memory(fixture: BenchmarkFixture, codes: Sequence[MethodCode]) -> Iterator[Measurement]:
    """Run each recipe uncompiled within an 11 GB card's memory, with and without bf16. A CPU measures nothing."""
    if not fixture.device.is_gpu:
        return
    devices = [replace(fixture.device, compiles=False), _DeviceWithoutBf16(fixture.device.target)]
    torch.cuda.set_per_process_memory_fraction(min(1.0, SMALL_CARD_BYTES / torch.cuda.mem_get_info()[1]))
    try:
        for code in codes:
            for device in devices[not fixture.device.has_gpu_bf16 :]:
                capped_fixture = copy.copy(fixture)  # Unlike `replace`, this keeps the generated dataset.
                capped_fixture.device = device
                outcome = _run_under_memory_cap(StageBenchmark(capped_fixture, code))
                work = f"Train {code.name} within 11 GB, {str(device.precision).removeprefix('torch.')}: {outcome}"
                yield Measurement(work, "GiB", torch.cuda.max_memory_allocated() / 2**30)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _run_under_memory_cap(benchmark: StageBenchmark) -> str:
    _release_gpu_memory()
    torch.cuda.reset_peak_memory_stats()
    try:
        benchmark.warm_up()
        benchmark.create_workload(benchmark.batches, 4)()
    except torch.OutOfMemoryError:
        return "out of memory"
    return f"fits ({benchmark.step.forward_backward.execution})"


def time_reference_training(fixture: BenchmarkFixture, code: MethodCode) -> float:
    """Return the images per second of the reference pipeline on the method's last stage."""
    device = fixture.device
    method = reference_pipeline.copy_with_reference_layers(fixture.build_method(code)).to(device.target)
    labels = open_training_set(method, CLEAN, fixture).labels
    stage = enter_endless_stage(method, -1, device)
    steps = reference_pipeline.run_training_steps(method, stage, fixture.training_files, labels, device)
    return time_interleaved([lambda: sum(islice(steps, fixture.steps_per_run))], device)[0].rate


def open_training_set(method: Method, weather: str, fixture: BenchmarkFixture) -> TrainingSet:
    condition = DataConfig(dataset="bench", depth="ground").get_generated_condition(weather)
    data = TrainingSet.from_dataset(fixture.dataset, condition)
    if method.parser and weather != MIXED:
        prepare_images((fixture.dataset, WeatherCondition(), data.rows), fixture.device, method)
        return replace(data, masks=open_auxiliary_reader(method, fixture.dataset, WeatherCondition()))
    return data


def enter_endless_stage(method: Method, stage_index: int, device: Device) -> Stage:
    stage = replace(method.stages()[stage_index], epochs=10**6, before_step=None)
    if stage.enter:
        with torch.no_grad(), device.autocast():
            stage.enter()
    method.train()
    return stage


def _release_gpu_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _count_flops_per_image(stage: Stage, batch: LoadedBatch) -> float:
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        stage.compute_losses(batch.data)
    return 3 * counter.get_total_flops() / len(batch.data.labels)  # A backward pass costs two forward passes.


def _time_matrix_product(device: Device) -> float:
    """Return the FLOP/s of a large matrix product at the device's training precision."""
    side, repeat_count = (8192, 20) if device.is_gpu else (1024, 4)
    matrix = torch.randn(side, side, device=device.target).to(device.training_precision)
    workloads = [lambda: sum(2 * side * (matrix @ matrix).numel() for _ in range(repeat_count))]
    return time_interleaved(workloads, device)[0].rate
