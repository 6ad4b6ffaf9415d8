"""Users' weight files, which a trial names by their content rather than by their path."""

import hashlib
from pathlib import Path

from reid.errors import UserError
from reid.models.onnx_file import is_onnx_file, read_onnx_file
from reid.storage.paths import StoragePath
from reid.utils.file_cache import cache_by_file_version

CONTENT_HASH_PREFIX = "sha256:"


def get_content_name(file: Path) -> str:
    """Return "sha256:" followed by the digest of `file`. An ONNX model includes its external data files."""
    # Those files can change while `file` does not, so that digest is not cached.
    digest = hashlib.sha256(read_onnx_file(file)).hexdigest() if is_onnx_file(file) else _hash_file(file)
    return CONTENT_HASH_PREFIX + digest


@cache_by_file_version
def _hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def copy_verified(file: Path, content_name: str, target: StoragePath) -> None:
    """Copy `file` to `target`, unless that exists. Raises `UserError` if `file` no longer matches `content_name`."""
    if not target.exists():
        content = read_onnx_file(file) if is_onnx_file(file) else file.read_bytes()
        if CONTENT_HASH_PREFIX + hashlib.sha256(content).hexdigest() != content_name:
            raise UserError(f"{file} changed while it was being read. Run the command again.")
        target.write_bytes(content)
