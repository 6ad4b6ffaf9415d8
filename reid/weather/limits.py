"""The largest images that weather is generated for, which keeps a process under 2 GiB."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from reid.errors import UserError

MAX_PIXEL_COUNT = 12_500_000  # Includes 4032 x 3024.
MAX_LIME_PIXEL_COUNT = 2_500_000  # LIME's solver holds about 20 float64 maps.
MAX_SIDE = 8000


def validate_image_sizes(sizes: ArrayLike, use_lime: bool, names: Sequence[str] = ()) -> None:
    """Raise `UserError` if any (height, width) in `sizes` exceeds the limits. `names` identify the images."""
    max_pixel_count = MAX_LIME_PIXEL_COUNT if use_lime else MAX_PIXEL_COUNT
    heights, widths = np.reshape(sizes, (-1, 2)).astype(np.int64).T
    is_oversized = (heights * widths > max_pixel_count) | (np.maximum(heights, widths) > MAX_SIDE)
    if is_oversized.any():
        index = int(is_oversized.argmax())
        height, width, subject = heights[index], widths[index], names[index] if len(names) else "An image"
        scope = "weather with illumination=lime" if use_lime else "weather"
        raise UserError(
            f"{subject} is {width} x {height}, past the limit for {scope} of {max_pixel_count:,} pixels and "
            f"{MAX_SIDE:,} per side. Crop or downscale it."
        )
