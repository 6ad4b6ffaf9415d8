"""Convolutions with a separate kernel for each image of a batch."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def correlate(images: Tensor, kernels: Tensor) -> Tensor:
    """Correlate `images` (B, C, H, W) with `kernels` (B, h, w) without padding, giving (B, C, H - h + 1, W - w + 1)."""
    return correlate_by_shifting(images, kernels) if images.is_cpu else correlate_by_convolution(images, kernels)


def correlate_by_convolution(images: Tensor, kernels: Tensor) -> Tensor:
    """Implement `correlate` as one depthwise convolution."""
    batch_size, channel_count, height, width = images.shape
    weights = kernels.unsqueeze(1).expand(-1, channel_count, -1, -1).reshape(-1, 1, *kernels.shape[1:])
    outputs = F.conv2d(images.reshape(1, -1, height, width), weights, groups=batch_size * channel_count)
    return outputs.view(batch_size, channel_count, *outputs.shape[2:])


def correlate_by_shifting(images: Tensor, kernels: Tensor) -> Tensor:
    """Implement `correlate` on a CPU by adding one shifted view of each image per nonzero weight.

    A CPU's depthwise convolution pads the channels to the vector width and multiplies by the zero weights. This
    accumulates in the same order, in a fraction of the time and memory.
    """
    height, width = images.shape[2:]
    outputs = images.new_zeros(*images.shape[:2], height - kernels.shape[1] + 1, width - kernels.shape[2] + 1)
    for image, kernel, output in zip(images.contiguous(), kernels.numpy(), outputs, strict=True):
        rows, columns = kernel.nonzero()
        offsets = int(image.storage_offset()) + rows * width + columns
        shape, strides = output.shape, (height * width, width, 1)
        for offset, weight in zip(offsets.tolist(), kernel[rows, columns].tolist(), strict=True):
            output.add_(image.as_strided(shape, strides, offset), alpha=weight)
    return outputs


def correlate_separable(images: Tensor, vertical_kernels: Tensor, horizontal_kernels: Tensor) -> Tensor:
    """Correlate reflection-padded `images` (B, C, H, W) with kernels (B, K) of odd length along each axis."""
    padded = F.pad(images, [horizontal_kernels.shape[1] // 2] * 2 + [vertical_kernels.shape[1] // 2] * 2, "reflect")
    return correlate(correlate(padded, horizontal_kernels[:, None]), vertical_kernels[:, :, None])


@lru_cache(maxsize=4096)
def get_line_kernels(length: int, angles: tuple[int, ...], size: int) -> np.ndarray:
    """Return (len(angles), size, size) kernels: centered lines of odd `length`, at `angles` in degrees, with sum 1."""
    from kornia.filters import get_motion_kernel2d

    angle_tensor = torch.tensor(angles, dtype=torch.float32)
    kernels = get_motion_kernel2d(length, angle_tensor, torch.zeros_like(angle_tensor), mode="bilinear")
    padding = (size - length) // 2
    return np.pad(kernels.numpy(), ((0, 0), (padding, padding), (padding, padding)))


def get_gaussian_kernel(radius: int, sigma: float) -> Tensor:
    """Return a (1, 2 * radius + 1) kernel with sum 1, on the CPU."""
    from kornia.filters import get_gaussian_kernel1d

    return get_gaussian_kernel1d(2 * radius + 1, sigma)
