"""Reads a table with a row for each image, as it is typed or as a spreadsheet or another tool saves it."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path

from reid.data.manifest import Box, DatasetManifest, ImageAnnotation, read_label_text
from reid.errors import UserError, format_unknown_name
from reid.ingest.attributes import normalize_text
from reid.ingest.label_checks import format_problems, truncate_problems
from reid.ingest.readers.columns import CORNERS, ColumnMapping, is_spelling_of, map_columns
from reid.ingest.readers.options import ReaderOptions
from reid.ingest.readers.split_names import SPLIT_NAMES, build_manifest_from_splits, promote_validation_split
from reid.ingest.readers.table_text import build_box, is_number, iterate_candidate_headers, iterate_rows, parse_number
from reid.ingest.readers.table_tracks import TableRow, resolve_tracks

_TEXT_ROLES = ("path", "identity", "camera", "track", "sequence", "split")
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "", "nan", "none"), False),
}


def read_csv(file: Path, options: ReaderOptions) -> DatasetManifest:
    """Return the manifest of the table `file`. Errors in rows are left in its `problems`."""
    if options.root and not options.root.is_dir():
        raise UserError(f"--root {options.root} is not a directory.")
    root = Path(os.path.abspath(options.root or file.parent))
    text = read_label_text(file, options.encoding)
    header_index, separator, mapping = _find_header(file, text, options.column)
    attribute_columns = mapping.list_attribute_columns(including=("sequence", "frame"))
    parse_row = partial(_parse_row, mapping, list(attribute_columns.values()), root, options.root is not None)

    rows: list[TableRow] = []
    row_problems: list[str] = []
    blank_lines: dict[str, list[int]] = {role: [] for role in ("camera", "split") if role in mapping.indices}
    row_count = 0
    for line_number, cells in iterate_rows(text, separator, header_index + 1, row_problems):
        row_count += 1
        cells += [""] * (len(mapping.headers) - len(cells))
        for role, lines in blank_lines.items():
            if not cells[mapping.indices[role]]:
                lines.append(line_number)
        try:
            rows.append(parse_row(line_number, cells))
        except ValueError as error:
            row_problems.append(f"line {line_number}: {str(error).removesuffix('.')}.".replace("?.", "?"))
    del text
    if not row_count and not row_problems:
        raise UserError(f"{file} has a header but no rows.")
    problems = mapping.problems + truncate_problems(row_problems)
    for role, lines in blank_lines.items():
        if 0 < len(lines) < row_count:
            others = f", as on {len(lines) - 1:,} more lines" if len(lines) > 1 else ""
            problems.append(f"line {lines[0]}: {role} is empty{others}. Fill it in on every row, or on none.")
    problems += _find_inconsistent_spellings(rows)

    tracks = resolve_tracks(rows, mapping, options)
    by_split: dict[str, list[ImageAnnotation]] = defaultdict(list)
    for row in tracks.rows:
        for split in row.splits:
            by_split[split].append(row.annotation)
    manifest = build_manifest_from_splits(root, by_split)
    manifest.attribute_names, manifest.min_frame_gap = tuple(attribute_columns), tracks.min_frame_gap
    manifest.problems += problems + tracks.problems
    manifest.notes += [mapping.format_roles(), *tracks.notes]
    if "val query" in by_split:
        promote_validation_split(manifest)
    return manifest


def _find_header(file: Path, text: str, overrides: Mapping[str, str]) -> tuple[int, str, ColumnMapping]:
    """Return the line index, the separator and the mapping of the first line that names paths and identities."""
    candidates = [
        (line_index, separator, map_columns(cells, overrides))
        for line_index, separator, cells in iterate_candidate_headers(text)
        if any(cells)
    ]
    if not candidates:
        raise UserError(f"{file} needs a header with the columns 'path' and 'identity', but it is empty.")
    for candidate in candidates:
        if "path" in candidate[2].indices and candidate[2].indices.keys() & {"identity", "track"}:
            return candidate
    mapping = max((mapping for *_, mapping in candidates), key=lambda m: (len(m.indices), len(m.headers)))
    missing_roles = [role for role in ("path", "identity") if role not in mapping.indices]
    problem = (
        f"The header needs the columns 'path' and 'identity', but it is {', '.join(mapping.headers)[:300]!r}. Name "
        f"them with {' '.join(f'--column {role}=HEADER' for role in missing_roles)}."
    )
    raise UserError(format_problems(file, [problem, *mapping.problems]))


def _parse_row(
    mapping: ColumnMapping,
    attribute_indices: list[int],
    root: Path,
    may_relocate: bool,
    line_number: int,
    cells: list[str],
) -> TableRow:
    if any(cells[len(mapping.headers) :]):
        raise ValueError(
            f"{len(cells)} cells under {len(mapping.headers)} columns. Quote values that contain the separator."
        )
    values = {role: cells[index] for role, index in mapping.indices.items()}
    identity_role = "identity" if "identity" in values else "track"
    for role in _TEXT_ROLES:
        if "\n" in values.get(role, ""):
            raise ValueError(f"{role} runs over several lines. Is a quote left open?")
    if empty_roles := [role for role in ("path", identity_role) if not values[role]]:
        raise ValueError(f"{empty_roles[0]} is empty.")
    if all(values[role].lower() == mapping.get_header(role).lower() for role in ("path", identity_role)):
        raise ValueError("the header is repeated. Remove this line.")
    identity, camera, track, sequence = (
        _parse_label(role, values.get(role, "")) for role in (identity_role, "camera", "track", "sequence")
    )
    annotation = ImageAnnotation(
        _parse_path(root, values["path"], may_relocate),
        identity,
        camera,
        track,
        _parse_box([values[role] for role in mapping.box_roles], mapping.box_roles == CORNERS),
        sequence,
        attributes=tuple(sys.intern(cells[index]) for index in attribute_indices),
    )
    return TableRow(line_number, annotation, _parse_splits(values), sys.intern(values.get("frame", "")))


@lru_cache(maxsize=1)  # The boxes of a frame are usually adjacent, and then share one string.
def _normalize_path(root: Path, path: str) -> str:
    name = os.path.normpath(os.path.expanduser(path.replace("\\", "/")))
    if not os.path.isabs(name):
        return name
    # A stored name is never absolute. It must resolve to the same file even if `root` is a symbolic link.
    return os.path.relpath(name, root if name.startswith(f"{root}{os.sep}") else os.path.realpath(root))


def _parse_path(root: Path, path: str, may_relocate: bool) -> str:
    """Return `path` relative to `root`. With `may_relocate`, another machine's absolute path is looked up in `root`."""
    name = _normalize_path(root, path)
    if may_relocate and re.match(r"[/\\]|[A-Za-z]:[/\\]", path) and not os.path.isfile(root / name):
        parts = [part for part in name.split("/") if part != ".."]
        suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((suffix for suffix in suffixes if os.path.isfile(root / suffix)), name)
    return name


@lru_cache(maxsize=2**16)
def _parse_label(role: str, value: str) -> str:
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+|#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!)", value):
        raise ValueError(f"a spreadsheet has turned the {role} into '{value}'. Format the column as text.")
    if value in ("nan", "NaN", "N/A", "n/a", "null", "NULL", "<NA>"):  # All such rows would get one label.
        raise ValueError(f"{role} is '{value}', which marks a missing value. Fill it in, or remove the row.")
    return sys.intern(normalize_text(value))


def _parse_box(cells: list[str], has_corners: bool) -> Box | None:
    if not any(cells):
        return None
    if not all(map(is_number, cells)):
        raise ValueError(f"the box ({'; '.join(cells)}) needs four numbers.")
    numbers = list(map(parse_number, cells))
    if 0 < max(numbers) <= 1 and not all(number.is_integer() for number in numbers):
        raise ValueError(f"the box ({'; '.join(cells)}) looks like fractions of the frame. Give it in pixels.")
    return build_box(numbers, has_corners)


def _parse_splits(values: dict[str, str]) -> tuple[str, ...]:
    return _resolve_splits(values.get("split", ""), values.get("is_query"), values.get("is_gallery"))


@lru_cache
def _resolve_splits(name: str, query_flag: str | None, gallery_flag: str | None) -> tuple[str, ...]:
    """Return a row's keys for `build_manifest_from_splits`. A flag is None if the table has no such column."""
    if name and name.lower() not in SPLIT_NAMES:
        raise ValueError(format_unknown_name("split", name, dict.fromkeys(SPLIT_NAMES.values())))
    split = SPLIT_NAMES.get(name.lower(), "")
    if query_flag is None and gallery_flag is None:
        return (split,)
    flags = {"query": query_flag, "gallery": gallery_flag}
    for role, flag in flags.items():
        if flag is not None and flag.lower() not in _BOOLEANS:
            raise ValueError(f"is_{role} is '{flag}'. Write true or false.")
    roles = [role for role, flag in flags.items() if flag is not None and _BOOLEANS[flag.lower()]]
    if split in ("train", "query", "gallery"):
        if roles and split not in roles:
            raise ValueError(f"split is '{name}', but is_{roles[0]} is true.")
        return tuple(roles) or (split,)
    if not split and not (query_flag or gallery_flag):
        return ("train",)
    # With only one of the two columns, a row that does not have its role has the other.
    roles = roles or [role for role, flag in flags.items() if flag is None]
    if split and not roles:
        raise ValueError(f"split is '{name}', but neither is_query nor is_gallery is true.")
    return tuple(f"val {role}" if split == "val" else role for role in roles) or ("train",)


def _find_inconsistent_spellings(rows: list[TableRow]) -> Iterator[str]:
    for role, plural in (("camera", "cameras"), ("sequence", "sequences")):
        spellings: dict[str, str] = {}
        for label in sorted({getattr(row.annotation, role) for row in rows}):
            canonical = re.sub(r"(?<!\d)0+(?=\d)|[.,]0+$|\s", "", label.casefold())
            if spellings.setdefault(canonical, label) != label:
                yield (
                    f"There are {plural} '{spellings[canonical]}' and '{label}'. If they are one {role}, spell them "
                    "alike; if two, give them more distinct names."
                )
    identities = {row.annotation.identity for row in rows}
    if floats := sorted(name for name in identities if re.fullmatch(r"\d+[.,]0", name) and name[:-2] in identities):
        yield f"There are identities '{floats[0][:-2]}' and '{floats[0]}'. If they are one, spell them alike."


def has_path_column(text: str, overrides: Mapping[str, str]) -> bool:
    """Return whether the table `text` names its image files, unlike a tracker's output."""
    headers = (cell for *_, cells in iterate_candidate_headers(text) for cell in cells)
    return bool(overrides["path"]) if "path" in overrides else any(is_spelling_of("path", cell) for cell in headers)
