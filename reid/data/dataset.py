"""An imported dataset: its index, attributes, protocols and images."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reid.data.holdout import find_identical_rows, select_holdout_identities
from reid.data.protocol import QueryGallerySplit, RetrievalProtocol, sample_protocol
from reid.data.records import DatasetRecord, build_split_record, build_training_fields, compute_rows_fingerprint
from reid.data.shards import INDEX_FILE_NAME, ImageReader
from reid.errors import UserError, format_truncated_list, format_unknown_name
from reid.storage.hashing import compute_fingerprint
from reid.storage.paths import StoragePath
from reid.storage.workspace import Workspace

SYNTHETIC = "synthetic"
VALIDATION_SPLIT = "validation"  # Created by the `validation` setting.
HOLDOUT_SPLIT = "holdout"  # Created by `--holdout` for a source that has a training split only.
ATTRIBUTES_FILE_NAME = "attributes.parquet"
PROTOCOLS_FILE_NAME = "protocols.parquet"


class DatasetNotFoundError(UserError):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


def list_datasets(workspace: Workspace) -> list[DatasetRecord]:
    files = [file for file in workspace.datasets_directory.list_directory() if file.name.endswith(".json")]
    return [record for file in files if (record := DatasetRecord.load(file))]


def read_attributes(directory: StoragePath) -> pa.Table:
    """Return the attribute table in a dataset's `directory`, or a table with no columns if there is none."""
    file = directory / ATTRIBUTES_FILE_NAME
    return file.read_table() if file.exists() else pa.table({})


class Dataset:
    """A view of a stored dataset. A "row" is a row of `index`, whose order depends only on images and labels."""

    def __init__(self, workspace: Workspace, record: DatasetRecord) -> None:
        self.workspace = workspace
        self.record = record
        self.directory = workspace.datasets_directory / record.folder
        self._validation_protocol: RetrievalProtocol | None = None

    @classmethod
    def open(cls, workspace: Workspace, name: str) -> Self:
        """Open the dataset `name`. Raises `DatasetNotFoundError` if it has not been imported."""
        record = DatasetRecord.load(workspace.get_dataset_record_file(name))
        if record is None:
            names = format_truncated_list(record.name for record in list_datasets(workspace)) or "none"
            raise DatasetNotFoundError(
                name,
                f"The dataset '{name}' is not in {workspace} (it has: {names}). Import it with "
                f"`reid data import SOURCE --name {name}`.",
            )
        dataset = cls(workspace, record)
        if any(split.overlap is None for split in record.splits.values()):  # The field is optional in format 1.
            dataset._count_overlap()
        return dataset

    @property
    def label(self) -> str:
        """The name that users write. The built-in dataset is stored under a different name for each size."""
        return SYNTHETIC if self.record.source_format == SYNTHETIC else self.record.name

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached tables, which workers read from the workspace."""
        cached = ("index", "attributes", "_stored_protocols")
        return {key: value for key, value in vars(self).items() if key not in cached}

    @cached_property
    def index(self) -> pa.Table:
        """One row per image. docs/formats.md lists the columns."""
        return (self.directory / INDEX_FILE_NAME).read_table()

    @cached_property
    def attributes(self) -> pa.Table:
        """Further columns, row for row with `index`. Each is string or float64, and null where a value is missing."""
        return read_attributes(self.directory)

    @cached_property
    def _stored_protocols(self) -> pa.Table:
        return (self.directory / PROTOCOLS_FILE_NAME).read_table()

    @property
    def train_rows(self) -> np.ndarray:
        rows = self._filter_dropped(np.flatnonzero(pc.equal(self.index["split"], "train").to_numpy()))
        return np.setdiff1d(rows, self._validation_protocol.rows) if self._validation_protocol else rows

    def compute_digests(self, rows: np.ndarray) -> np.ndarray:
        """Return the first 64 bits of the image hash of each of `rows`, as uint64."""
        return np.array([int(digest[:16], 16) for digest in self.index["hash"].take(rows).to_pylist()], "<u8")

    def compute_training_digests(self) -> np.ndarray:
        return self.compute_digests(self.train_rows)

    def list_attribute_values(self, name: str) -> list[Any]:
        """Return the sorted distinct values of the attribute `name`, over all splits."""
        return sorted(self._get_attribute(name).drop_null().unique().to_pylist())

    def encode_attribute(self, name: str) -> np.ndarray:
        """Return the attribute `name` for every row of `index`.

        Numbers are float32, with NaN for a missing value. Text is int64 indices into `list_attribute_values(name)`,
        with -1 for a missing value.
        """
        column = self._get_attribute(name)
        if pa.types.is_floating(column.type):
            return column.to_numpy().astype(np.float32)
        values = pa.array(self.list_attribute_values(name), column.type)
        return pc.index_in(column, values).fill_null(-1).to_numpy().astype(np.int64)

    def compute_attribute_fingerprint(self, names: Iterable[str]) -> str:
        """Return a fingerprint of the encoded attributes `names` on the training rows, and of their text values."""
        encoded = {name: self.encode_attribute(name) for name in sorted(names)}
        values = {name: self.list_attribute_values(name) for name, codes in encoded.items() if codes.dtype == np.int64}
        rows_fingerprint = compute_rows_fingerprint(pa.table(encoded), self.train_rows, list(encoded))
        return compute_fingerprint(list(encoded), values, rows_fingerprint)

    def _get_attribute(self, name: str) -> pa.ChunkedArray:
        names = self.attributes.column_names
        if not names:
            raise UserError(f"The dataset '{self.label}' has no attribute '{name}', nor any other.")
        if name not in names:
            raise UserError(f"Dataset '{self.label}': {format_unknown_name('attribute', name, names)}")
        return self.attributes[name]

    def open_images(self) -> ImageReader:
        return ImageReader(self.directory, self.index)

    def open_weather_copy(self, weather: str) -> ImageReader:
        directory = self.workspace.datasets_directory / self.record.copies[weather].folder
        return ImageReader(directory, (directory / INDEX_FILE_NAME).read_table())

    def get_protocol(self, split: str) -> RetrievalProtocol:
        if split == VALIDATION_SPLIT and self._validation_protocol:
            return self._validation_protocol
        stored = self._stored_protocols.filter(pc.field("split") == split)
        columns = (stored[role].combine_chunks() for role in QueryGallerySplit._fields)
        draws = [
            QueryGallerySplit(*(self._filter_dropped(rows.values.to_numpy()) for rows in draw))
            for draw in zip(*columns, strict=True)
        ]
        return RetrievalProtocol(draws, self.record.splits[split].rule, self.record.min_frame_gap)

    def with_validation(self, amount: float) -> Self:
        """Return a view in which a fraction (or a count) `amount` of the training identities is VALIDATION_SPLIT."""
        rows, min_frame_gap = self.train_rows, self.record.min_frame_gap
        images = self.index.take(rows)
        identities = pa.array(list(select_holdout_identities(images, amount, min_frame_gap)))
        holdout_rows = rows[pc.is_in(images["identity"], identities).to_numpy()]
        dataset = self._copy_with()
        dataset._validation_protocol = protocol = sample_protocol(self.index, holdout_rows, 1, min_frame_gap)
        train_rows = dataset.train_rows
        splits = self.record.splits | {VALIDATION_SPLIT: build_split_record(self.index, protocol, train_rows, True)}
        return dataset._copy_with(splits=splits, **build_training_fields(self.index, train_rows))

    def find_overlap(self, include_official_splits: bool = True) -> np.ndarray:
        """Return the training rows that are byte-identical to a validation or test image, and the validation rows
        that are byte-identical to a test image."""
        is_benchmark = self.record.official_splits or bool(self.record.published)
        empty = np.empty(0, np.int64)
        validation_rows = test_rows = empty
        for name, split in self.record.splits.items():
            if is_benchmark and name != HOLDOUT_SPLIT and not include_official_splits:
                continue
            if split.validation:
                validation_rows = np.union1d(validation_rows, self.get_protocol(name).rows)
            else:
                test_rows = np.union1d(test_rows, self.get_protocol(name).rows)
        return np.union1d(
            find_identical_rows(self.index, self.train_rows, np.union1d(validation_rows, test_rows)),
            find_identical_rows(self.index, validation_rows, test_rows),
        )

    def validate_no_overlap(self, fix: str | None = None) -> None:
        """Raise `UserError` if an image is in two splits, unless they are a benchmark's. `fix` ends the message."""
        if len(rows := self.find_overlap(include_official_splits=False)):
            names = format_truncated_list(self.index["name"].take(rows).to_pylist(), 5)
            raise UserError(
                f"{len(rows):,} training or validation images of '{self.label}' are byte-identical to images that "
                f"are scored under another identity, which would inflate the scores: {names}. "
                + (fix or f"Run `reid data drop-overlap {self.record.name}` to drop them.")
            )

    def without_overlap(self) -> Self:
        """Return a view without the rows of `find_overlap`. Test splits are unchanged. Nothing is written."""
        if not len(rows := self.find_overlap()):
            return self
        names = format_truncated_list(self.index["name"].take(rows).to_pylist(), 5)
        note = f"Dropped {len(rows):,} training or validation images that are also in another split: {names}."
        dataset = self._copy_with(dropped_rows=[*self.record.dropped_rows, *rows.tolist()])
        train_rows, splits = dataset.train_rows, {}
        for name, split in self.record.splits.items():
            splits[name] = build_split_record(self.index, dataset.get_protocol(name), train_rows, split.validation)
            if splits[name].unmatched == splits[name].counts.queries:
                raise UserError(f"Dropping the overlap would leave the split '{name}' with no true match: {names}.")
        if not len(train_rows) and self.record.train_counts.images:
            raise UserError(f"Every training image of '{self.label}' is also in another split. Correct the splits.")
        fields = build_training_fields(self.index, train_rows)
        return dataset._copy_with(splits=splits, notes=[*self.record.notes, note], **fields)

    def _count_overlap(self) -> None:
        train_rows = self.train_rows
        splits = {
            name: split.model_copy(
                update={"overlap": len(find_identical_rows(self.index, self.get_protocol(name).rows, train_rows))}
            )
            for name, split in self.record.splits.items()
        }
        self.record = self.record.model_copy(update={"splits": splits})

    def _filter_dropped(self, rows: np.ndarray) -> np.ndarray:
        return np.setdiff1d(rows, self.record.dropped_rows) if self.record.dropped_rows else rows

    def _copy_with(self, **record_fields: Any) -> Self:
        dataset = copy.copy(self)
        vars(dataset).update(vars(self))  # `copy` uses __getstate__, which omits the cached tables.
        dataset.record = self.record.model_copy(update=record_fields)
        return dataset


def build_protocol_table(protocols: dict[str, RetrievalProtocol]) -> pa.Table:
    """Return the content of PROTOCOLS_FILE_NAME: one row for each draw of each split."""
    row_list = pa.list_(pa.int64())
    schema = pa.schema({"split": pa.string(), "query": row_list, "gallery": row_list})
    draws = [{"split": name, **draw._asdict()} for name, protocol in protocols.items() for draw in protocol.draws]
    return pa.Table.from_pylist(draws, schema)
