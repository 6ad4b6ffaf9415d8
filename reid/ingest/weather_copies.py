"""Imports a copy of a dataset's source files, made by another tool, as that dataset's images in one weather."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from reid.data.dataset import Dataset
from reid.data.images import InvalidImageError
from reid.data.manifest import ImageAnnotation
from reid.data.records import CopyRecord
from reid.data.shards import INDEX_FILE_NAME
from reid.errors import UserError, format_truncated_list
from reid.ingest.file_listing import list_subdirectories
from reid.ingest.importer import create_dataset_directory
from reid.ingest.label_checks import get_file_order
from reid.ingest.scan import ScanResult, scan_images
from reid.ingest.shard_writer import BOX_COLUMNS, FRAME_SIZE_COLUMNS, store_images
from reid.storage.hashing import compute_fingerprint

_PNG_SIGNATURE = b"\x89PNG"


def import_weather_copy(dataset: Dataset, weather: str, source: Path, replace: bool = False) -> Dataset:
    """Store the files below `source` as the images of `dataset` in `weather`, and return the updated dataset.

    Files are matched by their paths in the clean source. Frames are cropped with the clean dataset's boxes.
    """
    name, workspace = dataset.record.name, dataset.workspace
    annotations = _restore_annotations(dataset)
    root = _find_copy_root(source, name, list(dict.fromkeys(annotation.name for annotation in annotations)))
    rows = sorted(range(len(annotations)), key=lambda row: get_file_order(annotations[row]))
    annotations = [annotations[row] for row in rows]
    splits = dataset.index["split"].take(rows).to_pylist()

    with create_dataset_directory(workspace, f"{name}-{weather.replace(':', '-')}") as directory:
        results = _reject_mismatched_frames(dataset, rows, scan_images(root, annotations))
        index = store_images(directory, root, annotations, splits, results, skip_bad=None).index.take(np.argsort(rows))
        if index["hash"].equals(dataset.index["hash"]):
            raise UserError(f"{root} holds the clean images of '{name}', not a copy in {weather}.")
        copy = CopyRecord(fingerprint=compute_fingerprint(index["hash"].to_pylist()), folder=directory.name)
        # The record is read again, because another process may have imported a copy in the meantime.
        record = Dataset.open(workspace, name).record
        if record.folder != dataset.record.folder:
            raise UserError(f"'{name}' was replaced while its copy was being read. Import the copy again.")
        if (existing := record.copies.get(weather)) and not replace:
            if existing.fingerprint != copy.fingerprint:
                raise UserError(f"'{name}' already has another {weather} copy. Add --replace to use this one.")
            directory.delete()
            return dataset
        (directory / INDEX_FILE_NAME).write_table(index)
        record = record.model_copy(update={"copies": record.copies | {weather: copy}})
        record.save(workspace.get_dataset_record_file(name))
    return Dataset(workspace, record)


def _restore_annotations(dataset: Dataset) -> list[ImageAnnotation]:
    """Return the annotation of each row of the dataset's index."""
    index = dataset.index
    names = [
        name for name in ("name", "identity", "camera", "track", "sequence", "frame") if name in index.column_names
    ]
    boxes: Iterable[tuple[int, ...]] = [()] * len(index)
    if "left" in index.column_names:
        boxes = zip(*index.select(BOX_COLUMNS).to_pydict().values(), strict=True)
    elif _has_unrecorded_boxes(dataset):
        raise UserError(
            f"'{dataset.record.name}' was cropped from frames, and its index has no boxes to crop the copy with. "
            "Import the clean dataset again with --replace, which records them and keeps its trials."
        )
    labels = zip(*index.select(names).to_pydict().values(), strict=True)
    return [
        ImageAnnotation(
            **dict(zip(names, values, strict=True)), box=(box[0], box[1], box[2], box[3]) if any(box) else None
        )
        for values, box in zip(labels, boxes, strict=True)
    ]


def _has_unrecorded_boxes(dataset: Dataset) -> bool:
    """The box columns are optional in format 1. Crops are stored as PNG, and may share a frame's name."""
    if dataset.record.source_format != "csv":
        return False
    names, images = dataset.index["name"].to_pylist(), dataset.open_images()
    is_converted = not names[0].lower().endswith(".png") and images[0].startswith(_PNG_SIGNATURE)
    return is_converted or len(set(names)) < len(names)


def _find_copy_root(source: Path, dataset_name: str, names: list[str]) -> Path:
    """Return the directory that has the files `names`: `source`, its parent if it is a file, or a subdirectory."""
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    directory = source.parent if source.is_file() else source
    for candidates in ([directory], list_subdirectories(directory)):
        roots = [root for root in candidates if any(os.path.isfile(root / name) for name in names[:1000])]
        if len(roots) > 1:
            raise UserError(f"The copy could be any of {format_truncated_list(map(str, roots))}. Give one directory.")
        if roots:
            return roots[0]
    raise UserError(
        f"{directory} has none of the files of '{dataset_name}', such as {names[0]}. A weather copy must have the "
        "directories and file names of the source from which the clean dataset was imported."
    )


def _reject_mismatched_frames(dataset: Dataset, rows: list[int], results: Iterable[ScanResult]) -> Iterator[ScanResult]:
    """Replace each crop whose frame differs in size from the clean frame with an error."""
    if "left" not in dataset.index.column_names:
        yield from results
        return
    sizes = zip(*dataset.index.select(FRAME_SIZE_COLUMNS).take(rows).to_pydict().values(), strict=True)
    for result, size in zip(results, sizes, strict=True):
        if isinstance(result, InvalidImageError) or result.frame_size == size:
            yield result
        else:
            yield InvalidImageError(
                "in a frame of {} x {}, but the clean one is {} x {}".format(*result.frame_size, *size)
            )
