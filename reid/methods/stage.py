"""The interface between a method and the training loop: batches, losses and stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from reid.data.sampling import Sampler, TrainingLabels
from reid.methods.schedule import Clock
from reid.runtime.device import Device

type Losses = dict[str, Tensor]  # Weighted scalar loss terms by name. The trainer minimizes their sum.


class TrainingBatch(NamedTuple):
    """One training batch of B images. Every tensor is on the training device.

    Attributes:
        images: Normalized, augmented images, float (B, 3, H, W), or the outputs of `Stage.precompute`.
        labels: Identity labels, int64 (B,).
        cameras: Camera labels, int64 (B,).
        indices: Index of each image in the training set, int64 (B,).
        weathers: Index of each image's weather in the training mix, int64 (B,).
        attributes: One tensor (B,) for each attribute column that the method requests.
    """

    images: Tensor
    labels: Tensor
    cameras: Tensor
    indices: Tensor
    weathers: Tensor
    attributes: dict[str, Tensor]


def create_training_batch(
    images: Tensor, labels: TrainingLabels, indices: np.ndarray, weathers: Sequence[int], device: Device
) -> TrainingBatch:
    """Combine `images` with the `labels` at `indices`. It takes one host-to-device copy per dtype, and never blocks."""
    integer_names = [name for name, values in labels.attributes.items() if values.dtype == np.int64]
    float_names = [name for name in labels.attributes if name not in integer_names]
    integer_rows = [labels.identities[indices], labels.cameras[indices], indices, weathers]
    integer_rows += [labels.attributes[name][indices] for name in integer_names]
    identities, cameras, index_tensor, weather_tensor, *attributes = device.create_tensor(integer_rows, np.int64)
    if float_names:
        attributes += device.create_tensor([labels.attributes[name][indices] for name in float_names]).unbind()
    named_attributes = dict(zip(integer_names + float_names, attributes, strict=True))
    return TrainingBatch(images, identities, cameras, index_tensor, weather_tensor, named_attributes)


@dataclass(frozen=True)
class BatchLosses:
    """Marks a `Stage.losses` function that takes a `TrainingBatch` instead of `(images, labels)`."""

    function: Callable[[TrainingBatch], Losses]


@dataclass(frozen=True)
class Stage:
    """A training phase with its own losses, optimizer, learning-rate schedule and sampler.

    Attributes:
        name: Name of the stage in logs and metrics.
        epochs: Number of epochs.
        losses: A function of `(images, labels)`, or a `BatchLosses`.
        optimizer: Creates the optimizer when the stage starts or resumes.
        rate: Returns the multiplier of each parameter group's initial learning rate.
        sampler: Returns the batches of an epoch.
        enter: Runs when the stage starts or resumes, in eval mode and without gradients.
        precompute: Runs like `enter` over all unaugmented training images. Its outputs replace the images in batches.
        before_step: Runs before each forward pass.
        fixed_step: See `Method.fixed_step`.
        after_step: Runs after each optimizer step, without gradients.
    """

    name: str
    epochs: int
    losses: Callable[[Tensor, Tensor], Losses] | BatchLosses
    optimizer: Callable[[], Optimizer]
    rate: Callable[[Clock], float]
    sampler: Sampler
    enter: Callable[[], None] | None = None
    precompute: Callable[[Tensor], Tensor] | None = None
    before_step: Callable[[Clock], None] | None = None
    fixed_step: bool = False
    after_step: Callable[[Clock], None] | None = None

    def compute_losses(self, batch: TrainingBatch) -> Losses:
        """Call `losses` with the arguments that it takes."""
        if isinstance(self.losses, BatchLosses):
            return self.losses.function(batch)
        return self.losses(batch.images, batch.labels)
