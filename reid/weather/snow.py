"""Snow, after Gupta et al.: light haze, with small and large blurred flakes screen-blended on top."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reid.weather.batch import BatchMetadata, DeviceTensors, Generators, HostArrays, WeatherBatch
from reid.weather.builtin import BuiltinWeather
from reid.weather.filters import get_gaussian_kernel
from reid.weather.haze import GRADED_AIRLIGHT, apply_graded_haze_, sample_graded_haze
from reid.weather.noise import QUANTILE_COUNT, generate_quantiles, sample_keys
from reid.weather.resampling import apply_matrices, build_blur_matrices, resize_bicubic
from reid.weather.streaks import TEXTURE_SIZE


class FlakeType(NamedTuple):
    probability: float  # Per texture pixel, at severity 3.
    sigma: float
    intensity: float


FLAKE_TYPES = (FlakeType(0.003, 1.2, 0.95), FlakeType(0.00025, 3.2, 0.75))
VERTICAL_ELONGATION = 1.4
DIMMING_BY_CLASS = (1, 0.9, 0.8, 0.7)
VISIBILITY_RANGE = (1000, 2500)
DENSITY_BY_SEVERITY = (0.25, 0.55, 1, 1.8, 3)


class Snow(BuiltinWeather):
    """Snow at severities 1 to 5. Each thresholds the same noise, so it contains the flakes of the lower ones."""

    requires_depth = True

    def sample_parameters(self, metadata: BatchMetadata, generators: Generators) -> HostArrays:
        arrays = sample_graded_haze(metadata, generators, DIMMING_BY_CLASS, VISIBILITY_RANGE)
        densities = metadata.select_by_severity(DENSITY_BY_SEVERITY)[:, None]
        thresholds = [flake_type.probability * densities * QUANTILE_COUNT for flake_type in FLAKE_TYPES]
        return arrays | {
            "flake_keys": np.stack([sample_keys(generators) for _ in FLAKE_TYPES]),
            "flake_thresholds": np.array(thresholds, np.float32),
        }

    def render(self, batch: WeatherBatch, parameters: DeviceTensors) -> Tensor:
        hazy, airlight = apply_graded_haze_(batch, parameters)
        complement, lighting = hazy.neg_().add_(255), airlight / max(GRADED_AIRLIGHT)
        for flake_type, keys, thresholds in zip(
            FLAKE_TYPES, parameters["flake_keys"], parameters["flake_thresholds"], strict=True
        ):
            centers = (generate_quantiles(keys, TEXTURE_SIZE**2) < thresholds).float()
            vertical = _get_flake_matrix(VERTICAL_ELONGATION * flake_type.sigma, keys.device)
            horizontal = _get_flake_matrix(flake_type.sigma, keys.device)
            textures = apply_matrices(centers.view(-1, TEXTURE_SIZE, TEXTURE_SIZE), vertical, horizontal)
            flakes = resize_bicubic(textures.clamp_(max=1), batch.metadata.sizes, batch.metadata.padded_size)
            complement *= 1 - flakes.clamp_(0, 1).unsqueeze(1).mul_(flake_type.intensity * lighting)
        return complement.neg_().add_(255)


@cache
def _get_flake_matrix(sigma: float, device: torch.device) -> Tensor:
    """Return a (1, 256, 256) matrix that spreads a point into a Gaussian with a peak of 1.1."""
    kernel = get_gaussian_kernel(round(3 * sigma), sigma)
    return build_blur_matrices(torch.tensor([TEXTURE_SIZE]), TEXTURE_SIZE, 1.1 * kernel / kernel.max()).to(device)
