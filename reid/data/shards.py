"""Parquet shards of encoded images, with random access by row.

Parquet stores an uncompressed, plain-encoded value contiguously. Each row records the byte offset of its image, so
readers memory-map the shard itself: there is no second copy on disk, and all trials on a node share one page cache.
"""

import copy
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from reid.errors import UserError
from reid.storage.paths import StoragePath, serialize_parquet, validate_format_version
from reid.storage.workspace import Workspace

INDEX_FILE_NAME = "index.parquet"
_PLAIN_ENCODING = {"compression": "none", "use_dictionary": False, "write_statistics": False}


class ImageSource(Protocol):
    """Maps a row index to an encoded image."""

    def __getitem__(self, row: int, /) -> bytes: ...


def read_images(images: ImageSource | None, rows: Iterable[int]) -> list[bytes]:
    """Return the encoded images at `rows`, or an empty list if `images` is None."""
    return [] if images is None else [images[row] for row in rows]


def write_shard(file: StoragePath, images: Sequence[bytes], columns: Mapping[str, Sequence[Any]]) -> None:
    """Write the encoded `images` to `file`, with their byte ranges and checksums, and `columns` (a value per image)."""
    # The image column is serialized first, so appending other columns does not change the offsets.
    table = pa.table({"image": pa.array(images, pa.binary())})
    serialized = serialize_parquet(table, **_PLAIN_ENCODING)
    offsets, end = [], 0
    for image in images:
        offsets.append(serialized.index(image, end))
        end = offsets[-1] + len(image)
    del serialized
    byte_ranges = {"offset": offsets, "length": list(map(len, images)), "crc32": list(map(zlib.crc32, images))}
    for name, values in {**columns, **byte_ranges}.items():
        table = table.append_column(name, pa.array(values))
    file.write_bytes(serialize_parquet(table, **_PLAIN_ENCODING))


class Shard:
    """A memory-mapped shard. Indexing returns an encoded image after verifying its checksum."""

    def __init__(self, file: StoragePath) -> None:
        self._file = file
        try:
            with pa.memory_map(str(file.get_local_path())) as mapped_file:
                self._buffer = mapped_file.read_buffer()
            self._parquet = pq.ParquetFile(pa.BufferReader(self._buffer))
            validate_format_version(int(self._parquet.metadata.metadata[b"reid.format"]), file)
            self._byte_ranges = np.array([self.read_column(name) for name in ("offset", "length", "crc32")]).T
        except (pa.ArrowInvalid, OSError):
            raise self._create_damage_error() from None

    def __len__(self) -> int:
        return len(self._byte_ranges)

    def __getitem__(self, index: int) -> bytes:
        offset, length, checksum = self._byte_ranges[index].tolist()
        image = bytes(memoryview(self._buffer)[offset : offset + length])
        if zlib.crc32(image) != checksum:
            raise self._create_damage_error()
        return image

    def read_column(self, name: str) -> list[Any]:
        return self._parquet.read([name], use_threads=False)[name].to_pylist()

    def _create_damage_error(self) -> UserError:
        return UserError(
            f"The shard {self._file} is missing or damaged. If it is under derived/, delete it and it will be "
            "rebuilt; otherwise import the dataset again with --replace."
        )


class ImageReader:
    """Reads the encoded image of each row of `index` from the shards in `directory`, which are opened lazily."""

    def __init__(self, directory: StoragePath, index: pa.Table) -> None:
        self._directory = self._index_directory = directory
        shards = index["shard"].combine_chunks().dictionary_encode()
        self._shard_names: list[str] = shards.dictionary.to_pylist()
        self._shard_indices = shards.indices.to_numpy().astype(np.int64)
        self._indices_in_shard = index["position"].to_numpy()
        self._open_shards: dict[int, Shard] = {}

    def __getitem__(self, row: int) -> bytes:
        shard_index = int(self._shard_indices[row])
        if shard_index not in self._open_shards:
            self._open_shards[shard_index] = Shard(self._directory / self._shard_names[shard_index])
        return self._open_shards[shard_index][self._indices_in_shard[row]]

    def with_directory(self, directory: StoragePath) -> "ImageReader":
        """Return a reader of the derived shards in `directory`, which have the same file names and row order."""
        reader = copy.copy(self)
        reader._directory, reader._open_shards = directory, {}
        return reader

    def get_relative_paths(self, workspace: Workspace) -> tuple[str, str]:
        """Return the paths of the shard directory and of the index file, relative to `workspace`."""
        index_file = self._index_directory / INDEX_FILE_NAME
        return workspace.get_relative_path(self._directory), workspace.get_relative_path(index_file)

    def list_shard_files(self, rows: np.ndarray) -> list[StoragePath]:
        """Return the distinct shard files that contain `rows`."""
        return [self._directory / self._shard_names[index] for index in np.unique(self._shard_indices[rows])]

    def get_addresses(self, rows: np.ndarray) -> np.ndarray:
        """Return an int64 address for each of `rows`. Rows that share a stored image have equal addresses."""
        return self._shard_indices[rows] << 32 | self._indices_in_shard[rows]
