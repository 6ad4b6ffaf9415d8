"""Rain streaks: sparse noise that is motion-blurred, enlarged and thresholded."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid.weather.batch import DeviceTensors, HostArrays
from reid.weather.filters import correlate, correlate_separable, get_gaussian_kernel, get_line_kernels
from reid.weather.noise import get_quantile_probabilities, hash_positions, sample_key
from reid.weather.resampling import LANCZOS_RADIUS, apply_matrices, build_zoom_matrices

TEXTURE_SIZE = 256
MIN_ANGLE, MAX_ANGLE = 60, 90  # In degrees from the horizontal, in either direction.
ANGLES = (*range(-MAX_ANGLE, -MIN_ANGLE + 1), *range(MIN_ANGLE, MAX_ANGLE + 1))


class LayerType(NamedTuple):
    drop_probability: float
    streak_lengths: tuple[int, ...]


LAYER_TYPES = (LayerType(0.20, (15, 17, 19, 21, 23)), LayerType(0.15, (7, 9, 11, 13)))


class StreakLayer(NamedTuple):
    angle: int
    length: int
    noise_std: float
    zoom_factor: float
    noise_key: int


def sample_layers(rng: np.random.Generator, angle: int | None = None) -> list[StreakLayer]:
    """Sample the layers of one texture, one per entry of `LAYER_TYPES`. They share `angle`, sampled if None."""
    angle = angle or int((2 * rng.integers(2) - 1) * rng.integers(MIN_ANGLE, MAX_ANGLE, endpoint=True))
    return [
        StreakLayer(
            angle, lengths[rng.integers(len(lengths))], rng.uniform(0.35, 0.55), rng.uniform(1, 3.5), sample_key(rng)
        )
        for _, lengths in LAYER_TYPES
    ]


def build_streak_arrays(textures: Sequence[Sequence[StreakLayer]]) -> HostArrays:
    """Return the arrays that `render_streaks` reads, for the `sample_layers` results in `textures`."""
    by_type = list(zip(*textures, strict=True))
    arrays = {
        "streak_keys": np.array([[layer.noise_key for layer in layers] for layers in by_type], np.int32),
        "streak_gains": 255 * np.array([[layer.noise_std for layer in layers] for layers in by_type], np.float32),
        "streak_zooms": np.array([[layer.zoom_factor for layer in layers] for layers in by_type], np.float32),
    }
    for type_index, layers in enumerate(by_type):
        kernels = _get_streak_kernels(LAYER_TYPES[type_index])
        arrays[f"streak_kernels_{type_index}"] = np.stack([kernels[layer.length, layer.angle] for layer in layers])
    return arrays


def render_streaks(parameters: DeviceTensors) -> Tensor:
    """Return the screen blend of each texture's layers, as (B, 256, 256) in [0, 255]."""
    render_layers = render_layers_separately if parameters["streak_keys"].is_cpu else render_layers_batched
    long_streaks, short_streaks = render_layers(parameters).div_(-255).add_(1).unbind()
    return (1 - long_streaks.mul_(short_streaks)).mul_(255)


def render_layers_batched(parameters: DeviceTensors) -> Tensor:
    """Return the layers (len(LAYER_TYPES), B, 256, 256), with as few kernel launches as possible."""
    keys, gains = parameters["streak_keys"], parameters["streak_gains"]
    kernels = [parameters[f"streak_kernels_{type_index}"] for type_index in range(len(LAYER_TYPES))]
    blurred = torch.cat(list(map(_generate_blurred_drops, LAYER_TYPES, keys.unbind(), gains.unbind(), kernels)))
    zoom_matrices = build_zoom_matrices(parameters["streak_zooms"].view(-1), TEXTURE_SIZE)
    return _enlarge_and_threshold(blurred, zoom_matrices).unflatten(0, keys.shape)


def render_layers_separately(parameters: DeviceTensors) -> Tensor:
    """Like `render_layers_batched`, for a CPU. One layer fits the cache, and can skip the border that zoom discards."""
    keys, gains, zoom_factors = (parameters[f"streak_{name}"] for name in ("keys", "gains", "zooms"))
    layers = torch.empty(*keys.shape, TEXTURE_SIZE, TEXTURE_SIZE)
    zoom_matrices = build_zoom_matrices(zoom_factors.view(-1), TEXTURE_SIZE).view_as(layers)
    for type_index, index in np.ndindex(*keys.shape):
        item = (type_index, slice(index, index + 1))
        kernels = parameters[f"streak_kernels_{type_index}"][index : index + 1]
        margin = _get_unused_margin(zoom_factors[item].item())
        blurred = _generate_blurred_drops(LAYER_TYPES[type_index], keys[item], gains[item], kernels, margin)
        layers[item] = _enlarge_and_threshold(F.pad(blurred, [margin] * 4), zoom_matrices[item])
    return layers


def _get_unused_margin(zoom_factor: float) -> int:
    """Return the width of the border of a texture that no output pixel reads when it is enlarged by `zoom_factor`."""
    return max(0, math.floor((TEXTURE_SIZE - 1) / 2 * (1 - 1 / zoom_factor)) - LANCZOS_RADIUS)


def _generate_blurred_drops(
    layer_type: LayerType, keys: Tensor, gains: Tensor, kernels: Tensor, margin: int = 0
) -> Tensor:
    """Return motion-blurred noise (B, S, S), where S is `TEXTURE_SIZE - 2 * margin`."""
    positions = _get_padded_positions(kernels.shape[1] // 2, kernels.shape[2] // 2, keys.device)
    if margin:
        positions = positions[margin:-margin, margin:-margin]
    quantiles = hash_positions(keys.view(-1, 1, 1, 1), positions)
    drops = _get_drop_quantiles(layer_type.drop_probability, keys.device).index_select(0, quantiles.view(-1))
    drops = drops.view_as(quantiles).mul_(gains.view(-1, 1, 1, 1)).clamp_(max=255).floor_()
    return correlate(drops, kernels).round_().squeeze(1)


def _enlarge_and_threshold(blurred: Tensor, zoom_matrices: Tensor) -> Tensor:
    """Enlarge `blurred` (B, 256, 256), and stretch the 100 levels above its Otsu threshold to [0, 250]."""
    enlarged = apply_matrices(blurred, zoom_matrices, zoom_matrices).round_().clamp_(0, 255)
    kernels = _get_smoothing_kernel(blurred.device).expand(len(blurred), -1)
    thresholds = compute_otsu_thresholds(correlate_separable(enlarged[:, None], kernels, kernels).flatten(1).long())
    # Negated, so that `threshold_` zeroes the levels more than 100 above the Otsu threshold.
    negated = torch.sub(thresholds.float().view(-1, 1, 1), enlarged, out=enlarged).clamp_(max=0)
    return torch.threshold_(negated, -100.5, 0).mul_(-2.5).floor_()


def compute_otsu_thresholds(levels: Tensor) -> Tensor:
    """For each row of the int64 gray `levels` (B, N), return the highest level of Otsu's darker class."""
    counts = levels.new_zeros(len(levels), 256).scatter_add_(1, levels, levels.new_ones(()).expand_as(levels)).double()
    cumulative_counts = counts.cumsum(1)
    cumulative_sums = (counts * torch.arange(256, device=levels.device)).cumsum(1)
    pixel_count = levels.shape[1]
    numerator = (cumulative_sums[:, -1:] * cumulative_counts).sub_(cumulative_sums, alpha=pixel_count).square_()
    return numerator.div_((pixel_count - cumulative_counts).mul_(cumulative_counts).clamp_(min=1)).argmax(1)


@cache
def _get_streak_kernels(layer_type: LayerType) -> dict[tuple[int, int], np.ndarray]:
    """Return kernels of one shape by (length, angle), without the outer columns that are zero in all of them."""
    lengths = layer_type.streak_lengths
    kernels = np.stack([get_line_kernels(length, ANGLES, max(lengths)) for length in lengths])
    is_used = kernels.any((0, 1, 2))
    kernels = kernels[..., is_used | is_used[::-1]]
    return {(lengths[row], ANGLES[column]): kernels[row, column] for row, column in np.ndindex(kernels.shape[:2])}


@cache
def _get_padded_positions(row_padding: int, column_padding: int, device: torch.device) -> Tensor:
    """Return the flat index of each texture pixel, reflection-padded, so that hashing it yields padded noise."""
    positions = np.arange(TEXTURE_SIZE**2, dtype=np.int32).reshape(TEXTURE_SIZE, TEXTURE_SIZE)
    return torch.from_numpy(np.pad(positions, [(row_padding,), (column_padding,)], "reflect")).to(device)


@cache
def _get_drop_quantiles(drop_probability: float, device: torch.device) -> Tensor:
    """Return the quantiles of a value that is max(0, N(0, 1)) with `drop_probability`, and 0 otherwise."""
    tail_probabilities = get_quantile_probabilities() / drop_probability
    return torch.special.ndtri(1 - tail_probabilities.clamp(max=0.5)).float().to(device)


@cache
def _get_smoothing_kernel(device: torch.device) -> Tensor:
    return get_gaussian_kernel(3, 1.4).to(device)
