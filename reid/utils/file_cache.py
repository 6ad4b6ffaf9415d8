"""Cache a function of a file for as long as the file is unchanged."""

import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path

# File systems round timestamps, some to 2 s. A file that changed more recently can change again with equal timestamps.
TIMESTAMP_RESOLUTION_SECONDS = 2


def cache_by_file_version[Result](function: Callable[[Path], Result]) -> Callable[[Path], Result]:
    """Decorate `function(file)`. Unlike the modification time, the change time also reveals a `cp -p` over the file."""
    results: dict[tuple[int, ...], Result] = {}

    @wraps(function)
    def call_cached(file: Path) -> Result:
        if not file.exists() or time.time() - (status := file.stat()).st_ctime < TIMESTAMP_RESOLUTION_SECONDS:
            return function(file)
        version = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if version not in results:
            results[version] = function(file)
        return results[version]

    return call_cached
