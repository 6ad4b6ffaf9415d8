"""A batch of images of different sizes: its host-side metadata and its device tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from reid.data.images import LUMINANCE

MIN_PADDING = 2  # The radius of fog's blur, which reads this far past the bottom and right edges.
MAX_SCALE = 6  # Limits the radius of a rescaled filter to less than the smallest network input.
HEIGHT_AXIS, WIDTH_AXIS = 0, 1

type Generators = Sequence[np.random.Generator]  # One per image. Online augmentation repeats a single generator.
type HostArrays = dict[str, np.ndarray]
type DeviceTensors = Mapping[str, Tensor]


def get_bucket_size(height: int, width: int) -> tuple[int, int]:
    """Return the padded size of an image. It does not depend on the batch, so neither does float rounding."""

    def round_up(length: int) -> int:
        step = max(16, 2 ** length.bit_length() // 8)
        return -(-length // step) * step

    return round_up(height + MIN_PADDING), round_up(width + MIN_PADDING)


@dataclass(frozen=True)
class BatchMetadata:
    """What the host knows about a batch. Each image is reflection-padded past its bottom and right edges."""

    padded_size: tuple[int, int]  # (H, W) of the pixel tensor.
    sizes: np.ndarray  # (B, 2): the height and width of each image within the pixel tensor.
    source_sizes: np.ndarray  # (B, 2): the sizes before resizing for a network; otherwise equal to `sizes`.
    brightness_classes: np.ndarray  # (B,): 0 (night) to 3.
    severities: np.ndarray  # (B,): 1 to 5, or 0 for the published fog and rain.
    depth_maps: np.ndarray | None = None  # (B, h, w) float16 meters at any resolution. None selects the ground plane.

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def scales(self) -> np.ndarray:
        """(B, 2): tensor pixels per source pixel, vertically and horizontally."""
        return np.minimum(self.sizes / self.source_sizes, MAX_SCALE)

    def select_images(self, indices: np.ndarray) -> "BatchMetadata":
        arrays = (self.sizes, self.source_sizes, self.brightness_classes, self.severities)
        depth_maps = None if self.depth_maps is None else self.depth_maps[indices]
        sizes, source_sizes, brightness_classes, severities = (array[indices] for array in arrays)
        return BatchMetadata(self.padded_size, sizes, source_sizes, brightness_classes, severities, depth_maps)

    def get_source_indices(self, axis: int, margin: int = 0) -> np.ndarray:
        """Return the image row or column (B, L + 2 * margin) at each position from `-margin` to `L + margin`."""
        period = np.maximum(2 * self.sizes[:, axis, None] - 2, 1)
        phase = np.arange(-margin, self.padded_size[axis] + margin) % period
        return np.minimum(phase, period - phase)

    def get_valid_masks(self) -> HostArrays:
        """Return the boolean `valid_rows` (B, H, 1) and `valid_columns` (B, 1, W), which are false in the padding."""
        rows, columns = (np.arange(length) < self.sizes[:, [axis]] for axis, length in enumerate(self.padded_size))
        return {"valid_rows": rows[:, :, None], "valid_columns": columns[:, None, :]}

    def select_by_severity(self, values: Sequence[float]) -> np.ndarray:
        """Return each image's entry (B,) of `values`, which has one entry per severity."""
        return np.take(values, self.severities - 1)


@dataclass(frozen=True)
class WeatherBatch:
    pixels: Tensor  # (B, 3, H, W) float32 in [0, 255]. A built-in weather may overwrite it.
    metadata: BatchMetadata
    lime_map: Tensor | None = None  # (B, H, W). Replaces luminance as the illumination.

    @cached_property
    def illumination(self) -> Tensor:
        """(B, H, W) in [0, 1]."""
        if self.lime_map is not None:
            return self.lime_map
        red, green, blue = map(torch.mul, self.pixels.unbind(1), (weight / 255 for weight in LUMINANCE))
        return red.add_(green).add_(blue)


def to_per_image(values: Sequence[float] | np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """Convert one value per image to an array (B, 1, 1, 1) that broadcasts against the pixels."""
    return np.asarray(values, dtype).reshape(-1, 1, 1, 1)


def gather_pixels(pixels: Tensor, row_indices: Tensor, column_indices: Tensor) -> Tensor:
    """Select `row_indices` (B, H') and `column_indices` (B, W') of `pixels` (B, C, H, W), giving (B, C, H', W')."""
    rows = pixels.gather(2, row_indices[:, None, :, None].expand(-1, pixels.shape[1], -1, pixels.shape[3]))
    return rows.gather(3, column_indices[:, None, None, :].expand(*rows.shape[:3], -1))


def apply_power_(values: Tensor, exponent: float | Tensor) -> Tensor:
    """Raise `values` to `exponent` in place. CPU `pow` rounds the tail of a tensor differently from the rest."""
    return values.log_().mul_(exponent).exp_()
