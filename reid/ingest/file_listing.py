"""Lists the files below a directory, and classifies them by name."""

import os
from collections.abc import Sequence
from pathlib import Path

from reid.data.images import IMAGE_SUFFIXES
from reid.errors import format_truncated_list

# These count as images, so that they are rejected with a reason and never left out as unrelated files.
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".heic", ".heif", ".gif", ".jp2", ".jxl", ".exr", ".tga", ".psd"),
    *(".dng", ".arw", ".cr2", ".cr3", ".nef", ".orf", ".raf", ".rw2"),
)


def is_hidden(name: str) -> bool:
    """Return whether `name` is a dotfile, or metadata from a file manager or an archiver."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir") or name.lower() in ("thumbs.db", "desktop.ini")


def is_image(name: str) -> bool:
    """Return whether `name` has the suffix of an image format, supported or not."""
    return name.lower().endswith(IMAGE_SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES)


def is_unsupported_image(name: str) -> bool:
    return name.lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES)


def escape_surrogates(text: str) -> str:
    r"""Replace each byte of a file name in `text` that is not UTF-8 with an escape such as \xe9."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted visible subdirectories of `directory`, or none if it does not exist."""
    return sorted(child for child in directory.glob("*") if not is_hidden(child.name) and child.is_dir())


def list_files_recursively(root: Path) -> list[str]:
    """Return the sorted paths, relative to `root`, of all visible files below it. Follows links, except cycles."""
    names: list[str] = []
    for directory, subdirectories, files in os.walk(root, onerror=_raise_error, followlinks=True):
        resolved = Path(directory).resolve()
        subdirectories[:] = [
            name
            for name in subdirectories
            if not is_hidden(name) and not resolved.is_relative_to((resolved / name).resolve())
        ]
        prefix = Path(directory).relative_to(root).as_posix()
        names += [name if prefix == "." else f"{prefix}/{name}" for name in files if not is_hidden(name)]
    return sorted(names)


def _raise_error(error: OSError) -> None:
    raise error


def format_skipped_files(names: Sequence[str], reason: str = "that have no image suffix") -> list[str]:
    """Return a note that names the skipped files `names`, as a list that is empty if there are none."""
    note = f"Left out {len(names):,} files {reason}: {format_truncated_list(names)}."
    return [escape_surrogates(note)] if names else []
