"""Validates a manifest and stores it as a dataset. A failed import leaves the workspace unchanged."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reid.data.dataset import ATTRIBUTES_FILE_NAME, PROTOCOLS_FILE_NAME, Dataset, build_protocol_table
from reid.data.holdout import find_identical_rows
from reid.data.images import InvalidImageError
from reid.data.manifest import DatasetManifest, ImageAnnotation, SplitManifest
from reid.data.protocol import QueryGallerySplit, RetrievalProtocol, sample_protocol, select_exclusion_rule
from reid.data.records import LABEL_COLUMNS, DatasetRecord, build_split_record, build_training_fields
from reid.data.shards import INDEX_FILE_NAME, ImageReader
from reid.errors import UserError, format_truncated_list
from reid.ingest.attributes import build_attribute_table
from reid.ingest.file_listing import escape_surrogates
from reid.ingest.label_checks import (
    find_label_warnings,
    get_file_order,
    validate_manifest,
    validate_splits_have_matches,
)
from reid.ingest.scan import ImageScanner, ScannedImage, ScanResult, scan_images
from reid.ingest.shard_writer import FRAME_SIZE_COLUMNS, store_images
from reid.ingest.splits import add_holdout_split, list_partitions
from reid.storage.hashing import generate_token
from reid.storage.paths import StoragePath
from reid.storage.workspace import Workspace
from reid.utils.config import validate_name

DEFAULT_HOLDOUT = 0.2


class _StoredManifest(NamedTuple):
    index: pa.Table
    rows: dict[ImageAnnotation, int]  # In row order. Unusable images have no entry.
    failures: dict[str, str]

    def get_rows(self, annotations: Iterable[ImageAnnotation]) -> np.ndarray:
        """Return the sorted distinct rows of those `annotations` that were stored."""
        rows = np.unique(np.fromiter((self.rows.get(annotation, -1) for annotation in annotations), np.int64))
        return rows[rows >= 0]


def import_dataset(
    workspace: Workspace,
    name: str,
    manifest: DatasetManifest,
    source_format: str,
    *,
    holdout: float | None = None,
    skip_bad: bool = False,
    drop_overlap: bool = False,
    replace: bool = False,
    scanner: ImageScanner = scan_images,
) -> Dataset:
    """Store `manifest` in `workspace` as the dataset `name`, and return it.

    Args:
        workspace: Receives the dataset.
        name: The dataset's name. Importing the same content under it again only adds new attributes.
        manifest: The labels, from a reader.
        source_format: The reader's name.
        holdout: The fraction or count of training identities to make a test split from. If None, DEFAULT_HOLDOUT is
            used for a source that defines no splits.
        skip_bad: Omit unusable images and record them, instead of raising `UserError`.
        drop_overlap: Omit training images that are byte-identical to scored ones, instead of raising `UserError`.
        replace: Allow `name` to exist with other content.
        scanner: Produces the image of each annotation.
    """
    validate_name(name)
    validate_manifest(manifest)
    if holdout is None and manifest.is_unsplit:
        holdout = DEFAULT_HOLDOUT
    with _use_system_allocator(), create_dataset_directory(workspace, name) as directory:
        if holdout is None:
            stored = _store_manifest(directory, manifest, scanner, skip_bad)
        else:
            manifest, stored = _store_with_holdout(directory, manifest, holdout, scanner, skip_bad)
        record = _write_tables(directory, name, source_format, manifest, stored)
        del stored
        dataset = Dataset(workspace, record)
        if drop_overlap:
            dataset = dataset.without_overlap()
        dataset.validate_no_overlap("Correct the labels, or add --drop-overlap to drop these images.")

        existing = _load_existing_record(workspace, name, replace)
        if existing and not replace:
            existing_dataset = _merge_into_existing(dataset, Dataset.open(workspace, name))
            directory.delete()
            return existing_dataset
        record = _inherit_weather_copies(dataset.record, existing) if existing else dataset.record
        workspace.ensure_initialized()
        record.save(workspace.get_dataset_record_file(name))
    return Dataset(workspace, record)


def drop_stored_overlap(workspace: Workspace, name: str) -> Dataset:
    """Apply `Dataset.without_overlap` to the stored dataset `name`. Only its record changes."""
    dataset = Dataset.open(workspace, name).without_overlap()
    dataset.record.save(workspace.get_dataset_record_file(name))
    return dataset


def _store_manifest(
    directory: StoragePath, manifest: DatasetManifest, scanner: ImageScanner, skip_bad: bool
) -> _StoredManifest:
    partitions = list_partitions(manifest)
    split_by_identity = {entry.identity: split for split, entries in partitions.items() for entry in entries}
    annotations = sorted(
        dict.fromkeys(entry for entries in partitions.values() for entry in entries), key=get_file_order
    )
    splits = [split_by_identity[annotation.identity] for annotation in annotations]
    results = scanner(manifest.root, annotations)
    index, annotation_indices, failures = store_images(directory, manifest.root, annotations, splits, results, skip_bad)
    keys = [key for key in ("identity", "camera", "track", "hash", "frame", "name") if key in index.column_names]
    order = pc.sort_indices(index, [(key, "ascending") for key in keys]).to_numpy()
    for column_index, column_name in enumerate(index.column_names):  # Sorting all at once would double the memory.
        index = index.set_column(column_index, column_name, index[column_name].take(order))
    rows = {annotations[annotation_index]: row for row, annotation_index in enumerate(annotation_indices[order])}
    return _StoredManifest(index, rows, failures)


def _store_with_holdout(
    directory: StoragePath, manifest: DatasetManifest, amount: float, scanner: ImageScanner, skip_bad: bool
) -> tuple[DatasetManifest, _StoredManifest]:
    """Hold out by identity names, then select again by image hashes if an image is on both sides.

    Shards are separated by split, and hashes are known only after the scan. Selecting first lets an import with no
    such duplicates stream each image into its final shard.
    """
    split_manifest = add_holdout_split(manifest, amount)
    stored = _store_manifest(directory, split_manifest, scanner, skip_bad)
    train_rows, test_rows = (np.flatnonzero(pc.equal(stored.index["split"], split)) for split in ("train", "test"))
    if not len(find_identical_rows(stored.index, train_rows, test_rows)):
        return split_manifest, stored
    split_manifest = add_holdout_split(manifest, amount, stored.index.take(np.union1d(train_rows, test_rows)))
    restored = _store_manifest(directory, split_manifest, partial(_read_stored_images, directory, stored), True)
    for shard_name in set(stored.index["shard"].unique().to_pylist()) - set(restored.index["shard"].to_pylist()):
        (directory / shard_name).delete()
    return split_manifest, restored._replace(failures=stored.failures)


def _read_stored_images(
    directory: StoragePath, stored: _StoredManifest, _root: Path, annotations: Sequence[ImageAnnotation]
) -> Iterator[ScanResult]:
    images = ImageReader(directory, stored.index)
    for annotation in annotations:
        if (row := stored.rows.get(annotation)) is None:
            yield InvalidImageError("skipped")
            continue
        (values,) = stored.index.slice(row, 1).to_pylist()
        frame_width, frame_height = (values.get(column, 0) for column in FRAME_SIZE_COLUMNS)
        properties = (values[column] for column in ("hash", "width", "height", "brightness"))
        yield ScannedImage(images[row], *properties)._replace(frame_size=(frame_width, frame_height))


def _write_tables(
    directory: StoragePath, name: str, source_format: str, manifest: DatasetManifest, stored: _StoredManifest
) -> DatasetRecord:
    """Write the index, the protocols and the attributes, and return the unsaved record that refers to them."""
    index, train_rows = stored.index, stored.get_rows(manifest.train)
    protocols = {
        split_name: _build_protocol(stored, split_name, split, manifest.min_frame_gap)
        for split_name, split in manifest.splits.items()
    }
    record = DatasetRecord(
        name=name,
        source_format=source_format,
        folder=directory.name,
        **build_training_fields(index, train_rows),
        splits={
            split_name: build_split_record(index, protocol, train_rows, manifest.splits[split_name].is_validation)
            for split_name, protocol in protocols.items()
        },
        published=manifest.published_counts,
        skipped=stored.failures,
        notes=[*map(escape_surrogates, manifest.notes), *find_label_warnings(index)],
        official_splits=manifest.is_benchmark,
        min_frame_gap=manifest.min_frame_gap,
    )
    validate_splits_have_matches(record)
    (directory / INDEX_FILE_NAME).write_table(index)
    (directory / PROTOCOLS_FILE_NAME).write_table(build_protocol_table(protocols))
    attributes = build_attribute_table(manifest.attribute_names, [annotation.attributes for annotation in stored.rows])
    if attributes.num_columns:
        (directory / ATTRIBUTES_FILE_NAME).write_table(attributes)
    return record


def _build_protocol(stored: _StoredManifest, name: str, split: SplitManifest, min_frame_gap: int) -> RetrievalProtocol:
    if len(pool_rows := stored.get_rows(split.pool)):
        protocol = sample_protocol(stored.index, pool_rows, split.draw_count, min_frame_gap)
    else:
        draw = QueryGallerySplit(stored.get_rows(split.query), stored.get_rows(split.gallery))
        rule = select_exclusion_rule(stored.index.take(np.concatenate(draw)), min_frame_gap)
        protocol = RetrievalProtocol([draw], rule, min_frame_gap)
    if not all(len(rows) for rows in protocol.draws[0]):
        hint = f", {min_frame_gap:,} or more frames apart. Lower --min-frame-gap" if min_frame_gap else ""
        raise UserError(f"The split '{name}' needs at least one query and one gallery image of a vehicle{hint}.")
    return protocol


def _load_existing_record(workspace: Workspace, name: str, replace: bool) -> DatasetRecord | None:
    try:
        return DatasetRecord.load(workspace.get_dataset_record_file(name))
    except UserError:
        if replace:  # Replacing is how a damaged record is repaired.
            return None
        raise


def _merge_into_existing(dataset: Dataset, existing: Dataset) -> Dataset:
    """Add the new attribute columns of `dataset` to `existing`. Raises `UserError` if anything else differs."""
    name = existing.record.name
    if existing.record.fingerprint != dataset.record.fingerprint:
        raise UserError(
            f"The dataset '{name}' exists with other content. Choose another name, or add --replace: finished "
            "results stay as they are, and sweeps then train on the new content."
        )
    columns = {column: existing.attributes[column] for column in existing.attributes.column_names}
    has_same_rows = existing.index.select(LABEL_COLUMNS).equals(dataset.index.select(LABEL_COLUMNS))
    changed = [
        column
        for column in dataset.attributes.column_names
        if not has_same_rows
        or not columns.setdefault(column, dataset.attributes[column]).equals(dataset.attributes[column])
    ]
    if changed:
        raise UserError(
            f"The dataset '{name}' exists with other values for the attributes {format_truncated_list(changed)}. "
            "Add --replace to use the new ones: only methods that read them train again."
        )
    if len(columns) > existing.attributes.num_columns:
        (existing.directory / ATTRIBUTES_FILE_NAME).write_table(pa.table(columns))
    return Dataset(existing.workspace, existing.record)


def _inherit_weather_copies(record: DatasetRecord, replaced: DatasetRecord) -> DatasetRecord:
    if replaced.fingerprint == record.fingerprint or not replaced.copies:
        return record.model_copy(update={"copies": replaced.copies})
    note = (
        f"The weather copies ({format_truncated_list(replaced.copies)}) belonged to the replaced images. "
        "Import the copies again."
    )
    return record.model_copy(update={"notes": [*record.notes, note]})


@contextmanager
def _use_system_allocator() -> Iterator[None]:
    """Arrow's default allocator keeps freed memory, which Python's objects then cannot reuse."""
    default_pool = pa.default_memory_pool()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.set_memory_pool(default_pool)


@contextmanager
def create_dataset_directory(workspace: Workspace, prefix: str) -> Iterator[StoragePath]:
    """Yield a unique directory, which is deleted on failure. It is invisible until a record refers to it."""
    directory = workspace.datasets_directory / f"{prefix}.{generate_token()}"
    parents = [] if directory.is_remote else directory.get_local_path().parents
    new_parents = [parent for parent in parents if not parent.exists()]
    try:
        yield directory
    except BaseException:
        directory.delete()
        for parent in new_parents:
            with suppress(OSError):
                parent.rmdir()
        raise
