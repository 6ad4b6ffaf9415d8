"""Training augmentation. Its parameters are sampled on the host, and applied to the whole batch on the device."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid.data.batches import Color
from reid.data.image_size import ImageSize, to_image_shape
from reid.data.masks import LEFT, RIGHT

MAX_SHIFT_FRACTION = 10 / 256  # The largest shift, as a fraction of the image's longer side.
ERASE_ASPECT_RANGE = (0.3, 3.3)
ERASE_ATTEMPTS = 10


@dataclass(frozen=True)
class Augmentation:
    """The random transforms of training images. Every image is also shifted.

    Attributes:
        flip: Probability of a horizontal flip.
        erase: Probability of erasing one rectangle.
        erase_area: Range of the rectangle's area, as a fraction of the image's.
        erase_fill: The rectangle's color after normalization, or "noise" for standard normal values.
        auto_augment: Probability of applying AutoAugment's ImageNet policy.
    """

    flip: float = 0.5
    erase: float = 0.5
    erase_area: tuple[float, float] = (0.02, 0.4)
    erase_fill: Color | Literal["noise"] = (0, 0, 0)
    auto_augment: float = 0

    def sample_parameters(self, batch_size: int, size: ImageSize, rng: np.random.Generator) -> np.ndarray:
        """Sample the inputs of `flip_and_shift` and `RandomEraser`.

        Returns:
            int64 (2, B, H + W). The last axis lists the output's rows and then its columns. Plane 0 has the source
            coordinate of each, and plane 1 says whether it crosses the erased rectangle.
        """
        height, width = shape = to_image_shape(size)
        max_shift = round(MAX_SHIFT_FRACTION * max(shape))
        shifts = rng.integers(-max_shift, max_shift, (batch_size, 2, 1), endpoint=True)
        source_rows, source_columns = np.arange(height) + shifts[:, 0], np.arange(width) + shifts[:, 1]
        is_flipped = rng.random(batch_size) < self.flip
        source_columns[is_flipped] = width - 1 - source_columns[is_flipped]

        sides = np.array(shape)[:, None]
        areas = rng.uniform(*self.erase_area, (batch_size, ERASE_ATTEMPTS)) * (height * width)
        aspects = np.exp(rng.uniform(np.log(ERASE_ASPECT_RANGE[0]), np.log(ERASE_ASPECT_RANGE[1]), areas.shape))
        candidate_extents = np.sqrt([areas * aspects, areas / aspects]).round().astype(np.int64)
        fits = (candidate_extents < sides[..., None]).all(0)
        is_erased = (rng.random(batch_size) < self.erase) & fits.any(1)
        extents = (candidate_extents[:, np.arange(batch_size), fits.argmax(1)] * is_erased).T[..., None]
        starts = rng.integers(0, sides - extents, endpoint=True)
        coordinates = np.arange(max(shape))
        spans = (coordinates >= starts) & (coordinates < starts + extents)
        erased_spans = np.hstack([spans[:, 0, :height], spans[:, 1, :width]])
        return np.stack([np.hstack([source_rows, source_columns]), erased_spans])


def flip_and_shift(pixels: Tensor, parameters: Tensor) -> Tensor:
    """Flip and shift `pixels`, uint8 (B, H, W, C), in one gather. Pixels from outside the image are 0."""
    batch_size, height, width, channel_count = pixels.shape
    rows, columns = parameters[0].split([height, width], dim=1)
    valid_rows, valid_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)
    image_indices = torch.arange(batch_size, device=pixels.device)[:, None, None]
    output = pixels[image_indices, valid_rows[:, :, None], valid_columns[:, None, :]]
    if channel_count == 4:
        is_flipped = columns[:, :1, None] > columns[:, 1:2, None]
        output[..., 3] = torch.where(is_flipped, mirror_view_masks(output[..., 3]), output[..., 3])
    return output * _create_rectangle_masks(rows == valid_rows, columns == valid_columns)


def mirror_view_masks(masks: Tensor) -> Tensor:
    """Swap the labels `LEFT` and `RIGHT`, since a vehicle's left side looks like its right in a flipped image."""
    return torch.where((masks == LEFT) | (masks == RIGHT), LEFT + RIGHT - masks, masks)


class RandomEraser:
    """Fills the sampled rectangle of each normalized image (B, C, H, W). A mask channel becomes background."""

    def __init__(self, augmentation: Augmentation, device: torch.device) -> None:
        fill = augmentation.erase_fill
        self._color = None if fill == "noise" else torch.tensor(fill, dtype=torch.float32, device=device)

    def __call__(self, images: Tensor, parameters: Tensor) -> Tensor:
        pixels = images.permute(0, 2, 3, 1)
        fill = torch.randn_like(pixels[..., :3]) if self._color is None else self._color
        fill = F.pad(fill, (0, pixels.shape[3] - 3))
        rows, columns = parameters[1].bool().split(list(images.shape[2:]), dim=1)
        return torch.where(_create_rectangle_masks(rows, columns), fill, pixels).permute(0, 3, 1, 2)


def _create_rectangle_masks(rows: Tensor, columns: Tensor) -> Tensor:
    """Combine boolean `rows` (B, H) and `columns` (B, W) into (B, H, W, 1)."""
    return rows[:, :, None, None] & columns[:, None, :, None]
