"""Paths on a local file system or S3, with atomic writes and versioned Parquet files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock
from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem

from reid.errors import UserError
from reid.storage.hashing import compute_fingerprint, generate_token
from reid.utils.paths import is_utf8, validate_utf8_path

FORMAT_VERSION = 1
MAX_READ_ATTEMPTS = 20


def get_node_cache_directory() -> Path:
    """Return $REID_CACHE, or else this user's directory in the node's temporary directory. Creates it."""
    if configured := os.environ.get("REID_CACHE"):
        Path(configured).mkdir(parents=True, exist_ok=True)
        return Path(configured).resolve()
    directory = Path(tempfile.gettempdir(), f"reid-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise UserError(
            f"{directory} belongs to another user. Set REID_CACHE to a directory that you own on a local disk."
        )
    return directory


def validate_format_version(version: int, source: object) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{source} is in format {version}, but this release reads formats up to {FORMAT_VERSION}. Upgrade reid."
        )


@dataclass(frozen=True)
class StoragePath:
    """A file or directory on an Arrow file system."""

    filesystem: FileSystem
    path: str

    @classmethod
    def from_uri(cls, path: str | Path) -> Self:
        if "://" not in str(path):
            local_path = Path(path).expanduser().resolve()
            validate_utf8_path(local_path)
            return cls(LocalFileSystem(), local_path.as_posix())
        if not str(path).startswith("s3://"):
            raise UserError(f"A workspace is a directory or an s3:// URI, not {str(path).partition('://')[0]}://.")
        # Otherwise the AWS SDK first queries the EC2 metadata endpoint for a region, which times out outside AWS.
        if "AWS_ACCESS_KEY_ID" in os.environ:
            os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        try:
            filesystem, bucket_path = FileSystem.from_uri(str(path))
        except pa.ArrowInvalid:
            raise UserError("Could not read the workspace's URI. Write it as s3://BUCKET/PREFIX.") from None
        return cls(filesystem, bucket_path.rstrip("/"))

    @property
    def is_remote(self) -> bool:
        return self.filesystem.type_name != "local"

    def __truediv__(self, name: str) -> "StoragePath":
        return StoragePath(self.filesystem, f"{self.path}/{name}")

    def __str__(self) -> str:
        return f"s3://{self.path}" if self.is_remote else self.path

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def get_sibling(self, name: str) -> "StoragePath":
        return StoragePath(self.filesystem, self.path.rpartition("/")[0]) / name

    def exists(self) -> bool:
        return self.filesystem.get_file_info(self.path).type != FileType.NotFound

    @property
    def is_directory(self) -> bool:
        return self.filesystem.get_file_info(self.path).type == FileType.Directory

    def list_directory(self) -> list["StoragePath"]:
        """Return the children, sorted by name, without hidden files and names that are not UTF-8."""
        if self.is_remote:
            selector = FileSelector(self.path, allow_not_found=True)
            names = [info.base_name for info in self.filesystem.get_file_info(selector)]
        else:  # Unlike Arrow, os.listdir makes no stat call per entry, and does not raise on such names.
            try:
                names = os.listdir(self.path)
            except (FileNotFoundError, NotADirectoryError):
                names = []
        return [self / name for name in sorted(names) if not name.startswith(".") and is_utf8(name)]

    def get_local_path(self) -> Path:
        """Return a local path, downloading a remote file into the node cache. Only for immutable files."""
        if not self.is_remote:
            return Path(self.path)
        info = self.filesystem.get_file_info(self.path)
        copy = (
            get_node_cache_directory() / "files" / compute_fingerprint(self.path, info.size, info.mtime_ns) / self.name
        )
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_name(".lock")):
            if not copy.exists():
                StoragePath.from_uri(copy).write_bytes(self.read_bytes())
        return copy

    def list_files(self) -> list["FileEntry"]:
        """Return this file, or all files under this directory, including partial writes."""
        if not self.is_remote:
            return list(self._walk_local_files())
        infos = [self.filesystem.get_file_info(self.path)]
        if not infos[0].is_file:
            infos = self.filesystem.get_file_info(FileSelector(self.path, allow_not_found=True, recursive=True))
        return [
            FileEntry(StoragePath(self.filesystem, info.path), info.size, info.mtime_ns / 1e9)
            for info in infos
            if info.is_file
        ]

    def _walk_local_files(self) -> Iterator["FileEntry"]:
        paths = (os.path.join(directory, name) for directory, _, names in os.walk(self.path) for name in names)
        for path in [self.path] if os.path.isfile(self.path) else paths:
            with suppress(FileNotFoundError):  # A running trial renames and deletes files.
                stat = os.lstat(path)
                yield FileEntry(StoragePath(self.filesystem, path), stat.st_size, stat.st_mtime)

    def read_bytes(self) -> bytes:
        """Return the content of one version of the file, also if it is being replaced."""
        if not self.is_remote:
            with open(self.path, "rb") as file:
                return file.read()
        # Arrow takes the size from a HEAD request, and then GETs that range of whichever version is current.
        for _ in range(MAX_READ_ATTEMPTS):
            with self.filesystem.open_input_file(self.path) as file:
                version, content = file.metadata(), file.read()
            with self.filesystem.open_input_file(self.path) as file:
                if file.metadata() == version and file.size() == len(content):
                    return content
        raise OSError(f"{self} was replaced during each of {MAX_READ_ATTEMPTS} attempts to read it.")

    def write_bytes(self, content: bytes) -> None:
        """Replace the file atomically. If the write is interrupted, the previous content stays."""
        if not self.is_remote:
            with self.open_atomic() as file:
                file.write(content)
            return
        # Arrow publishes an S3 stream when it is closed, also after an exception. A server-side copy is atomic.
        partial = self.get_sibling(_generate_partial_name())
        try:
            with self.filesystem.open_output_stream(partial.path, compression=None) as stream:
                stream.write(content)
            self.filesystem.move(partial.path, self.path)
        except BaseException:
            with suppress(OSError):
                self.filesystem.delete_file(partial.path)
            raise

    @contextmanager
    def open_atomic(self) -> Iterator[BinaryIO]:
        """Open a temporary local file, and rename it to this path if the block raises no exception."""
        target = Path(self.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(_generate_partial_name())
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from None
        finally:
            partial.unlink(missing_ok=True)

    def read_table(self, columns: list[str] | None = None) -> pa.Table:
        content = pa.BufferReader(self.read_bytes())
        try:
            file = pq.ParquetFile(content, page_checksum_verification=True)
            validate_format_version(int(file.metadata.metadata[b"reid.format"]), self)
            return file.read(columns, use_threads=False)
        except (pa.ArrowInvalid, OSError) as error:
            raise UserError(f"{self} is damaged ({error}). Delete it, and regenerate or reimport it.") from None

    def write_table(self, table: pa.Table) -> None:
        self.write_bytes(serialize_parquet(table, write_page_checksum=True))

    def delete(self) -> None:
        """Remove this file or directory, if it exists."""
        try:
            (self.filesystem.delete_dir if self.is_directory else self.filesystem.delete_file)(self.path)
        except FileNotFoundError:
            return


class FileEntry(NamedTuple):
    file: StoragePath
    size: int
    modified_at: float  # Unix time.


def _generate_partial_name() -> str:
    return f".{generate_token()}.partial"


def serialize_parquet(table: pa.Table, **options: Any) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata({"reid.format": str(FORMAT_VERSION)}), sink, **options)
    return sink.getvalue().to_pybytes()
