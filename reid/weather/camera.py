"""Camera effects: low light with sensor noise, and motion blur from platform shake."""

import math

import numpy as np
from torch import Tensor

from reid.weather.batch import (
    HEIGHT_AXIS,
    WIDTH_AXIS,
    BatchMetadata,
    DeviceTensors,
    Generators,
    HostArrays,
    WeatherBatch,
    apply_power_,
    gather_pixels,
    to_per_image,
)
from reid.weather.builtin import BuiltinWeather
from reid.weather.filters import correlate, get_line_kernels
from reid.weather.noise import generate_normal_noise, sample_keys

EXPOSURE_BY_SEVERITY = (0.4, 0.2, 0.09, 0.04, 0.016)  # The fraction of the light that remains.
BLUR_LENGTH_BY_SEVERITY = (3, 5, 9, 13, 19)  # In source pixels.

GAMMA = 2.2
WHITE_LEVEL_ELECTRONS, READ_NOISE_ELECTRONS = 1500, 1.0
BLUE_SHIFT = np.array([-0.05, 0, 0.07])  # Subtracted from each channel's exposure exponent, so darker is bluer.


class Night(BuiltinWeather):
    """Reduced exposure, with a sensor's shot noise and read noise."""

    def sample_parameters(self, metadata: BatchMetadata, generators: Generators) -> HostArrays:
        jitter = np.array([rng.uniform(0.85, 1.15) for rng in generators])
        exposure = jitter[:, None] * metadata.select_by_severity(EXPOSURE_BY_SEVERITY)[:, None] ** (1 - BLUE_SHIFT)
        return {
            "white_level": (WHITE_LEVEL_ELECTRONS * exposure).astype(np.float32)[..., None, None],
            "noise_keys": sample_keys(generators),
            # Downscaling an image averages its noise.
            "noise_gain": to_per_image(np.minimum(metadata.scales, 1).prod(1) ** 0.5),
        }

    def render(self, batch: WeatherBatch, parameters: DeviceTensors) -> Tensor:
        electrons = apply_power_(batch.pixels.div_(255), GAMMA).mul_(parameters["white_level"])
        noise = generate_normal_noise(parameters["noise_keys"], math.prod(electrons.shape[1:])).view_as(electrons)
        noise_std = (electrons + READ_NOISE_ELECTRONS**2).sqrt_().mul_(parameters["noise_gain"])
        intensity = electrons.addcmul_(noise, noise_std).clamp_(min=0).div_(WHITE_LEVEL_ELECTRONS)
        return apply_power_(intensity, 1 / GAMMA).mul_(255).round_()


class Motion(BuiltinWeather):
    """Linear motion blur in a random direction."""

    def sample_parameters(self, metadata: BatchMetadata, generators: Generators) -> HostArrays:
        lines, lengths = [], metadata.select_by_severity(BLUR_LENGTH_BY_SEVERITY)
        for rng, length, (vertical_scale, horizontal_scale) in zip(generators, lengths, metadata.scales, strict=True):
            angle = rng.uniform(0, math.pi)
            x, y = horizontal_scale * length * math.cos(angle), vertical_scale * length * math.sin(angle)
            lines.append((max(3, 2 * int(math.hypot(x, y) / 2) + 1), round(math.degrees(math.atan2(y, x)))))
        kernel_size = max(length for length, _ in lines)
        return {
            "kernels": np.concatenate([get_line_kernels(length, (angle,), kernel_size) for length, angle in lines]),
            "padded_rows": metadata.get_source_indices(HEIGHT_AXIS, kernel_size // 2),
            "padded_columns": metadata.get_source_indices(WIDTH_AXIS, kernel_size // 2),
        }

    def render(self, batch: WeatherBatch, parameters: DeviceTensors) -> Tensor:
        padded = gather_pixels(batch.pixels, parameters["padded_rows"], parameters["padded_columns"])
        return correlate(padded, parameters["kernels"]).round_()
