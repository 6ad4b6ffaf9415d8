"""The training loop. It knows a method only by its stages."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from reid.methods import Clock, Method, Stage
from reid.runtime.device import Device
from reid.runtime.host_memory import retain_freed_memory
from reid.runtime.utilization import UtilizationMeter
from reid.training.checkpoints import Checkpoint
from reid.training.history import EpochMetrics
from reid.training.loader import LoadedBatch, TrainingSet, TrainLoader
from reid.training.non_finite import NonFiniteLossError
from reid.training.train_step import TrainStep
from reid.utils.logging import track_progress

VERSION = 1  # Increment it when a change to sampling, augmentation or the loop changes any method's results.


def seed_torch(*keys: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))


@dataclass
class Trainer:
    """Trains `method`, which must be on `device`. Iterate over `run_epochs()`, and stop after any epoch.

    Attributes:
        resume: A checkpoint to continue from.
        max_steps: Stop after this many steps over all stages.
    """

    method: Method
    data: TrainingSet
    seed: int
    device: Device
    resume: Checkpoint | None = None
    max_steps: int | None = None
    history: list[EpochMetrics] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._step: TrainStep | None = None
        self._fallback_reason: str | None = None
        if self.resume:
            self.resume.restore_network(self.method)
            self.history = list(self.resume.history)

    def run_epochs(self) -> Iterator[EpochMetrics]:
        first_epoch = 0
        try:
            for stage_index, stage in enumerate(self.method.stages()):
                if len(self.history) < first_epoch + stage.epochs and self._count_remaining_steps() != 0:
                    with retain_freed_memory(self.device, self.method.settings.count_batch_pixels()):
                        yield from self._run_stage(stage, stage_index, first_epoch)
                    self.release_graph()
                first_epoch += stage.epochs
        except GeneratorExit:
            self.release_graph()
            raise

    def capture_checkpoint(self) -> Checkpoint:
        assert self._step
        return Checkpoint.capture(self.history, self.method, self._step.optimizer, self._step.scaler)

    def release_graph(self) -> None:
        """Free the CUDA graph's memory, as validation between epochs must. The next step captures a new graph."""
        if self._step:
            self._step.forward_backward.release_graph()

    def enter_stage(self, stage: Stage, stage_index: int, epoch: int = 0, step: int = 0) -> Iterator[LoadedBatch]:
        """Run the stage's `enter` hook, and return its batches from `epoch`, which starts at `step`."""
        self.method.eval()
        if stage.enter:
            with torch.no_grad(), self.device.autocast():
                stage.enter()
        loader = TrainLoader(self.method, stage, self.data, [self.seed, stage_index + 1], self.device)
        self.method.train()
        return loader.iterate_batches(epoch, step)

    def _create_step(self, stage: Stage, first_epoch: int) -> TrainStep:
        """Create the optimizer step of `stage`, which starts after `first_epoch` epochs of earlier stages."""
        first_step = sum(epoch.steps for epoch in self.history[:first_epoch])

        def format_position(clock: Clock) -> str:
            return f"at step {first_step + clock.step + 1:,}, in epoch {first_epoch + clock.epoch + 1}"

        device = replace(self.device, eager_only=True) if self._fallback_reason else self.device
        if self.max_steps and device.compiles is None:  # A short debugging run would not repay compiling.
            device = replace(device, compiles=False)
        return TrainStep(self.method, stage, device, format_position)

    def _run_stage(self, stage: Stage, stage_index: int, first_epoch: int) -> Iterator[EpochMetrics]:
        completed = self.history[first_epoch:]
        batches = self.enter_stage(stage, stage_index, len(completed), sum(epoch.steps for epoch in completed))
        self._step = step = self._create_step(stage, first_epoch)
        if completed and self.resume:
            self.resume.restore_optimizer(step.optimizer, step.scaler)
        self.resume = None

        for epoch in range(len(completed), stage.epochs):
            seed_torch(self.seed, stage_index + 1, epoch)
            self.method.train()
            with track_progress(f"Epoch {len(self.history) + 1}, images", len(self.data.rows)) as advance:
                self.history.append(self._run_epoch(stage, step, batches, advance))
            yield self.history[-1]
            if self._count_remaining_steps() == 0:
                return

    def _run_epoch(
        self, stage: Stage, step: TrainStep, batches: Iterator[LoadedBatch], advance: Callable[[int], None]
    ) -> EpochMetrics:
        started_at, image_count, remaining_steps = time.perf_counter(), 0, self._count_remaining_steps()
        meter = UtilizationMeter(self.device)
        for step_count, batch in enumerate(batches, 1):
            try:
                step(batch)
            except NonFiniteLossError:
                raise
            except Exception as error:
                step_number = sum(epoch.steps for epoch in self.history) + step_count
                error.add_note(f"at step {step_number:,}, in epoch {len(self.history) + 1}")
                raise
            image_count += len(batch.data.labels)
            advance(len(batch.data.labels))
            meter.sample()
            if batch.ends_epoch or step_count == remaining_steps:
                break
        step_losses = step.collect_losses()
        self._fallback_reason = self._fallback_reason or step.forward_backward.fallback_reason
        return EpochMetrics(
            stage=stage.name,
            steps=len(step_losses),
            losses=_average_losses(step_losses),
            lr=step.optimizer.param_groups[0]["lr"],
            images=image_count,
            seconds=time.perf_counter() - started_at,
            finished_at=time.time(),
            execution=step.forward_backward.execution,
            fallback=self._fallback_reason,
            system=meter.summarize(),
        )

    def _count_remaining_steps(self) -> int | None:
        return None if self.max_steps is None else self.max_steps - sum(epoch.steps for epoch in self.history)


def _average_losses(step_losses: list[dict[str, float]]) -> dict[str, float]:
    """Return each part's mean over the steps, and their sum as "total". A part that a step omits counts as 0."""
    names = list(dict.fromkeys(name for losses in step_losses for name in losses))
    table = np.array([[losses.get(name, 0.0) for name in names] for losses in step_losses])
    means = dict(zip(names, table.mean(0).tolist(), strict=True))
    return {"total": sum(means.values())} | means
