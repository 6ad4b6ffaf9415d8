"""Fog: haze followed by a small blur. The published version is that of Tran and Nguyen, after Gupta et al."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from reid.weather.batch import MIN_PADDING, BatchMetadata, DeviceTensors, Generators, HostArrays, WeatherBatch
from reid.weather.builtin import BuiltinWeather
from reid.weather.depth import expand_depth
from reid.weather.filters import correlate_separable
from reid.weather.haze import (
    HazeParameters,
    apply_graded_haze_,
    apply_haze_,
    build_haze_arrays,
    sample_graded_haze,
    sample_haze,
)

DIMMING_BY_CLASS = (1, 0.85, 0.70, 0.55)
VISIBILITY_BY_CLASS = (150, 300, 300, 300)
PUBLISHED_BLUR_SIGMA = 2
BLUR_SIGMA_BY_SEVERITY = (0.5, 0.9, 2, 2, 2)


class PublishedFog(BuiltinWeather):
    """The weather paper's fog. It has no severity."""

    requires_depth = True
    uses_brightness_class = True

    def sample_parameters(self, metadata: BatchMetadata, generators: Generators) -> HostArrays:
        hazes = [
            sample_haze(rng, class_index, DIMMING_BY_CLASS[class_index], VISIBILITY_BY_CLASS[class_index])
            for rng, class_index in zip(generators, metadata.brightness_classes.tolist(), strict=True)
        ]
        return self.build_parameters(metadata, hazes)

    def build_parameters(self, metadata: BatchMetadata, hazes: Sequence[HazeParameters]) -> HostArrays:
        sigmas = np.full(len(metadata), PUBLISHED_BLUR_SIGMA)
        return build_haze_arrays(metadata, hazes) | _build_blur_kernels(metadata, sigmas)

    def render(self, batch: WeatherBatch, parameters: DeviceTensors) -> Tensor:
        hazy = apply_haze_(batch.pixels, expand_depth(parameters), parameters["visibility"], parameters)
        return _blur_pixels(hazy, parameters)


class Fog(BuiltinWeather):
    """Fog at severities 1 to 5. Severity 3 approximates the published daytime fog."""

    requires_depth = True

    def sample_parameters(self, metadata: BatchMetadata, generators: Generators) -> HostArrays:
        arrays = sample_graded_haze(metadata, generators, DIMMING_BY_CLASS, (300, 300))
        return arrays | _build_blur_kernels(metadata, metadata.select_by_severity(BLUR_SIGMA_BY_SEVERITY))

    def render(self, batch: WeatherBatch, parameters: DeviceTensors) -> Tensor:
        hazy, _ = apply_graded_haze_(batch, parameters)
        return _blur_pixels(hazy, parameters)


def _build_blur_kernels(metadata: BatchMetadata, sigmas: np.ndarray) -> HostArrays:
    """Return a 5-tap Gaussian in source pixels for each axis, linearly interpolated onto the tensor's pixel grid."""
    taps, radius = np.arange(-MIN_PADDING, MIN_PADDING + 1), math.ceil(MIN_PADDING * metadata.scales.max())
    weights = np.exp(-0.5 * (taps / sigmas[:, None, None]) ** 2)
    distances = np.arange(-radius, radius + 1)[:, None] - metadata.scales.T[..., None, None] * taps
    kernels = (np.maximum(0, 1 - np.abs(distances)) * weights).sum(-1) / weights.sum(-1)
    return {"blur_kernels": kernels.astype(np.float32)}


def _blur_pixels(pixels: Tensor, parameters: DeviceTensors) -> Tensor:
    return correlate_separable(pixels, *parameters["blur_kernels"]).round_()
