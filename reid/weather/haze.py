"""Dimming and Beer-Lambert haze, which fog, rain and snow share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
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
    to_per_image,
)
from reid.weather.depth import (
    GROUND_TOP_METERS,
    MAX_DEPTH_METERS,
    build_depth_arrays,
    expand_depth,
    get_row_fractions,
)

CAMERA_HEIGHT = 1.8  # Heights and visibilities are in meters.
FOG_BASE, FOG_TOP = 34, 70
FOG_BASE_ABOVE_CAMERA = FOG_BASE - CAMERA_HEIGHT
HALF_FIELD_OF_VIEW = math.radians(30)
FOG_EXTINCTION = 0.326
KOSCHMIEDER_CONSTANT = 3.912  # The product of extinction and visibility at 2% contrast.

# The octaves of the fog layer's density noise.
NOISE_SCALES, NOISE_WEIGHTS, NOISE_OFFSETS = (130, 60, 10), (1, 1 / 2, 1 / 4), (1.0, 0.5, 1.2)
NOISE_STD = 0.27

# Indexed by brightness class. The graded weathers interpolate between the classes.
AIRLIGHT_RANGES = ((75, 75), (180, 200), (200, 240), (200, 240))
GRADED_AIRLIGHT = (75, 190, 220, 220)

AIRLIGHT_GAIN_RANGE = (0.92, 1.08)
THICKNESS_BY_SEVERITY = (0.25, 0.55, 1, 1.6, 2.4)  # The optical depth, relative to severity 3.


class HazeParameters(NamedTuple):
    dimming: float
    visibility: float
    airlight: float
    noise_phases: np.ndarray  # (octave, axis), with the axes x, y and depth.


def sample_noise_phases(rng: np.random.Generator) -> np.ndarray:
    return rng.uniform(0, 2 * math.pi, (len(NOISE_SCALES), 3))


def sample_haze(rng: np.random.Generator, brightness_class: int, dimming: float, visibility: float) -> HazeParameters:
    """Sample the airlight and the noise of the published haze."""
    airlight = rng.integers(*AIRLIGHT_RANGES[brightness_class], endpoint=True)
    return HazeParameters(dimming, visibility, float(airlight), sample_noise_phases(rng))


def build_haze_arrays(metadata: BatchMetadata, hazes: Sequence[HazeParameters]) -> HostArrays:
    """Return the arrays that `apply_haze_` reads, and `visibility`."""
    dimming, visibility, airlight, noise_phases = zip(*hazes, strict=True)
    return _build_transmission_arrays(metadata, np.stack(noise_phases)) | {
        "dimming": to_per_image(dimming),
        "visibility": to_per_image(visibility),
        "airlight": to_per_image(airlight),
    }


def apply_haze_(pixels: Tensor, depth: Tensor, visibility: Tensor, parameters: DeviceTensors) -> Tensor:
    """Apply the published dimming and haze to `pixels` (B, 3, H, W) in place."""
    transmission, airlight = _compute_transmission(depth, visibility, parameters), parameters["airlight"]
    return dim_pixels_(pixels, parameters["dimming"]).sub_(airlight).mul_(transmission).add_(airlight).floor_()


def dim_pixels_(pixels: Tensor, factor: Tensor) -> Tensor:
    """Multiply the HSV saturation and value of `pixels` (B, 3, H, W) by `factor`, in place.

    A channel's distance below the value is proportional to both, so no conversion to HSV is needed.
    """
    squared_factor = factor * factor
    offset = pixels.amax(1, keepdim=True).mul_(factor - squared_factor)
    return torch.addcmul(offset, pixels, squared_factor, out=pixels).floor_()


def sample_graded_haze(
    metadata: BatchMetadata, generators: Generators, dimming: Sequence[float], visibility_range: tuple[int, int]
) -> HostArrays:
    """Return the arrays that `apply_graded_haze_` reads. `dimming` has one factor per brightness class."""
    samples = [
        (rng.uniform(*visibility_range), rng.uniform(0.92, 1.08), sample_noise_phases(rng)) for rng in generators
    ]
    visibility, airlight_gain, noise_phases = zip(*samples, strict=True)
    return {
        **_build_transmission_arrays(metadata, np.stack(noise_phases)),
        **metadata.get_valid_masks(),
        "visibility": to_per_image(visibility),
        "airlight_gain": to_per_image(airlight_gain),
        "thickness": to_per_image(metadata.select_by_severity(THICKNESS_BY_SEVERITY)),
        "max_level_sum": to_per_image(255 * metadata.sizes.prod(1)),
        "class_values": np.array([dimming, GRADED_AIRLIGHT], np.float32),
    }


def apply_graded_haze_(batch: WeatherBatch, parameters: DeviceTensors) -> tuple[Tensor, Tensor]:
    """Haze `batch.pixels` in place, and return them with each image's airlight (B, 1, 1, 1).

    Dimming and haze both move a pixel toward one gray level. A higher severity moves it further along the same line.
    """
    dimming, airlight = _interpolate_by_brightness(batch, parameters)
    transmission = _compute_transmission(expand_depth(parameters), parameters["visibility"], parameters)
    contrast = (transmission * dimming).clamp_(max=0.999)
    gray_level = (1 - transmission).mul_(parameters["airlight_gain"] * airlight).div_(1 - contrast)
    contrast = apply_power_(contrast, parameters["thickness"])
    return torch.addcmul(gray_level, batch.pixels.sub_(gray_level), contrast, out=batch.pixels).floor_(), airlight


def _interpolate_by_brightness(batch: WeatherBatch, parameters: DeviceTensors) -> tuple[Tensor, ...]:
    """Interpolate each row of `class_values` at each image's mean illumination, giving (B, 1, 1, 1) tensors."""
    # An integer sum does not depend on the reduction order, and therefore not on the batch.
    levels = (255 * batch.illumination).byte().mul_(parameters["valid_rows"]).mul_(parameters["valid_columns"])
    mean_illumination = levels.sum((1, 2)).view(-1, 1, 1, 1) / parameters["max_level_sum"]
    position = mean_illumination.mul_(4).sub_(0.5).clamp_(0, 3)
    lower_class, values = position.long().clamp_(max=2), parameters["class_values"]
    return torch.lerp(values[:, lower_class], values[:, lower_class + 1], position - lower_class).unbind()


def _build_transmission_arrays(metadata: BatchMetadata, noise_phases: np.ndarray) -> HostArrays:
    """Precompute every term of the transmission that varies along only one image axis."""
    elevation = torch.from_numpy(HALF_FIELD_OF_VIEW * (1 - 2 * get_row_fractions(metadata)))
    sine, cosine = elevation.sin().numpy(), elevation.cos().numpy()
    # Only rays in the top rows can climb to the fog layer. The margin of 1 meter covers rounding.
    max_depth = GROUND_TOP_METERS if metadata.depth_maps is None else MAX_DEPTH_METERS
    fog_row_count = 1 + (max_depth * sine / cosine > FOG_BASE_ABOVE_CAMERA - 1).nonzero()[2].max()

    phases = noise_phases.astype(np.float32)[..., None]
    frequencies = np.array([[math.pi / scale] for scale in NOISE_SCALES], np.float32)
    waves = {}
    for axis, phase_index in ((WIDTH_AXIS, 0), (HEIGHT_AXIS, 1)):
        coordinates = metadata.get_source_indices(axis).astype(np.float32) / np.float32(metadata.scales[:, [axis]])
        waves[axis] = torch.from_numpy(frequencies * coordinates[:, None] + phases[:, :, phase_index]).sin_().numpy()
    return build_depth_arrays(metadata) | {
        "elevation_sine": sine,
        "elevation_cosine": cosine,
        "horizontal_waves": waves[WIDTH_AXIS][:, :, None, :],
        "vertical_waves": 128 * NOISE_STD * 8**0.5 * waves[HEIGHT_AXIS][:, :, :fog_row_count, None],
        "depth_phases": phases[:, :, 2, None],
        "noise_frequencies": frequencies[..., None],
        "noise_offsets": np.array([[[128 * offset]] for offset in NOISE_OFFSETS], np.float32),
    }


def _compute_transmission(depth: Tensor, visibility: Tensor, parameters: DeviceTensors) -> Tensor:
    """Return the transmission (B, 1, H, W) through low haze and a patchy fog layer above it."""
    ray_length = depth / parameters["elevation_cosine"]
    altitude = (ray_length * parameters["elevation_sine"]).add_(CAMERA_HEIGHT)
    climb = (altitude - CAMERA_HEIGHT).clamp_(min=FOG_BASE_ABOVE_CAMERA)
    haze_extinction = KOSCHMIEDER_CONSTANT / visibility
    optical_depth = (ray_length * FOG_BASE_ABOVE_CAMERA).div_(climb).mul_(haze_extinction)
    optical_depth = optical_depth.expand(-1, -1, -1, parameters["horizontal_waves"].shape[3]).contiguous()

    fog_row_count = parameters["vertical_waves"].shape[2]
    depth, ray_length, altitude, climb, top_optical_depth = (
        tensor.narrow(2, 0, fog_row_count) for tensor in (depth, ray_length, altitude, climb, optical_depth)
    )
    fog_length = altitude.clamp(FOG_BASE, FOG_TOP).sub_(FOG_BASE).mul_(ray_length).div_(climb)
    fog_weight = (altitude / -FOG_TOP).add_(1).clamp_(min=0)
    fog_extinction = (1 - fog_weight).mul_(haze_extinction).add_(FOG_EXTINCTION * fog_weight)
    top_optical_depth.addcmul_(fog_extinction.mul_(fog_length), _compute_fog_density(depth, parameters))
    return optical_depth.neg_().exp_()


def _compute_fog_density(depth: Tensor, parameters: DeviceTensors) -> Tensor:
    """Return the generator's n / 255. Each octave is a product of three sine waves with Perlin noise's variance."""
    depth_waves = (depth * parameters["noise_frequencies"]).add_(parameters["depth_phases"]).sin_()
    noise = depth_waves.mul_(parameters["vertical_waves"]) * parameters["horizontal_waves"]
    first_octave, *other_octaves = noise.add_(parameters["noise_offsets"]).clamp_(0, 255).floor_().split(1, dim=1)
    density = first_octave * (NOISE_WEIGHTS[0] / 3 / 255)
    for octave, weight in zip(other_octaves, NOISE_WEIGHTS[1:], strict=True):
        density.add_(octave, alpha=weight / 3 / 255)
    return density
