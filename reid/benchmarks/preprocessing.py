"""Throughput of weather, depth and decoding."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched

import numpy as np
import torch
from PIL import Image

from reid.benchmarks import reference_pipeline
from reid.benchmarks.fixture import BenchmarkFixture
from reid.benchmarks.timing import REFERENCE_LABEL, Measurement, time_interleaved
from reid.data.codec import decode_resized
from reid.data.shards import read_images
from reid.methods.registry import MethodCode
from reid.preprocessing import depth
from reid.runtime.device import Device
from reid.sweep.local_run import prepare_images
from reid.utils.concurrency import map_in_threads
from reid.weather.conditions import WeatherCondition
from reid.weather.registry import WEATHERS


def time_weather(fixture: BenchmarkFixture, _: Sequence[MethodCode]) -> Iterator[Measurement]:
    dataset, device = fixture.dataset, fixture.device

    def write_shards(weather: str) -> int:
        dataset.workspace.derived_directory.delete()
        prepare_images((dataset, WeatherCondition(weather, "ground"), dataset.train_rows), device)
        return len(dataset.train_rows)

    for weather in WEATHERS:
        (timing,) = time_interleaved([partial(write_shards, weather)], device)
        yield Measurement(f"Make {weather}, shard to shard", "images/s", timing.rate, peak_bytes=timing.peak_bytes)


def time_depth(fixture: BenchmarkFixture, _: Sequence[MethodCode]) -> Iterator[Measurement]:
    from transformers import DPTConfig, DPTForDepthEstimation

    config = DPTConfig(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096)
    config.backbone_out_indices, config.neck_hidden_sizes = [5, 11, 17, 23], [256, 512, 1024, 1024]
    device, images = fixture.device, fixture.dataset.open_images()
    network = DPTForDepthEstimation(config).to(device.target).eval()
    batched_count, single_count = (512, 32) if device.is_gpu else (1, 1)

    def estimate_in_batches() -> int:
        return len(depth.estimate_depth(images, batched_count, device, network))

    def estimate_one_by_one() -> int:
        for file in fixture.training_files[:single_count]:
            pixels = torch.from_numpy(np.array(Image.open(file).resize((depth.INPUT_SIDE,) * 2))) / 127.5 - 1
            with torch.no_grad(), reference_pipeline.allow_tf32_convolutions():
                network(pixel_values=pixels.permute(2, 0, 1)[None].to(device.target)).predicted_depth.cpu()
        return single_count

    timing, reference = time_interleaved([estimate_in_batches, estimate_one_by_one], device)
    work = "Estimate depth, DPT-Large"
    yield Measurement(work, "images/s", timing.rate, REFERENCE_LABEL, reference.rate, timing.peak_bytes)


def time_decoding(fixture: BenchmarkFixture, _: Sequence[MethodCode]) -> Iterator[Measurement]:
    images, rows = fixture.dataset.open_images(), fixture.dataset.train_rows
    thread_count = min(4, torch.get_num_threads())

    def decode_batch(batch_rows: Sequence[int]) -> int:
        return len(decode_resized(read_images(images, batch_rows), 256, "bilinear"))

    workloads = [lambda: sum(map_in_threads(decode_batch, batched(rows, 64), thread_count))]
    (timing,) = time_interleaved(workloads, Device.select("cpu"))
    yield Measurement(f"Decode and resize to 256, {thread_count} threads", "images/s", timing.rate)
