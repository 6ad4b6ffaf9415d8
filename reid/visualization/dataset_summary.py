"""Summary statistics and a sample sheet of a dataset."""

from itertools import batched
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from reid.data.dataset import Dataset
from reid.data.images import BRIGHTNESS_CLASSES, decode_image
from reid.data.protocol import encode_labels
from reid.visualization.contact_sheets import Tile, render_contact_sheet, select_evenly_spaced

SHEET_ROWS = 8
SHEET_COLUMNS = 8
MAX_LISTED_VALUES = 12


def compute_dataset_statistics(dataset: Dataset) -> dict[str, Any]:
    """Return the counts, size ranges and attribute summaries that `reid data show --json` prints."""
    index, attributes = dataset.index, dataset.attributes
    brightness = np.bincount(index["brightness"].to_numpy(), minlength=len(BRIGHTNESS_CLASSES))
    return {
        "images": len(index),
        "cameras": len(set(index["camera"].unique().to_pylist()) - {""}),
        **{
            side: {name: round(value) for name, value in _compute_range(index[side]).items()}
            for side in ("width", "height")
        },
        "brightness": dict(zip(BRIGHTNESS_CLASSES, brightness.tolist(), strict=True)),
        "attributes": {name: _summarize_attribute(attributes[name]) for name in attributes.column_names},
    }


def _compute_range(column: pa.ChunkedArray) -> dict[str, float]:
    percentiles = np.percentile(column.drop_null().to_numpy(), [0, 50, 100])
    return dict(zip(("min", "median", "max"), percentiles.tolist(), strict=True))


def _summarize_attribute(column: pa.ChunkedArray) -> dict[str, Any]:
    """Return the range of a numeric `column`, or the counts of the most frequent values of a text one."""
    counts = {entry["values"]: entry["counts"] for entry in pc.value_counts(column.drop_null()).to_pylist()}
    summary = {"distinct": len(counts), "missing": column.null_count}
    if pa.types.is_floating(column.type):
        return {"type": "number", **summary, **_compute_range(column)}
    most_frequent = sorted(counts, key=lambda value: (-counts[value], value))[:MAX_LISTED_VALUES]
    return {"type": "text", **summary, "counts": {value: counts[value] for value in most_frequent}}


def format_attribute_summary(summary: dict[str, Any]) -> str:
    """Return one line for an entry of the `attributes` that `compute_dataset_statistics` returns."""
    if summary["type"] == "number":
        parts = ["{min:g} to {max:g}, median {median:g}".format(**summary)]
    else:
        parts = [f"{' '.join(value.split())[:40]} ({count:,})" for value, count in summary["counts"].items()]
        if unlisted_count := summary["distinct"] - len(summary["counts"]):
            parts.append(f"{unlisted_count:,} more values")
    if summary["missing"]:
        parts.append(f"{summary['missing']:,} missing")
    return ", ".join(parts)


def render_sample_sheet(dataset: Dataset) -> Image.Image:
    """Render evenly spaced identities of `dataset`, each with several of its images side by side."""
    identities, images = encode_labels(dataset.index["identity"]), dataset.open_images()
    images_per_identity = min(SHEET_COLUMNS, int(np.median(np.bincount(identities))))
    identities_per_row = SHEET_COLUMNS // images_per_identity
    blank_tile = Tile(Image.new("RGB", (1, 1), "white"))
    tiles = []
    for identity in select_evenly_spaced(identities.max() + 1, SHEET_ROWS * identities_per_row):
        rows = np.flatnonzero(identities == identity)[:images_per_identity].tolist()
        tiles += [Tile(decode_image(images[row])) for row in rows] + [blank_tile] * (images_per_identity - len(rows))
    return render_contact_sheet(list(batched(tiles, images_per_identity * identities_per_row)))
