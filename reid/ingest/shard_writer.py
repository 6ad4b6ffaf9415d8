"""Streams scanned images into shards, and builds their index."""

import os
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from reid.data.images import InvalidImageError
from reid.data.manifest import ImageAnnotation
from reid.data.shards import write_shard
from reid.errors import UserError
from reid.ingest.file_listing import escape_surrogates
from reid.ingest.missing_files import diagnose_missing_files
from reid.ingest.scan import ScannedImage, ScanResult
from reid.ingest.video import is_video
from reid.storage.hashing import compute_fingerprint
from reid.storage.paths import StoragePath

# A shard is written when it reaches either limit.
SHARD_IMAGES = 1024
SHARD_BYTES = 48 * 2**20
MAX_LISTED_FAILURES = 200
BOX_COLUMNS = ("left", "top", "right", "bottom")
FRAME_SIZE_COLUMNS = ("frame_width", "frame_height")
_NUMBER_COLUMNS = ("width", "height", "brightness", *FRAME_SIZE_COLUMNS, "address")


class _ShardBuffer:
    def __init__(self, shard_index: int) -> None:
        self.shard_index = shard_index
        self.entries: list[tuple[ImageAnnotation, ScannedImage]] = []
        self.byte_count = 0


class ShardWriter:
    """Stores each distinct image of an identity once.

    Splits get separate shards, so that weather can be computed for one split alone.
    """

    def __init__(self, directory: StoragePath) -> None:
        self._directory = directory
        self._buffers: dict[str, _ShardBuffer] = {}  # By split.
        self._shard_names: list[str] = []
        # Identity -> hash -> shard index * SHARD_IMAGES + index in the shard.
        self._addresses: dict[str, dict[str, int]] = defaultdict(dict)
        self._annotations: list[ImageAnnotation] = []
        self._splits: list[str] = []
        self._hashes: list[str] = []
        self._numbers = array("i")  # The _NUMBER_COLUMNS of each row; Python integers would take ten times the memory.

    def add(self, annotation: ImageAnnotation, split: str, image: ScannedImage) -> None:
        addresses = self._addresses[annotation.identity]
        if image.hash not in addresses:
            if split not in self._buffers:
                self._buffers[split] = _ShardBuffer(len(self._shard_names))
                self._shard_names.append("")  # The name is a fingerprint of the complete shard.
            buffer = self._buffers[split]
            addresses[image.hash] = buffer.shard_index * SHARD_IMAGES + len(buffer.entries)
            buffer.entries.append((annotation, image))
            buffer.byte_count += len(image.encoded)
            if len(buffer.entries) >= SHARD_IMAGES or buffer.byte_count >= SHARD_BYTES:
                self._flush_shard(split)
        self._annotations.append(annotation)
        self._splits.append(split)
        self._hashes.append(image.hash)
        self._numbers.extend((image.width, image.height, image.brightness, *image.frame_size, addresses[image.hash]))

    def _flush_shard(self, split: str) -> None:
        buffer = self._buffers.pop(split)
        annotations, images = zip(*buffer.entries, strict=True)
        columns = {
            "hash": [image.hash for image in images],
            **{name: list(map(attrgetter(name), annotations)) for name in ("identity", "camera")},
            "split": [split] * len(images),
            **{name: list(map(attrgetter(name), images)) for name in ("width", "height", "brightness")},
        }
        if images[0].mask:
            columns["mask"] = [image.mask for image in images]
        name = f"{compute_fingerprint(columns['hash'], columns['identity'])}.parquet"
        self._shard_names[buffer.shard_index] = name
        write_shard(self._directory / name, [image.encoded for image in images], columns)

    def finish(self) -> pa.Table:
        """Write the remaining shards, and return the index with rows in the order in which they were added."""
        for split in list(self._buffers):
            self._flush_shard(split)
        self._addresses.clear()
        hashes, self._hashes = pa.array(self._hashes, pa.string()), []
        numbers = dict(zip(_NUMBER_COLUMNS, np.asarray(self._numbers).reshape(-1, len(_NUMBER_COLUMNS)).T, strict=True))
        shard_indices, indices_in_shard = np.divmod(numbers["address"].astype(np.int64), SHARD_IMAGES)

        def build_column(name: str, data_type: pa.DataType) -> pa.Array:
            return pa.array(list(map(attrgetter(name), self._annotations)), data_type)

        columns = {
            **{name: build_column(name, pa.string()) for name in ("name", "identity", "camera", "track")},
            "split": pa.array(self._splits, pa.string()),
            "hash": hashes,
            "shard": pa.array(self._shard_names, pa.string()).take(shard_indices),
            **{name: numbers[name].astype(np.int64) for name in ("width", "height", "brightness")},
            "position": indices_in_shard,
        }
        if any(annotation.frame or annotation.sequence for annotation in self._annotations):
            columns |= {"sequence": build_column("sequence", pa.string()), "frame": build_column("frame", pa.int64())}
        if numbers["frame_width"].any():
            boxes = np.fromiter((annotation.box or (0,) * 4 for annotation in self._annotations), np.dtype(("i4", 4)))
            columns |= dict(zip(BOX_COLUMNS, boxes.T, strict=True))
            columns |= {name: numbers[name] for name in FRAME_SIZE_COLUMNS}
        return pa.table(columns)


class StoredImages(NamedTuple):
    index: pa.Table
    annotation_indices: np.ndarray  # For each row of `index`, the index of its annotation.
    failures: dict[str, str]  # Description of an unusable image -> reason.


def store_images(
    directory: StoragePath,
    root: Path,
    annotations: Sequence[ImageAnnotation],
    splits: Sequence[str],
    results: Iterable[ScanResult],
    skip_bad: bool | None,
) -> StoredImages:
    """Write the usable `results` to shards in `directory`.

    Args:
        directory: Receives the shards.
        root: The directory that the names of `annotations` are relative to.
        annotations: What to store.
        splits: "train", "val" or "test" for each annotation.
        results: The scan result of each annotation.
        skip_bad: Whether to omit unusable images. Otherwise a `UserError` lists them, and suggests --skip-bad unless
            this is None.
    """
    writer, is_stored = ShardWriter(directory), np.zeros(len(annotations), bool)
    failures: dict[str, str] = {}
    missing_names: dict[str, None] = {}
    for index, (annotation, split, result) in enumerate(zip(annotations, splits, results, strict=True)):
        if not isinstance(result, InvalidImageError):
            is_stored[index] = True
            if skip_bad or not failures:
                writer.add(annotation, split, result)
            continue
        failures[_format_annotation(annotation)] = str(result)
        if not os.path.isfile(root / annotation.name):
            missing_names[annotation.name] = None
    if not is_stored.any() or (failures and not skip_bad):
        limit = MAX_LISTED_FAILURES if is_stored.any() else 5
        lines = [f"{len(failures):,} of {len(annotations):,} images cannot be used:"]
        lines += [f"  {name}: {reason}" for name, reason in list(failures.items())[:limit]]
        if len(failures) > limit:
            lines.append(f"  and {len(failures) - limit:,} more")
        if missing_names:
            lines.append(diagnose_missing_files(root, list(missing_names)))
        if is_stored.any() and skip_bad is not None:
            lines.append("Fix them, or add --skip-bad to import the others.")
        raise UserError(escape_surrogates("\n".join(lines)))
    return StoredImages(writer.finish(), np.flatnonzero(is_stored), failures)


def _format_annotation(annotation: ImageAnnotation) -> str:
    parts = [escape_surrogates(annotation.name)]
    if is_video(annotation.name):
        parts.append(f"frame {annotation.frame}")
    if annotation.box:
        parts.append(str(annotation.box))
    return " ".join(parts)
