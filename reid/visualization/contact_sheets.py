"""Contact sheets: grids of thumbnails with optional borders and column headings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont, ImageOps

from reid.data.images import decode_image
from reid.data.shards import ImageSource

CELL_PIXELS = 128
GAP_PIXELS = 6
BORDER_PIXELS = 4
HEADING_PIXELS = 22
MATCH_COLOR, MISMATCH_COLOR = "#1a9850", "#d73027"


class Tile(NamedTuple):
    image: Image.Image
    border: str | None = None  # A color.


def select_evenly_spaced(total: int, count: int) -> list[int]:
    """Return up to `count` distinct, evenly spaced indices from 0 to `total - 1`."""
    return np.unique(np.linspace(0, total - 1, count).astype(int)).tolist()


def render_contact_sheet(rows: Sequence[Sequence[Tile]], headings: Sequence[str] = ()) -> Image.Image:
    """Render `rows` of tiles, each scaled to fit a square cell, below one of `headings` for each column."""
    top, pitch = HEADING_PIXELS if headings else GAP_PIXELS, CELL_PIXELS + GAP_PIXELS
    sheet = Image.new("RGB", (GAP_PIXELS + pitch * max(map(len, rows)), top + pitch * len(rows)), "white")
    canvas, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for column, heading in enumerate(headings):
        canvas.text(
            (GAP_PIXELS + pitch * column + CELL_PIXELS // 2, HEADING_PIXELS // 2), heading, "black", font, anchor="mm"
        )
    for row, tiles in enumerate(rows):
        for column, (image, border) in enumerate(tiles):
            side = CELL_PIXELS - 2 * BORDER_PIXELS if border else CELL_PIXELS
            scale = side / max(image.size)
            thumbnail = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
            bordered = ImageOps.expand(thumbnail, BORDER_PIXELS, border) if border else thumbnail
            left = GAP_PIXELS + pitch * column + (CELL_PIXELS - bordered.width) // 2
            sheet.paste(bordered, (left, top + pitch * row + (CELL_PIXELS - bordered.height) // 2))
    return sheet


def render_retrieval_sheet(
    rows: Sequence[int],
    nearest: Sequence[Sequence[int]],
    queries: ImageSource,
    gallery: ImageSource,
    identities: pa.ChunkedArray,
) -> Image.Image:
    """Render each query beside its nearest gallery images, with a green border for a true match and red otherwise.

    Args:
        rows: The queries, as rows of the dataset index.
        nearest: For each query, the rows of its nearest gallery images in rank order, padded with -1.
        queries: The source of the query images.
        gallery: The source of the gallery images.
        identities: The `identity` column of the dataset index.
    """
    strips = []
    for row, neighbors in zip(rows, nearest, strict=True):
        tiles = [
            Tile(
                decode_image(gallery[neighbor]),
                MATCH_COLOR if identities[neighbor] == identities[row] else MISMATCH_COLOR,
            )
            for neighbor in neighbors
            if neighbor >= 0
        ]
        strips.append([Tile(decode_image(queries[row])), *tiles])
    return render_contact_sheet(strips, ["query", *(f"rank {rank + 1}" for rank in range(len(nearest[0])))])
