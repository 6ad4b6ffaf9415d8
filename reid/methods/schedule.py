"""Learning-rate schedules. They are written in published epochs, and scale to the actual number of epochs."""

from collections.abc import Sequence
from typing import NamedTuple

WARMUP_EPOCHS = 10


class Clock(NamedTuple):
    """The progress of a stage: the current `epoch` of `epochs`, and the current `step` of `steps`, both from 0."""

    epoch: int
    epochs: int
    step: int
    steps: int

    def published_epoch(self, published_epochs: int, offset: int = 0) -> float:
        """Return `epoch + offset`, rescaled to a run of `published_epochs` epochs."""
        return (self.epoch + offset) * published_epochs / self.epochs

    def capped(self, steps: int) -> int:
        """Return `steps`, but at most a fifth of the stage's steps."""
        return min(steps, self.steps // 5)


def compute_warmup_factor(time: float, length: float, start: float) -> float:
    """Interpolate linearly from `start` at `time=0` to 1 at `time=length`, and stay at 1 afterward."""
    return 1 if time >= length else start + (1 - start) * time / length


def compute_step_decay_factor(
    clock: Clock, epochs: int, start: float, drops: Sequence[int], warmup_offset: int = 0
) -> float:
    """Return the multiplier of a schedule with 10 epochs of linear warm-up, and then step decay.

    Args:
        clock: The current step.
        epochs: The published number of epochs, in which the warm-up and `drops` are counted.
        start: The multiplier at the start of the warm-up.
        drops: The epochs from which the multiplier shrinks by a factor of 10.
        warmup_offset: 1 if the published warm-up counts epochs from 1.
    """
    drop_count = sum(clock.published_epoch(epochs) >= drop for drop in drops)
    return compute_warmup_factor(clock.published_epoch(epochs, warmup_offset), WARMUP_EPOCHS, start) * 0.1**drop_count
