"""Checks of file names. This module imports nothing large, since the CLI loads it at startup."""

import os
import re

from reid.errors import UserError


def is_utf8(name: str) -> bool:
    """Return whether the file name `name` was valid UTF-8. Python decodes other bytes to lone surrogates."""
    return not re.search(r"[\ud800-\udfff]", name)


def validate_utf8_path(path: str | os.PathLike[str]) -> None:
    """Raise `UserError` if `path` is not valid UTF-8, which Parquet, JSON and MLflow need in order to store it."""
    if not is_utf8(os.fspath(path)):
        escaped = os.fsencode(path).decode(errors="backslashreplace")
        raise UserError(f"The name '{escaped}' is not valid UTF-8. Rename the file or directory.")
