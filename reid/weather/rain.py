"""Rain: light haze under a streak texture. The published version is that of Tran and Nguyen, after Gupta et al."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from reid.weather.batch import BatchMetadata, DeviceTensors, Generators, HostArrays, WeatherBatch, to_per_image
from reid.weather.builtin import BuiltinWeather
from reid.weather.depth import expand_depth
from reid.weather.haze import (
    HazeParameters,
    apply_graded_haze_,
    apply_haze_,
    build_haze_arrays,
    sample_graded_haze,
    sample_haze,
)
from reid.weather.resampling import apply_matrices, build_blur_matrices, resize_bicubic
from reid.weather.streaks import build_streak_arrays, render_streaks, sample_layers

DIMMING_BY_CLASS = (1, 0.95, 0.85, 0.80)
VISIBILITY_RANGE = (1000, 2000)
NIGHT_VISIBILITY_FACTOR = 0.75  # In brightness class 0, the visibility is this fraction of the maximum depth.
OPACITY_RANGE = (0.3, 0.5)
MASK_BLUR_SIGMA, MASK_BLUR_RADIUS = 20, 80

TEXTURE_COUNT_BY_SEVERITY = (0.5, 0.75, 1, 2, 3)  # A fraction is one texture at reduced intensity.
OPACITY_GAIN_BY_SEVERITY = (0.5, 0.75, 1, 1.3, 1.6)


class PublishedRain(BuiltinWeather):
    """The weather paper's rain. It has no severity."""

    requires_depth = True
    uses_brightness_class = True

    def sample_parameters(self, metadata: BatchMetadata, generators: Generators) -> HostArrays:
        hazes = [
            sample_haze(
                rng, class_index, DIMMING_BY_CLASS[class_index], float(rng.integers(*VISIBILITY_RANGE, endpoint=True))
            )
            for rng, class_index in zip(generators, metadata.brightness_classes.tolist(), strict=True)
        ]
        opacities = [rng.uniform(*OPACITY_RANGE) for rng in generators]
        streak_arrays = build_streak_arrays([sample_layers(rng) for rng in generators])
        return self.build_parameters(metadata, hazes, opacities) | streak_arrays

    def build_parameters(
        self, metadata: BatchMetadata, hazes: Sequence[HazeParameters], opacities: Sequence[float]
    ) -> HostArrays:
        """Return the arrays that `composite` reads."""
        is_night = to_per_image(metadata.brightness_classes == 0, np.bool)
        return build_haze_arrays(metadata, hazes) | _build_blend_arrays(metadata, opacities) | {"is_night": is_night}

    def render(self, batch: WeatherBatch, parameters: DeviceTensors) -> Tensor:
        return self.composite(batch, parameters, _resize_textures(render_streaks(parameters), batch.metadata))

    def composite(self, batch: WeatherBatch, parameters: DeviceTensors, textures: Tensor) -> Tensor:
        """Haze the batch, and blend in the streak `textures` (B, H, W)."""
        depth, is_night = expand_depth(parameters), parameters["is_night"]
        night_visibility = depth.amax((1, 2, 3), keepdim=True).mul_(NIGHT_VISIBILITY_FACTOR)
        visibility = torch.where(is_night, night_visibility, parameters["visibility"])
        mask = torch.where(is_night.squeeze(1), 2 * batch.illumination, 1 - batch.illumination)
        return _blend_textures(apply_haze_(batch.pixels, depth, visibility, parameters), textures, mask, parameters)


class Rain(BuiltinWeather):
    """Rain at severities 1 to 5. Severity 3 approximates the published daytime rain."""

    requires_depth = True

    def sample_parameters(self, metadata: BatchMetadata, generators: Generators) -> HostArrays:
        arrays = sample_graded_haze(metadata, generators, DIMMING_BY_CLASS, VISIBILITY_RANGE)
        opacities = np.array([rng.uniform(*OPACITY_RANGE) for rng in generators])
        arrays |= _build_blend_arrays(metadata, metadata.select_by_severity(OPACITY_GAIN_BY_SEVERITY) * opacities)

        textures = [sample_layers(rng) for rng in generators]
        extra_indices = _find_images_with_extra_textures(metadata)
        for indices in extra_indices:
            textures += [sample_layers(generators[index], textures[index][0].angle) for index in indices]
        intensities = np.minimum(metadata.select_by_severity(TEXTURE_COUNT_BY_SEVERITY), 1)
        return {
            **arrays,
            **build_streak_arrays(textures),
            **{f"extra_indices_{number}": indices for number, indices in enumerate(extra_indices)},
            "texture_gain": to_per_image(intensities / 255)[:, 0],
        }

    def render(self, batch: WeatherBatch, parameters: DeviceTensors) -> Tensor:
        extra_counts = map(len, _find_images_with_extra_textures(batch.metadata))
        first_textures, *extra_textures = render_streaks(parameters).split([len(batch.metadata), *extra_counts])
        complement = 1 - parameters["texture_gain"] * first_textures
        for number, textures in enumerate(extra_textures):
            complement[parameters[f"extra_indices_{number}"]] *= 1 - textures / 255
        textures = _resize_textures((1 - complement).mul_(255), batch.metadata)
        mask = 1 - batch.illumination
        hazy, _ = apply_graded_haze_(batch, parameters)
        return _blend_textures(hazy, textures, mask, parameters)


def _find_images_with_extra_textures(metadata: BatchMetadata) -> list[np.ndarray]:
    """Return the indices of the images that have a second texture, then of those that have a third."""
    texture_counts = metadata.select_by_severity(TEXTURE_COUNT_BY_SEVERITY)
    return [np.flatnonzero(texture_counts > count) for count in range(1, int(texture_counts.max()))]


def _resize_textures(textures: Tensor, metadata: BatchMetadata) -> Tensor:
    return resize_bicubic(textures, metadata.sizes, metadata.padded_size).round_().clamp_(0, 255)


def _build_blend_arrays(metadata: BatchMetadata, opacities: Sequence[float] | np.ndarray) -> HostArrays:
    sigmas = MASK_BLUR_SIGMA * metadata.scales.T[..., None]
    radius = round(MASK_BLUR_RADIUS * metadata.scales.max())
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigmas) ** 2)
    return {
        "mask_kernels": (weights / weights.sum(-1, keepdims=True)).astype(np.float32),
        "lengths": metadata.sizes.T.astype(np.int64),
        "opacity": to_per_image(opacities),
    }


def _blend_textures(hazy: Tensor, textures: Tensor, mask: Tensor, parameters: DeviceTensors) -> Tensor:
    """Alpha-blend `textures` (B, H, W) into `hazy` in place. Alpha is the opacity times the blurred `mask`."""
    matrices = map(build_blur_matrices, parameters["lengths"], mask.shape[1:], parameters["mask_kernels"])
    alpha = apply_matrices(mask, *matrices).clamp_(0, 1).unsqueeze(1).mul_(parameters["opacity"])
    return hazy.mul_(1 - alpha).add_(alpha.mul_(textures.unsqueeze(1))).floor_()
