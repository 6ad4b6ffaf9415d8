"""View masks, which label each pixel with the side of the vehicle that it shows. In a batch they are channel 3."""

import io
from collections.abc import Iterable

import numpy as np
from PIL import Image

from reid.data.image_size import ImageSize, to_image_shape

VIEWS = ("front", "left", "back", "right", "top")
FRONT, LEFT, BACK, RIGHT, TOP = 1, 2, 3, 4, 5  # Label 0 is the background.
VIEW_COLORS = [(0, 0, 0), (230, 159, 0), (86, 180, 233), (213, 40, 40), (0, 158, 115), (204, 121, 200)]
MIN_VIEW_FRACTION = 0.01  # A view that covers a smaller fraction of the pixels counts as absent.


def open_mask(encoded: bytes) -> Image.Image:
    return Image.open(io.BytesIO(encoded), formats=["PNG"])


def resize_masks(encoded: Iterable[bytes], size: ImageSize) -> np.ndarray:
    """Decode PNG masks and resize them to `size` with nearest-neighbor sampling. Returns uint8 (B, H, W)."""
    height, width = to_image_shape(size)
    return np.stack([np.asarray(open_mask(png).resize((width, height), Image.Resampling.NEAREST)) for png in encoded])


def append_mask_channel(pixels: np.ndarray, encoded: Iterable[bytes]) -> np.ndarray:
    """Append the PNG masks `encoded` to `pixels`, uint8 (B, H, W, 3). Returns uint8 (B, H, W, 4)."""
    return np.concatenate([pixels, resize_masks(encoded, (pixels.shape[1], pixels.shape[2]))[..., None]], axis=3)
