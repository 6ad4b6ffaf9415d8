"""Retrieval strips: the nearest gallery images of the same queries, for each method."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont, ImageOps

from reid.data.images import decode_image, encode_jpeg
from reid.data.shards import ImageReader
from reid.errors import UserError
from reid.report.document import Picture, PictureGrid
from reid.report.grouping import ResultSeries, SeedGroup, TestSet, select_series
from reid.storage.workspace import Workspace
from reid.visualization.contact_sheets import (
    CELL_PIXELS,
    MATCH_COLOR,
    MISMATCH_COLOR,
    Tile,
    render_contact_sheet,
)
from reid.weather.names import CLEAN

MAX_METHODS = 6
MAX_WEATHERS = 4
MOST_AFFECTED_QUERIES = 3
RANK_LABEL_PIXELS = 24

type IndexLoader = Callable[[str], pa.Table]


def build_strips(workspace: Workspace, test_set: TestSet) -> Iterator[PictureGrid]:
    """Yield a grid with one contact sheet per method, for each of up to MAX_WEATHERS weathers."""
    load_index = cache(partial(_load_index, workspace))
    for column in sorted(test_set.columns, key=lambda name: ":" in name)[:MAX_WEATHERS]:
        candidates = [series for series in test_set.primary_series if column in series.finished_groups]
        rows, omission_note = select_series(candidates, MAX_METHODS)
        if not rows:
            continue
        title, (query_indices, note) = f"Retrievals in {column}", _select_queries(rows, column)
        try:
            pictures = [
                Picture(
                    test_set.format_series_label(series),
                    {"jpg": _render_sheet(workspace, load_index, series.groups[column], query_indices)},
                )
                for series in rows
            ]
        except (FileNotFoundError, UserError):
            yield PictureGrid(title, [], "The workspace no longer has these images.")
        else:
            note += (
                " Green is the same vehicle and red another, for the first seed. Where all five are red, the last "
                "column has the nearest true match and its rank."
            )
            yield PictureGrid(title, pictures, note + omission_note)


def _load_index(workspace: Workspace, relative_path: str) -> pa.Table:
    return (workspace / relative_path).read_table(["identity", "shard", "position"])


def _select_queries(rows: list[ResultSeries], column: str) -> tuple[list[int], str]:
    """Return indices into the `QuerySet`, and a sentence on how they were selected."""
    query_count = int(rows[0].groups[column].queries.is_in_first_draw.sum())

    def sum_precision(members: list[ResultSeries], name: str) -> np.ndarray:
        return np.sum([series.groups[name].metrics.average_precision[:query_count] for series in members], axis=0)

    best_first = np.argsort(-sum_precision(rows, column), kind="stable")
    typical = list(dict.fromkeys(best_first[[query_count * quartile // 4 for quartile in (1, 2, 3)]].tolist()))
    note = "are at the quartiles of average precision, from easy to hard"
    compared = [series for series in rows if column != CLEAN and CLEAN in series.finished_groups]
    if not compared:
        return typical, f"The queries {note}."
    changes = sum_precision(compared, column) - sum_precision(compared, CLEAN)
    most_affected = [index for index in np.argsort(changes, kind="stable").tolist() if index not in typical]
    note = f"The first {len(typical)} queries {note}, and the rest lost the most in {column}."
    return typical + most_affected[:MOST_AFFECTED_QUERIES], note


def _render_sheet(workspace: Workspace, load_index: IndexLoader, group: SeedGroup, query_indices: list[int]) -> bytes:
    result = group.results[0]
    queries = result.query_file.read_table().take(group.queries.indices[query_indices]).to_pylist()
    query_images, gallery_images = (
        ImageReader(workspace / directory, load_index(index_path)) for directory, index_path in result.evaluation.images
    )
    identities = load_index(result.evaluation.index)["identity"]
    top_count, strips = len(queries[0]["nearest"]), []
    for query in queries:
        tiles = [Tile(decode_image(query_images[query["row"]]))]
        for row in query["nearest"]:
            if row >= 0:
                is_match = identities[row] == identities[query["row"]]
                tiles.append(Tile(decode_image(gallery_images[row]), MATCH_COLOR if is_match else MISMATCH_COLOR))
        if query["first_rank"] > top_count:
            tiles.append(_create_missed_match_tile(query, gallery_images))
        else:
            tiles.append(Tile(Image.new("RGB", (1, 1), "white")))  # Keeps all sheets equally wide.
        strips.append(tiles)
    headings = ["query", *(f"rank {rank}" for rank in range(1, top_count + 1)), "missed match"]
    return encode_jpeg(render_contact_sheet(strips, headings), quality=80)


def _create_missed_match_tile(query: dict[str, Any], gallery_images: ImageReader) -> Tile:
    """Return the nearest true match above its rank, or only the rank if the stored result has no `first_match`."""
    tile = Image.new("RGB", (CELL_PIXELS, CELL_PIXELS), "white")
    if "first_match" in query:
        size = (CELL_PIXELS, CELL_PIXELS - RANK_LABEL_PIXELS)
        tile.paste(ImageOps.pad(decode_image(gallery_images[query["first_match"]]), size, color="white"))
    center = (CELL_PIXELS // 2, CELL_PIXELS - RANK_LABEL_PIXELS // 2)
    ImageDraw.Draw(tile).text(center, f"rank {query['first_rank']:,}", "black", ImageFont.load_default(18), anchor="mm")
    return Tile(tile, MATCH_COLOR)
