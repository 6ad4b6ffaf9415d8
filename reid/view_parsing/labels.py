"""Load images with view masks from Labelme files, PVEN's poly.json or the synthetic dataset."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from reid.data.dataset import Dataset
from reid.data.images import InvalidImageError, decode_image, encode_png, read_file
from reid.data.manifest import read_label_text
from reid.data.masks import BACK, FRONT, LEFT, RIGHT, TOP, VIEWS
from reid.data.shards import Shard
from reid.errors import UserError, format_truncated_list, format_unknown_name
from reid.ingest.file_listing import list_files_recursively
from reid.storage.hashing import compute_fingerprint

SIDE = 6  # Mask value of a vehicle side that is not labeled as left or right.
IGNORE_INDEX = 255  # Mask value of pixels that are excluded from the loss and the metrics.
MASK_VALUES = dict(zip(VIEWS, range(1, 6), strict=True)) | {"rear": BACK, "roof": TOP, "side": SIDE, "background": 0}
HOLDOUT_FRACTION = 0.2
MAX_DATASET_IMAGES = 10_000
MIN_IDENTITY_DIRECTORIES = 5  # With at least this many image directories, each one is treated as an identity.

type Polygon = tuple[int, np.ndarray]  # The mask value, and (N, 2) vertices as fractions of the width and height.
type AnnotatedFile = tuple[Path, list[Polygon]]


@dataclass(frozen=True)
class LabeledImage:
    identity: str
    load: Callable[[], tuple[Image.Image, bytes]]  # Returns the image and its PNG-encoded mask.


def load_dataset_examples(dataset: Dataset) -> tuple[list[LabeledImage], list[LabeledImage]]:
    """Return `(train_examples, holdout_examples)` of a `dataset` whose shards have a `mask` column."""
    images, index = dataset.open_images(), dataset.index

    @cache
    def read_masks(shard_name: str) -> list[bytes]:
        return Shard(dataset.directory / shard_name).read_column("mask")

    def load_example(row: int) -> tuple[Image.Image, bytes]:
        return decode_image(images[row]), read_masks(index["shard"][row].as_py())[index["position"][row].as_py()]

    def build_examples(rows: np.ndarray) -> list[LabeledImage]:
        return [
            LabeledImage(index["identity"][row].as_py(), partial(load_example, row))
            for row in rows[:MAX_DATASET_IMAGES].tolist()
        ]

    return build_examples(dataset.train_rows), build_examples(np.setdiff1d(np.arange(len(index)), dataset.train_rows))


def load_file_examples(
    source: Path, image_root: Path | None, class_names: Sequence[str]
) -> tuple[list[LabeledImage], list[LabeledImage]]:
    """Return `(train_examples, holdout_examples)`, with `HOLDOUT_FRACTION` of the identities held out.

    Args:
        source: A directory of Labelme files, or PVEN's poly.json.
        image_root: The directory that PVEN's image names are relative to. Defaults to the parent of `source`.
        class_names: The view name of each PVEN class, starting from class 1.
    """
    is_labelme = source.is_dir()
    annotations = list(
        _read_labelme(source) if is_labelme else _read_pven(source, image_root or source.parent, class_names)
    )
    if missing_files := [str(file) for file, _ in annotations if not file.is_file()]:
        hint = "" if is_labelme else " Pass the dataset's directory with --images."
        raise UserError(
            f"{len(missing_files):,} labeled images are missing: {format_truncated_list(missing_files, 3)}.{hint}"
        )
    use_directory = len({file.parent for file, _ in annotations}) >= MIN_IDENTITY_DIRECTORIES
    examples = [
        LabeledImage(_infer_identity(file, use_directory), partial(_load_and_rasterize, file, polygons))
        for file, polygons in annotations
    ]
    identities = sorted({example.identity for example in examples}, key=compute_fingerprint)
    if len(identities) < 2:
        raise UserError(
            f"{source} labels {len(identities)} vehicles, but at least 2 are required: one for training and one for "
            "the holdout set."
        )
    holdout_identities = set(identities[: max(1, round(HOLDOUT_FRACTION * len(identities)))])
    return (
        [example for example in examples if example.identity not in holdout_identities],
        [example for example in examples if example.identity in holdout_identities],
    )


def _infer_identity(file: Path, use_directory: bool) -> str:
    """Use the numeric prefix of the file name if it has one, otherwise the directory name or the file name."""
    if numeric_prefix := re.match(r"(\d+)_", file.name):
        return numeric_prefix[1]
    return file.parent.name if use_directory else file.name


@contextmanager
def _parse_json(file: Path, format_name: str) -> Iterator[Any]:
    """Yield the content of `file`, and convert structure errors in the `with` block to `UserError`."""
    try:
        yield json.loads(read_label_text(file))
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{file} is not {format_name}: {cause}.") from None


def _get_mask_value(label: str, file: Path) -> int:
    if (name := label.strip().lower()) not in MASK_VALUES:
        raise UserError(f"{file}: " + format_unknown_name("view", label, MASK_VALUES))
    return MASK_VALUES[name]


def _read_labelme(directory: Path) -> Iterator[AnnotatedFile]:
    for file in (directory / name for name in list_files_recursively(directory) if name.lower().endswith(".json")):
        with _parse_json(file, "a Labelme file") as content:
            inverse_size, polygons = (1 / content["imageWidth"], 1 / content["imageHeight"]), []
            for shape in content["shapes"]:
                if (shape_type := shape.get("shape_type") or "polygon") != "polygon":
                    raise UserError(f"{file} has shape_type={shape_type!r}, but only polygons are supported.")
                vertices = np.reshape(shape["points"], (-1, 2)) * inverse_size
                polygons.append((_get_mask_value(str(shape["label"]), file), vertices))
            image_file = file.parent / PureWindowsPath(content["imagePath"]).as_posix()
        yield image_file, polygons


def _read_pven(file: Path, image_root: Path, class_names: Sequence[str]) -> Iterator[AnnotatedFile]:
    mask_values = dict(enumerate([0, *(_get_mask_value(name, file) for name in class_names)]))
    with _parse_json(file, "PVEN's poly.json (for Labelme, pass the directory)") as content:
        for entry in content:
            if unknown_classes := set(entry["classes"]) - mask_values.keys():
                raise UserError(
                    f"{file} has the class {min(unknown_classes)}, but --classes names only 1 to {len(class_names)}."
                )
            polygons = [
                (mask_values[class_index], np.reshape(vertices, (-1, 2)))
                for class_index, vertices in zip(entry["classes"], entry["polys"], strict=True)
            ]
            yield image_root / entry["image_name"], polygons


def _load_and_rasterize(file: Path, polygons: list[Polygon]) -> tuple[Image.Image, bytes]:
    try:
        image = decode_image(read_file(str(file)))
    except InvalidImageError as error:
        raise UserError(f"{file}: {error}.") from None
    mask = Image.new("L", image.size)
    for mask_value, vertices in polygons:
        if len(vertices) > 2:
            ImageDraw.Draw(mask).polygon((vertices * image.size).ravel().tolist(), mask_value)
    return image, encode_png(Image.fromarray(split_sides(np.array(mask))))


def split_sides(mask: np.ndarray) -> np.ndarray:
    """Replace `SIDE` in the (H, W) `mask` with `LEFT` or `RIGHT`, or with `IGNORE_INDEX` if the heading is unknown.

    The sign of the cross product between the heading (roof to front) and the offset from roof to side decides.
    """
    centroids = {value: np.argwhere(mask == value).mean(0)[::-1] for value in np.unique(mask).tolist()}
    if SIDE not in centroids:
        return mask
    side_value = IGNORE_INDEX
    if TOP in centroids and (FRONT in centroids or BACK in centroids):
        heading = centroids[FRONT] - centroids[TOP] if FRONT in centroids else centroids[TOP] - centroids[BACK]
        offset = centroids[SIDE] - centroids[TOP]
        side_value = RIGHT if heading[0] * offset[1] - heading[1] * offset[0] > 0 else LEFT
    return np.where(mask == SIDE, np.uint8(side_value), mask)
