"""Rewrite the file paths in a sweep file's content, for content that moves to another base directory."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reid.trial.config import PATH_SETTINGS
from reid.utils.config import resolve_user_path

_FILE_KEYS = (*PATH_SETTINGS, "model")
_WEATHER_KEYS = ("weather", "gallery_weather", "mix")
_WEATHER_FILE = re.compile(r"(?P<path>.+\.py)(?P<severity>:\d+)?")


def map_file_paths(value: Any, base_directory: Path, convert: Callable[[Path], str], key: str = "") -> Any:
    """Return a copy of `value` in which each path of an existing file is replaced by `convert(path)`.

    Args:
        value: A sweep file's content, or any part of it.
        base_directory: The directory against which the relative paths in `value` are resolved.
        convert: Maps a resolved path to its replacement.
        key: The key under which `value` stands.
    """
    if isinstance(value, dict):
        return {name: map_file_paths(item, base_directory, convert, name) for name, item in value.items()}
    if isinstance(value, list):
        return [map_file_paths(item, base_directory, convert, key) for item in value]
    if not isinstance(value, str):
        return value
    if key in _WEATHER_KEYS and (match := _WEATHER_FILE.fullmatch(value)):
        text, suffix = match["path"], match["severity"] or ""
    elif key in _FILE_KEYS and (key != "method" or value.endswith(".py")):
        text, suffix = value, ""
    else:
        return value
    path = resolve_user_path(text, base_directory)
    return convert(path) + suffix if os.path.isfile(path) else value
