"""Search among image files, and render the matches."""

import os

import numpy as np
from PIL import Image

from reid.data.images import InvalidImageError, decode_image, read_file
from reid.errors import UserError
from reid.inference.embedding_files import EmbeddingSource
from reid.inference.model import Model
from reid.inference.search import Matches, find_nearest
from reid.visualization.contact_sheets import Tile, render_contact_sheet

MAX_RENDERED_QUERIES = 32
MAX_RENDERED_MATCHES = 20


def search_files(
    model: Model,
    queries: EmbeddingSource,
    gallery: EmbeddingSource,
    top: int,
    max_distance: float | None,
    exclude_self: bool,
) -> Matches:
    """Like `Model.search`, holding one gallery block at a time. With `exclude_self`, no file matches itself."""
    candidate_count = top + 1 if exclude_self else top
    blocks, distance = gallery.iterate_blocks(), model.method.distance
    matches = find_nearest(queries.load_all(), blocks, len(gallery.paths), distance, candidate_count, model.device)
    is_rejected = matches.distances >= (np.inf if max_distance is None else max_distance)
    if exclude_self:
        for row, positions in enumerate(matches.positions.tolist()):
            query_file = os.path.abspath(queries.get_file(row))
            is_rejected[row] |= [os.path.abspath(gallery.get_file(position)) == query_file for position in positions]
    matches = matches.reject(is_rejected)
    return Matches(matches.positions[:, :top], matches.distances[:, :top])


def render_match_sheet(queries: EmbeddingSource, gallery: EmbeddingSource, matches: Matches) -> Image.Image:
    """Render the first queries, one per row, each followed by its matches."""
    rows = [
        [_load_tile(queries, row), *(_load_tile(gallery, position) for position in positions if position >= 0)]
        for row, positions in enumerate(matches.positions[:MAX_RENDERED_QUERIES, :MAX_RENDERED_MATCHES])
    ]
    return render_contact_sheet(rows, ["query", *(f"rank {rank}" for rank in range(1, max(map(len, rows))))])


def _load_tile(source: EmbeddingSource, index: int) -> Tile:
    file = source.get_file(index)
    try:
        return Tile(decode_image(read_file(str(file))))
    except InvalidImageError as error:
        raise UserError(f"Cannot draw {file}, which is {error}.") from None
