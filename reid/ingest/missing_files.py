"""Diagnoses why listed image files do not exist."""

import os
import re
import shlex
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath

from reid.errors import format_truncated_list
from reid.ingest.file_listing import is_hidden, is_image

MAX_DIAGNOSED_FILES = 5
MAX_SEARCHED_DIRECTORIES = 2_000


def diagnose_missing_files(root: Path, names: Sequence[str]) -> str:
    """Return sentences on why the first of `names` are not files below `root`, with one example for each cause."""
    hints: dict[str, str] = {}
    for name in names[:MAX_DIAGNOSED_FILES]:
        if diagnosis := _diagnose_file(root, name):
            hints.setdefault(*diagnosis)
    return " ".join(hints.values()) or f"Paths are relative to {root}, unless --root gives another directory."


def _diagnose_file(root: Path, name: str) -> tuple[str, str] | None:
    """Return a key for the cause, and its description."""
    if re.match(r"(https?|s3|gs|file):/", name):
        return "url", f"'{name}' is a URL. Download the images, and list their paths."
    if os.path.isdir(root / name):
        return "directory", f"'{name}' is a directory. List each image in it on a row of its own."
    if similar := _find_similar_file(root, name):
        if _normalize_file_name(similar) == _normalize_file_name(name):
            return "case", f"'{name}' is spelled '{similar}' on disk. Match its letter case and accents."
        cause = "has the wrong suffix" if is_image(name) else f"lacks its suffix {PurePosixPath(similar).suffix}"
        return "suffix", f"'{name}' {cause}: the file is '{similar}'."
    is_foreign = name.startswith("../") or bool(re.match(r"[A-Za-z]:/", name))
    for directory in _iterate_nearby_directories(root):
        option = f"--root {shlex.quote(str(directory))}"
        if os.path.isfile(directory / name):
            return "root", f"'{name}' is in {directory}. Add {option}."
        if os.path.isfile(directory / PurePosixPath(name).name):
            fix = f"add {option}" if is_foreign else "correct the directory in the path"
            return "parent", f"A file named like '{name}' is in {directory}. If it is the one, {fix}."
    if is_foreign:
        return "foreign", f"'{name}' is outside {root}. If it is another machine's path, add --root DIRECTORY."
    return None


def _normalize_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _find_similar_file(root: Path, name: str) -> str | None:
    """Return the existing path that equals `name` but for letter case, Unicode normalization or the suffix."""
    *parents, base_name = PurePosixPath(name).parts or (name,)
    path = PurePosixPath()
    for parent in parents:
        entries = [parent] if os.path.isdir(root / path / parent) else _list_entries(root / path)
        path /= next(
            (entry for entry in entries if _normalize_file_name(entry) == _normalize_file_name(parent)), parent
        )
    stem = os.path.splitext(base_name)[0] if is_image(base_name) else base_name
    entries = _list_entries(root / path)
    matches = [entry for entry in entries if _normalize_file_name(entry) == _normalize_file_name(base_name)] or [
        entry
        for entry in entries
        if is_image(entry) and _normalize_file_name(os.path.splitext(entry)[0]) == _normalize_file_name(stem)
    ]
    return str(path / matches[0]) if matches and str(path / matches[0]) != name else None


def _list_entries(directory: Path) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except (OSError, ValueError):
        return []


def _iterate_nearby_directories(root: Path) -> Iterator[Path]:
    """Yield the working directory, the parent of `root`, and the directories below `root`."""
    yield from (Path.cwd(), root.absolute().parent)
    for directory, subdirectories, _ in islice(os.walk(root), MAX_SEARCHED_DIRECTORIES):
        subdirectories[:] = sorted(name for name in subdirectories if not is_hidden(name))
        yield Path(directory)


def format_missing_files(root: Path, names: Sequence[str]) -> list[str]:
    """Return a problem that lists those of `names` that are not files below `root`, as a list of at most one."""
    missing = [name for name in names if not os.path.isfile(root / name)]
    if not missing:
        return []
    return [
        f"{len(missing):,} of {len(names):,} files are missing: {format_truncated_list(missing, 5)}. "
        + diagnose_missing_files(root, missing)
    ]
