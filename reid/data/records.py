"""The stored record of a dataset: its counts, fingerprints and notes."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from reid.data.holdout import find_identical_rows
from reid.data.manifest import SplitCounts
from reid.data.protocol import ExclusionRule, RetrievalProtocol, count_unmatched_queries
from reid.storage.hashing import compute_fingerprint
from reid.storage.records import Record

LABEL_COLUMNS = ("hash", "identity", "camera", "track")  # The index columns that fingerprints cover.


class SplitRecord(BaseModel):
    fingerprint: str
    counts: SplitCounts
    rule: ExclusionRule
    draws: int
    unmatched: int  # The number of queries with no true match.
    validation: bool
    min_frame_gap: int = 0
    overlap: int | None = None  # The number of images that are byte-identical to a training image.


class CopyRecord(BaseModel):
    """Precomputed images of the whole dataset in one weather, imported from another tool."""

    fingerprint: str
    folder: str


class DatasetRecord(Record):
    name: str
    source_format: str
    folder: str  # The name of the directory with the tables and shards.
    train_fingerprint: str
    train_counts: SplitCounts
    splits: dict[str, SplitRecord]
    published: dict[str, SplitCounts] = {}
    copies: dict[str, CopyRecord] = {}
    skipped: dict[str, str] = {}  # File name -> why it is unusable.
    notes: list[str] = []
    official_splits: bool = False  # Set for every benchmark, whereas `published` requires known counts.
    min_frame_gap: int = 0
    dropped_rows: list[int] = []  # Rows of the index that are in no split (see `Dataset.without_overlap`).

    def get_benchmark_name(self, split: str) -> str | None:
        """Return the source format if both training and `split` have that benchmark's published counts."""
        counts = {"train": self.train_counts, split: self.splits[split].counts}
        return self.source_format if counts.items() <= self.published.items() else None

    @property
    def fingerprint(self) -> str:
        """Covers the images, labels and protocols of all splits."""
        return compute_fingerprint(
            self.train_fingerprint, {name: split.fingerprint for name, split in self.splits.items()}
        )


def build_training_fields(index: pa.Table, rows: np.ndarray) -> dict[str, Any]:
    """Return the fields of `DatasetRecord` that describe training on `rows` of `index`."""
    return {
        "train_fingerprint": compute_rows_fingerprint(index, rows),
        "train_counts": SplitCounts(len(index["identity"].take(rows).unique()), len(rows)),
    }


def build_split_record(
    index: pa.Table, protocol: RetrievalProtocol, train_rows: np.ndarray, is_validation: bool
) -> SplitRecord:
    rows = protocol.rows
    roles = [[np.searchsorted(rows, role).tolist() for role in draw] for draw in protocol.draws]
    content: list[Any] = [compute_rows_fingerprint(index, rows), roles, protocol.rule]
    if protocol.rule == "frame":
        content += [protocol.min_frame_gap, compute_rows_fingerprint(index, rows, ["frame"])]
    query, gallery = protocol.draws[0]
    return SplitRecord(
        fingerprint=compute_fingerprint(*content),
        counts=SplitCounts(len(index["identity"].take(rows).unique()), len(rows), len(query), len(gallery)),
        rule=protocol.rule,
        draws=len(protocol.draws),
        unmatched=count_unmatched_queries(index, protocol),
        validation=is_validation,
        min_frame_gap=protocol.min_frame_gap,
        overlap=len(find_identical_rows(index, rows, train_rows)),
    )


def compute_rows_fingerprint(table: pa.Table, rows: np.ndarray, columns: Sequence[str] = LABEL_COLUMNS) -> str:
    digest = hashlib.sha256()
    for column in columns:
        digest.update(json.dumps(table[column].take(rows).to_pylist()).encode())
    return compute_fingerprint(digest.hexdigest())
