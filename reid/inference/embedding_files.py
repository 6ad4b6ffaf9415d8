"""Embeddings of image files, computed on demand or stored as Parquet."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from reid.errors import UserError
from reid.inference.model import Model
from reid.inference.search import get_block_row_count
from reid.ingest.image_files import find_images, scan_valid_images
from reid.storage.paths import FORMAT_VERSION, StoragePath, validate_format_version

READ_BUFFER_BYTES = 2**20


@dataclass(frozen=True)
class EmbeddingSource:
    """Image paths, and a function that yields their embeddings in consecutive blocks."""

    paths: list[str]
    iterate_blocks: Callable[[], Iterator[np.ndarray]]
    base_directory: Path = Path()  # Relative paths start here.

    def get_file(self, index: int) -> Path:
        return self.base_directory / self.paths[index]

    def load_all(self) -> np.ndarray:
        """Return all embeddings as one array, without holding them twice."""
        embeddings, offset = np.empty(0, np.float32), 0
        for block in self.iterate_blocks():
            if not offset:
                embeddings = np.empty((len(self.paths), *block.shape[1:]), np.float32)
            embeddings[offset : offset + len(block)] = block
            offset += len(block)
        return embeddings


def list_image_paths(source: Path) -> list[str]:
    """List the images in the directory `source`, or `source` itself. Raises with a list of all invalid ones."""
    root, names = find_images(source)
    return [str(root / name) for name, _ in zip(names, scan_valid_images(root, names), strict=True)]


def write_embeddings(model: Model, paths: Sequence[str], file: StoragePath) -> None:
    """Embed the images at `paths`, and write the columns `path` and `embedding` to `file`, one chunk at a time."""
    embedding_size = prod(model.embedding_shape)
    metadata = {
        "reid.format": FORMAT_VERSION,
        "reid.model": model.fingerprint,
        "reid.shape": model.embedding_shape,
        "reid.folder": str(Path.cwd()),
    }
    columns = {"path": pa.string(), "embedding": pa.list_(pa.float32(), embedding_size)}
    schema = pa.schema(columns, {key: json.dumps(value) for key, value in metadata.items()})
    # Embeddings neither repeat nor compress.
    options = {"use_dictionary": False, "compression": {"path": "snappy"}, "write_page_checksum": True}
    with file.open_atomic() as sink, pq.ParquetWriter(sink, schema, **options) as writer:
        offset = 0
        for chunk in model.embed_in_chunks(paths):
            embeddings = pa.FixedSizeListArray.from_arrays(chunk.ravel(), embedding_size)
            writer.write_table(pa.table([paths[offset : offset + len(chunk)], embeddings], schema=schema))
            offset += len(chunk)


def open_embeddings(model: Model, source: Path) -> EmbeddingSource:
    """Open a Parquet file that `write_embeddings` wrote with `model`, a directory of images, or one image."""
    if source.suffix.lower() != ".parquet":
        paths = list_image_paths(source)
        return EmbeddingSource(paths, lambda: model.embed_in_chunks(paths))

    with _translate_read_errors(source):
        # Pre-buffering would keep every row group that has been read in memory.
        file = pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False, buffer_size=READ_BUFFER_BYTES)
        metadata = file.schema_arrow.metadata or {}
        validate_format_version(int(metadata[b"reid.format"]), source)
        fingerprint, shape, directory = (
            json.loads(metadata[b"reid." + key]) for key in (b"model", b"shape", b"folder")
        )
        paths = file.read(["path"])["path"].to_pylist()
    if fingerprint != model.fingerprint:
        raise UserError(
            f"{source} was made by another model, so its embeddings are not comparable. Run `reid embed` again."
        )
    if not paths:
        raise UserError(f"{source} has no rows.")

    def iterate_blocks() -> Iterator[np.ndarray]:
        with _translate_read_errors(source):
            for batch in file.iter_batches(get_block_row_count(prod(shape)), columns=["embedding"]):
                yield batch["embedding"].flatten().to_numpy().reshape(len(batch), *shape)

    return EmbeddingSource(paths, iterate_blocks, Path(directory))


@contextmanager
def _translate_read_errors(source: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError, OSError):
        problem = "is corrupt, or is not a file that `reid embed` wrote" if source.exists() else "does not exist"
        raise UserError(f"{source} {problem}.") from None
