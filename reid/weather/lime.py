"""Guo, Li and Ling, LIME: Low-Light Image Enhancement via Illumination Map Estimation (2017)."""

import torch
from torch import Tensor

STEP_COUNT = 25
PENALTY_GROWTH = 1.5


def estimate_illumination(pixels: Tensor) -> Tensor:
    """Return the edge-preserving smoothed channel maximum (B, H, W) in (0, 1] of `pixels` (B, 3, H, W) in [0, 255]."""
    # FFT rounding depends on the batch size. In float64 the difference is too small to change a pixel.
    initial_map = pixels.amax(1).double() / 255
    weights = 1 / (_compute_gradient(initial_map).abs() + 1)
    height, width = initial_map.shape[1:]
    vertical = torch.sin(torch.pi * torch.fft.fftfreq(height, device=pixels.device))
    horizontal = torch.sin(torch.pi * torch.fft.rfftfreq(width, device=pixels.device))
    laplacian_spectrum = 4 * (vertical[:, None] ** 2 + horizontal**2)

    sparse_gradient, multiplier = torch.zeros_like(weights), torch.zeros_like(weights)
    for step in range(STEP_COUNT):  # Equations 13, 15 and 16 of the paper.
        penalty = PENALTY_GROWTH**step
        target = 2 * initial_map + _compute_gradient_adjoint(penalty * sparse_gradient - multiplier)
        illumination = torch.fft.irfft2(torch.fft.rfft2(target) / (2 + penalty * laplacian_spectrum), (height, width))
        gradient = _compute_gradient(illumination)
        shifted = gradient + multiplier / penalty
        sparse_gradient = shifted.sign() * (shifted.abs() - weights / penalty).clamp(min=0)
        multiplier += penalty * (gradient - sparse_gradient)
    return (illumination.clamp(0.001, 1) ** 0.7).float()


def _compute_gradient(maps: Tensor) -> Tensor:
    """Return the periodic forward differences (2, B, H, W) of `maps` (B, H, W)."""
    return torch.stack([maps.roll(-1, axis) - maps for axis in (1, 2)])


def _compute_gradient_adjoint(gradient: Tensor) -> Tensor:
    return gradient[0].roll(1, 1) - gradient[0] + gradient[1].roll(1, 2) - gradient[1]
