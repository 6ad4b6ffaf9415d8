"""Batch norm after a widening 1x1 convolution, with its statistics computed from the narrow input."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reid.models.rewrites.products import Moments

MIN_PRODUCT_ELEMENTS = 2**21  # Partial covariance entries that give each multiprocessor of an H100 a tile.

type Branch = tuple[Tensor, Any, Any]  # An input (B, C, H, W), its bias-free 1x1 convolution, and its batch norm.


def sum_normalized_branches(branches: Sequence[Branch]) -> Tensor:
    """Return the sum of `norm(conv(input))` over `branches`, as one convolution of the concatenated inputs.

    With an input's mean m and covariance C, the output of the weight W has mean W m and variance diag(W C Wᵀ). The
    norm is folded into the weight and a bias, so the wide map before the norm never exists.
    """
    inputs = [maps[..., :: conv.stride[0], :: conv.stride[1]] for maps, conv, _ in branches]
    if torch.is_autocast_enabled(device_type := inputs[0].device.type):
        inputs = [maps.to(torch.get_autocast_dtype(device_type)) for maps in inputs]
    pixels = (
        torch.cat([maps.permute(0, 2, 3, 1) for maps in inputs], dim=3) if len(inputs) > 1 else inputs[0].movedim(1, 3)
    )
    batch_size, height, width, channel_count = pixels.shape
    weights, biases, start = [], [], 0
    with torch.autocast(device_type, enabled=False):
        if any(norm.training for _, _, norm in branches):
            group_count = math.gcd(batch_size, 2 ** max(0, (MIN_PRODUCT_ELEMENTS // channel_count**2).bit_length() - 1))
            input_mean, covariance = Moments.apply(pixels.reshape(group_count, -1, channel_count))
        for _, conv, norm in branches:
            weight, end = conv.weight.flatten(1), start + conv.in_channels
            if norm.training:
                mean = (weight * input_mean[start:end]).sum(1)
                variance = (weight @ covariance[start:end, start:end] * weight).sum(1).clamp(min=0)
                update_running_statistics(norm, mean, variance, batch_size * height * width)
            else:
                mean, variance = norm.running_mean, norm.running_var
            scale = norm.weight * torch.rsqrt(variance + norm.eps)
            weights.append(weight * scale[:, None])
            biases.append(norm.bias - mean * scale)
            start = end
    return F.conv2d(pixels.movedim(3, 1), torch.cat(weights, dim=1)[:, :, None, None], torch.stack(biases).sum(0))


def update_running_statistics(norm: Any, mean: Tensor, variance: Tensor, sample_count: int) -> None:
    """Update the buffers of the batch norm `norm` as its own forward pass would. `variance` is the biased one."""
    norm.running_mean.lerp_(mean.detach(), norm.momentum)
    norm.running_var.lerp_(variance.detach() * (sample_count / (sample_count - 1)), norm.momentum)
    norm.num_batches_tracked.add_(1)
