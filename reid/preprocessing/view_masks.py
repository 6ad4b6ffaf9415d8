"""The masks that a view parser predicts: as PNG files, and as a contact sheet."""

from collections.abc import Sequence
from itertools import batched

import numpy as np
from PIL import Image

from reid.data.batches import load_resized_batches
from reid.data.images import encode_png
from reid.data.masks import VIEW_COLORS, VIEWS
from reid.data.shards import ImageSource
from reid.models.view_parser import ViewParser
from reid.runtime.device import Device
from reid.utils.logging import track_progress
from reid.visualization.contact_sheets import Tile, render_contact_sheet

BATCH_SIZE = 32
OVERLAY_OPACITY = 0.55


def predict_masks(parser: ViewParser, images: ImageSource, count: int, device: Device) -> list[bytes]:
    """Return a PNG of view labels for each of the first `count` images."""
    masks = []
    with track_progress("Parsing views", count) as advance, device.autocast():
        for pixels in load_resized_batches(images, range(count), BATCH_SIZE, parser.size, "bilinear", device):
            masks += [encode_png(Image.fromarray(labels)) for labels in parser.predict_labels(pixels).cpu().numpy()]
            advance(len(pixels))
    return masks


def render_mask_overlays(pairs: Sequence[tuple[Image.Image, Image.Image]]) -> Image.Image:
    """Draw each image of the (image, mask) `pairs` beside its mask overlay, below a legend of the view colors."""
    tiles = []
    for image, mask in pairs:
        labels = np.array(mask.resize(image.size, Image.Resampling.NEAREST))
        labels[labels > len(VIEWS)] = 0
        colors = Image.fromarray(np.array(VIEW_COLORS, np.uint8)[labels])
        tiles += [Tile(image), Tile(Image.blend(image, colors, OVERLAY_OPACITY))]
    legend = [Tile(Image.new("RGB", (8, 1), color)) for color in VIEW_COLORS]
    return render_contact_sheet([legend, *batched(tiles, len(legend))], ["background", *VIEWS])
