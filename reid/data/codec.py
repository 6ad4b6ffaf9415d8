"""Convert between encoded images and uint8 batches (B, H, W, C). Arguments are picklable, for worker processes."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from reid.data.auto_augment import apply_auto_augment
from reid.data.image_size import ImageSize, to_image_shape
from reid.data.images import decode_image, encode_jpeg
from reid.data.masks import append_mask_channel

Resize = Literal["bilinear", "bicubic"]


def resize_images(images: Iterable[Image.Image], size: ImageSize, mode: Resize) -> np.ndarray:
    """Resize RGB `images` to `size` with antialiasing. Returns uint8 (B, H, W, 3).

    PyTorch's uint8 kernel gives the same values as Pillow's, and is faster.
    """
    shape, resized = to_image_shape(size), []
    for image in images:
        pixels = torch.from_numpy(np.array(image)).unsqueeze(0).permute(0, 3, 1, 2)
        resized.append(F.interpolate(pixels, shape, mode=mode, antialias=True)[0].permute(1, 2, 0).numpy())
    return np.stack(resized)


def decode_resized(encoded: Sequence[bytes], size: ImageSize, mode: Resize, masks: Sequence[bytes] = ()) -> Tensor:
    """Decode and resize `encoded`. Returns uint8 (B, H, W, 3), or (B, H, W, 4) with the PNG view `masks`."""
    return _stack_images(map(decode_image, encoded), size, mode, masks)


def decode_augmented(
    encoded: Sequence[bytes],
    size: ImageSize,
    mode: Resize,
    masks: Sequence[bytes],
    probability: float,
    rng: np.random.Generator,
) -> tuple[Tensor, np.random.Generator]:
    """Like `decode_resized`, but apply AutoAugment to each image with `probability` before resizing.

    Also returns `rng`, since a worker process advances only its own copy.
    """
    images = (
        apply_auto_augment(image, rng) if rng.random() < probability else image for image in map(decode_image, encoded)
    )
    return _stack_images(images, size, mode, masks), rng


def _stack_images(images: Iterable[Image.Image], size: ImageSize, mode: Resize, masks: Sequence[bytes]) -> Tensor:
    pixels = resize_images(images, size, mode)
    return torch.from_numpy(append_mask_channel(pixels, masks) if masks else pixels)


def decode_padded(encoded: Sequence[bytes], height: int, width: int) -> Tensor:
    """Decode `encoded` without resizing, and reflect-pad the bottom and right. Returns uint8 (B, height, width, 3)."""
    padded = [
        np.pad(np.asarray(image), [(0, height - image.height), (0, width - image.width), (0, 0)], "reflect")
        for image in map(decode_image, encoded)
    ]
    return torch.from_numpy(np.stack(padded))


def encode_unpadded(pixels: Tensor, sizes: Sequence[tuple[int, int]], quality: int) -> list[bytes]:
    """Crop each image of `pixels`, uint8 (B, H, W, 3), to its `(height, width)` in `sizes`, and encode it as JPEG."""
    images = (image[:height, :width] for image, (height, width) in zip(pixels.numpy(), sizes, strict=True))
    return [encode_jpeg(Image.fromarray(image), quality) for image in images]


def limit_to_one_thread() -> None:
    torch.set_num_threads(1)
