"""Make files that another node wrote visible on NFS."""

import os
from contextlib import suppress

from reid.storage.paths import StoragePath


def refresh_directory(directory: StoragePath, depth: int = 0) -> None:
    """List `directory`, and its subdirectories down to `depth` levels.

    An NFS client caches a failed lookup for up to a minute, so a file that was polled for stays invisible after
    another node writes it. Listing its directory drops that cache entry. S3 has no such cache.
    """
    if not directory.is_remote:
        _list_recursively(directory.path, depth)


def _list_recursively(path: str, depth: int) -> None:
    with suppress(FileNotFoundError), os.scandir(path) as entries:
        for entry in list(entries):
            if depth and entry.is_dir():
                _list_recursively(entry.path, depth - 1)
