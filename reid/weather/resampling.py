"""Separable filters as matrices, which gives each image of a batch its own size, border and scale."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

LANCZOS_RADIUS = 4
MAX_CACHED_LENGTH = 512


def apply_matrices(images: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Filter `images` (B, H, W) with `vertical` (B, H', H) and `horizontal` (B, W', W), giving (B, H', W')."""
    return vertical @ images @ horizontal.mT


def build_blur_matrices(lengths: Tensor, padded_length: int, kernels: Tensor) -> Tensor:
    """Return matrices (B, L, L) that blur the first `lengths` of `padded_length` pixels, replicating the border.

    `kernels` is (B, K) with odd K. `lengths` is (B,).
    """
    radius = kernels.shape[1] // 2
    positions = torch.arange(-radius, padded_length + radius, device=lengths.device).clamp_(min=0)
    indices = torch.minimum(positions, lengths[:, None] - 1).unfold(1, kernels.shape[1], 1)
    return _scatter_weights(indices, kernels[:, None], padded_length)


def resize_bicubic(images: Tensor, sizes: np.ndarray, padded_size: tuple[int, int]) -> Tensor:
    """Resize `images` (B, h, w) to `sizes` (B, 2) with Pillow's antialiased bicubic filter, padded to (B, H, W)."""
    if padded_size == images.shape[1:] and (sizes == padded_size).all():
        return images
    matrices = []
    for lengths, padded_length, source_length in zip(sizes.T, padded_size, images.shape[1:], strict=True):
        build_matrix = _get_cached_bicubic_matrix if padded_length <= MAX_CACHED_LENGTH else _build_bicubic_matrix
        per_image = [build_matrix(length, padded_length, source_length, images.device) for length in lengths.tolist()]
        matrices.append(torch.stack(per_image))
    return apply_matrices(images, *matrices)


def _build_bicubic_matrix(length: int, padded_length: int, source_length: int, device: torch.device) -> Tensor:
    """Return a (padded_length, source_length) matrix. Rows from `length` on repeat the last valid row."""
    scale = source_length / torch.full((1, 1), length, device=device)
    output_indices = torch.arange(padded_length, device=device).clamp_(max=length - 1)[:, None]
    offsets = torch.arange(source_length, device=device) + 0.5 - (output_indices + 0.5) * scale
    x = offsets.abs_().div_(scale.clamp(min=1)).clamp_(max=2)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2) ** 2)
    return weights.div_(weights.sum(-1, keepdim=True))


@lru_cache(maxsize=256)
def _get_cached_bicubic_matrix(length: int, padded_length: int, source_length: int, device: torch.device) -> Tensor:
    # The copy blocks until it is complete, so any CUDA stream can read the cached matrix.
    return _build_bicubic_matrix(length, padded_length, source_length, torch.device("cpu")).to(device)


def build_zoom_matrices(zoom_factors: Tensor, length: int) -> Tensor:
    """Return Lanczos matrices (B, length, length) that enlarge by `zoom_factors` (B,) about the center."""
    center, device = (length - 1) / 2, zoom_factors.device
    positions = (torch.arange(-center, center + 1, device=device) / zoom_factors[:, None]).add_(center)[..., None]
    indices = positions.floor() + torch.arange(1 - LANCZOS_RADIUS, 1 + LANCZOS_RADIUS, device=device)
    distances = indices - positions
    weights = torch.sinc(distances).mul_(torch.sinc(distances / LANCZOS_RADIUS))
    return _scatter_weights(indices.long().clamp_(0, length - 1), weights / weights.sum(-1, keepdim=True), length)


def _scatter_weights(indices: Tensor, weights: Tensor, source_length: int) -> Tensor:
    """Accumulate `weights` at `indices` (B, L, K) into dense matrices (B, L, source_length)."""
    return weights.new_zeros(*indices.shape[:2], source_length).scatter_add_(2, indices, weights.expand_as(indices))
