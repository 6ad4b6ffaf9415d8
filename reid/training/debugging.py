"""Tools for inspecting one trial: drawing its batches, overfitting one of them, and profiling its steps."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched, islice
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch.profiler import ProfilerActivity, profile, record_function

from reid.data.dataset import Dataset
from reid.errors import UserError
from reid.methods import Clock
from reid.training.forward_backward import WARMUP_STEPS
from reid.training.loader import LoadedBatch
from reid.training.train_step import TrainStep
from reid.training.trainer import Trainer, seed_torch

SHOWN_BATCHES = 2
MAX_SHOWN_IMAGES = 128  # Of each batch.
SHEET_COLUMNS, TILE_SIDE, CAPTION_HEIGHT, GAP = 8, 160, 40, 6
OVERFIT_STEPS = 100
PROFILED_STEPS = 5
PHASES = ("input", "forward", "backward", "optimizer")


def _enter_last_stage(trainer: Trainer) -> tuple[int, Iterator[LoadedBatch]]:
    stages = trainer.method.stages()
    if stages[-1].precompute or not stages[-1].epochs:
        raise UserError("This trial's last stage trains on no images, so it has no batch to inspect.")
    return len(stages) - 1, trainer.enter_stage(stages[-1], len(stages) - 1)


def render_training_batches(trainer: Trainer, dataset: Dataset, weather: str) -> Image.Image:
    """Draw the last stage's first batches after augmentation, captioned with identity, camera and weather.

    Args:
        trainer: Provides the method and the training set.
        dataset: Provides the original names of identities and cameras.
        weather: The training weather. With a mix, each image's own weather is shown instead.
    """
    preprocessing, online_weather = trainer.method.preprocessing, trainer.data.online_weather
    mix = online_weather.mix if online_weather else ()
    mean, std = (torch.tensor(values)[:, None, None] for values in (preprocessing.mean, preprocessing.std))
    rows: list[tuple[tuple[Image.Image, str], ...]] = []
    for batch in islice(_enter_last_stage(trainer)[1], SHOWN_BATCHES):
        images = batch.data.images[:MAX_SHOWN_IMAGES, :3].float().cpu() * std + mean
        pixels = (255 * images).round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy()
        labels = dataset.index.take(trainer.data.rows[batch.data.indices.cpu().numpy()]).to_pylist()
        tiles = []
        for image, label, weather_index in zip(pixels, labels, batch.data.weathers.tolist(), strict=False):
            weather_name = mix[weather_index] if mix and weather_index >= 0 else weather
            caption = f"identity {label['identity']}\ncamera {label['camera'] or 'not given'}\n{weather_name}"
            tiles.append((Image.fromarray(image), caption))
        rows += [*batched(tiles, SHEET_COLUMNS), ()]  # An empty row separates batches.
    return _draw_sheet(rows[:-1])


def _draw_sheet(rows: list[tuple[tuple[Image.Image, str], ...]]) -> Image.Image:
    cell_width, cell_height = TILE_SIDE + GAP, TILE_SIDE + CAPTION_HEIGHT + GAP
    height = sum(cell_height if row else CAPTION_HEIGHT for row in rows)
    sheet, top = Image.new("RGB", (SHEET_COLUMNS * cell_width + GAP, height + GAP), "white"), GAP
    for row in rows:
        for column, (image, caption) in enumerate(row):
            cell = Image.new("RGB", (TILE_SIDE, TILE_SIDE + CAPTION_HEIGHT), "white")  # Clips a long caption.
            scale = TILE_SIDE / max(image.size)
            cell.paste(image.resize((round(scale * image.width), round(scale * image.height))))
            ImageDraw.Draw(cell).text((0, TILE_SIDE), caption, "black", ImageFont.load_default(11), spacing=2)
            sheet.paste(cell, (GAP + column * cell_width, top))
        top += cell_height if row else CAPTION_HEIGHT
    return sheet


def overfit_batch(trainer: Trainer, step_count: int = OVERFIT_STEPS) -> Iterator[dict[str, float]]:
    """Train the last stage on its first batch alone, and yield the parts of the loss after each step.

    The stage's schedule is scaled to `step_count` steps, so that the warm-up ends and frozen parts are unfrozen.
    """
    trainer.device = replace(trainer.device, eager_only=True)
    stage_index, batches = _enter_last_stage(trainer)
    stage, batch = trainer.method.stages()[stage_index], next(batches)
    step = TrainStep(trainer.method, stage, trainer.device)
    seed_torch(trainer.seed)
    for index in range(step_count):
        step(batch._replace(clock=Clock(index, step_count, index, step_count)))
        yield from step.collect_losses()


def profile_steps(trainer: Trainer, trace_file: Path, step_count: int = PROFILED_STEPS) -> dict[str, float]:
    """Write a Chrome trace of `step_count` steps of the last stage, and return each phase's mean seconds per step.

    The steps run eagerly and synchronize after each phase, since a CUDA graph would merge the phases. They use the
    schedule of the stage's last step, so that parts which are frozen at the start are included.
    """
    trainer.device = device = replace(trainer.device, eager_only=True)
    seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def time_phase(name: str) -> Iterator[None]:
        started_at = time.perf_counter()
        with record_function(name):
            yield
            device.synchronize()
        seconds[name] += time.perf_counter() - started_at

    stage_index, batches = _enter_last_stage(trainer)
    step = TrainStep(trainer.method, trainer.method.stages()[stage_index], device, time_phase=time_phase)

    def run_steps(count: int) -> int:
        for completed_count in range(count):
            with time_phase("input"):
                batch = next(batches, None)
            if batch is None:
                return completed_count
            step(batch._replace(clock=batch.clock._replace(epoch=batch.clock.epochs - 1, step=batch.clock.steps - 1)))
        return count

    if not device.is_gpu:  # Otherwise the profiler's library logs its failure to find a GPU as an error.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    run_steps(WARMUP_STEPS)
    seconds.clear()
    with profile(activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.is_gpu else [])]) as profiler:
        profiled_count = run_steps(step_count)
    if not profiled_count:
        raise UserError(f"--profile needs more than {WARMUP_STEPS} steps in the last stage. Raise `epochs`.")
    trace_file.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(trace_file))
    return {name: seconds[name] / profiled_count for name in PHASES}
