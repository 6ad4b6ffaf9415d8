"""The interface that every weather implements, whether it is built in or defined in a user's file."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reid.errors import UserError
from reid.runtime.device import Device
from reid.weather.batch import BatchMetadata, Generators, to_per_image
from reid.weather.depth import build_depth_arrays, expand_depth
from reid.weather.noise import generate_normal_noise, sample_keys
from reid.weather.packing import upload_arrays


@dataclass(frozen=True)
class WeatherContext:
    """The severity, depth and random numbers for one call of `WeatherTransform.forward`.

    Each image has its own random generator, so its samples do not depend on the other images of the batch.
    """

    metadata: BatchMetadata
    generators: Generators
    device: Device
    has_depth: bool
    use_lime: bool

    @property
    def severity(self) -> int:
        """From 1 to 5, and the same for the whole batch."""
        return int(self.metadata.severities[0])

    @cached_property
    def depth(self) -> Tensor:
        """(B, 1, H, W): the distance from the camera in meters, at most 255."""
        self.validate_has_depth()
        depth = expand_depth(upload_arrays(build_depth_arrays(self.metadata), self.device))
        return depth.expand(-1, -1, *self.metadata.padded_size).contiguous()

    @cached_property
    def scale(self) -> Tensor:
        """(B, 1, 1, 1): tensor pixels per pixel of the original crop. It differs from 1 only in `weather: mixed`."""
        return self.device.create_tensor(to_per_image(np.sqrt(self.metadata.scales.prod(1))))

    def sample_uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        """Return one sample of U[low, high) per image, as (B, 1, 1, 1)."""
        return self.device.create_tensor(to_per_image([rng.uniform(low, high) for rng in self.generators]))

    def sample_noise(self, *shape: int) -> Tensor:
        """Return standard normal noise (B, *shape). `shape` defaults to that of an image, (3, H, W)."""
        shape = shape or (3, *self.metadata.padded_size)
        keys = self.device.create_tensor(sample_keys(self.generators), np.int32)
        return generate_normal_noise(keys, math.prod(shape)).view(-1, *shape)

    def validate_has_depth(self) -> None:
        if not self.has_depth:
            raise UserError("The weather uses depth, so its class must set `requires_depth = True`.")


class WeatherTransform(nn.Module):
    """Base class of weathers. A subclass is constructed without arguments, and runs in eval mode without gradients."""

    requires_depth: ClassVar[bool] = False  # Whether `forward` reads `context.depth`.
    _instances: ClassVar[dict[torch.device, "WeatherTransform"]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._instances = {}

    def forward(self, images: Tensor, context: WeatherContext) -> Tensor:
        """Apply the weather.

        Args:
            images: Float32 RGB (B, 3, H, W) in [0, 1], without padding. It may be modified in place.
            context: The only permitted source of randomness.

        Returns:
            A float tensor with the shape of `images`. The caller clamps it to [0, 1] and rounds it to 8 bits. The
            result for an image must not depend on the other images.
        """
        raise NotImplementedError
