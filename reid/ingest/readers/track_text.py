"""Parses text files with one box per line: frame, track, left, top, width, height, then format-specific columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from reid.data.manifest import read_label_text
from reid.errors import UserError
from reid.ingest.label_checks import format_problems, truncate_problems
from reid.ingest.readers.columns import CORNERS, ColumnMapping, map_columns, normalize_header
from reid.ingest.readers.frames import infer_first_frame, map_frames_to_files
from reid.ingest.readers.options import ReaderOptions
from reid.ingest.readers.table_text import (
    SEPARATORS,
    build_box,
    intern_value,
    is_number,
    iterate_candidate_headers,
    iterate_rows,
    parse_integer,
    parse_number,
)
from reid.ingest.readers.tracks import TrackedBox, TrackedSequence

BOX_COLUMN_COUNT = 6
_CLASS_HEADERS = ("class", "classname", "classid", "cls", "category", "categoryid", "objectcategory", "label")
_CONFIDENCE_HEADERS = ("confidence", "conf", "score")


@dataclass(frozen=True)
class TrackColumns:
    """The meaning of a file's columns, by zero-based index."""

    frame: int = 0
    track: int = 1
    box: Sequence[int] = (2, 3, 4, 5)
    has_corners: bool = False
    confidence: int | None = None  # 0 marks a box as ignored.
    category: int | None = None
    attributes: Mapping[str, int] = field(default_factory=dict)
    value_names: Mapping[int, Mapping[str, str]] = field(default_factory=dict)  # Column -> code -> name.
    min_count: int = BOX_COLUMN_COUNT


class TableStart(NamedTuple):
    line_index: int  # Of the first box.
    separator: str
    cells: list[str]  # Of the first box, or of the header if there is one.
    mapping: ColumnMapping | None


def find_table_start(text: str, overrides: Mapping[str, str]) -> TableStart | None:
    """Locate the header or the first box in `text`. Returns None if it is not a tracker's output."""
    unknown_header: list[str] = []
    # A comma is tried after the separators with which it could be a decimal mark.
    for line_index, separator, cells in iterate_candidate_headers(text, f"{SEPARATORS[1:]}, "):
        while cells and not cells[-1]:
            cells.pop()
        if len(cells) < BOX_COLUMN_COUNT:
            continue
        if all(map(is_number, cells[:2])):
            if len(unknown_header) == len(cells):
                return TableStart(line_index, separator, unknown_header, map_columns(unknown_header, overrides))
            is_tracked = all(float(cell.replace(",", ".")).is_integer() for cell in cells[:2])
            return TableStart(line_index, separator, cells, None) if is_tracked else None
        cells = cells[1:] if cells[0] == "#" else cells  # The header that numpy.savetxt writes.
        if "frame" in (mapping := map_columns(cells, overrides)).indices and len(mapping.indices) > 2:
            return TableStart(line_index + 1, separator, cells, mapping)
        unknown_header = cells if separator != " " else unknown_header
    return None


def read_track_text(
    file: Path, name: str, options: ReaderOptions, get_columns: Callable[[list[str]], TrackColumns], notes: list[str]
) -> TrackedSequence:
    """Parse `file` as the sequence `name`, or raise one `UserError` with all its malformed lines.

    `get_columns` receives the first line's cells if the file has no header. A header's mapping is added to `notes`.
    """
    text = read_label_text(file, options.encoding)
    if not text.strip():
        return TrackedSequence(name, [])
    if not (start := find_table_start(text, options.column)):
        first_line = text.lstrip().partition("\n")[0][:200]
        raise UserError(
            f"{file} needs lines of frame, track, left, top, width and height, but starts with {first_line!r}."
        )
    if start.mapping:
        columns = _build_columns_from_header(file, start.mapping)
        notes.append(start.mapping.format_roles())
    elif options.column:
        raise UserError(f"--column names a header, but {file} has none.")
    else:
        columns = get_columns(start.cells)

    boxes: list[TrackedBox] = []
    problems: list[str] = []
    for line_number, cells in iterate_rows(text, start.separator, start.line_index, problems):
        try:
            if not cells[0].startswith("#"):
                boxes.append(_parse_box_line(cells, columns, len(start.cells)))
        except ValueError as error:
            problems.append(f"line {line_number}: {error}.")
    for role in ("sequence", "camera", "split"):
        if start.mapping and role in start.mapping.indices:
            index = list(columns.attributes.values()).index(start.mapping.indices[role])
            if len({box.attributes[index] for box in boxes}) > 1:
                problems.append(
                    f"'{start.mapping.get_header(role)}' has several values, but a file with no path column is one "
                    "sequence. Add a path column with each box's frame or video, or write one file for each."
                )
    if problems:
        raise UserError(format_problems(file, truncate_problems(problems)))
    if all(box.is_ignored for box in boxes) and file.name != "gt.txt" and "confidence" in columns.attributes:
        boxes = [box._replace(is_ignored=False) for box in boxes]  # Some trackers write 0 for "no confidence".
    return TrackedSequence(name, boxes, tuple(columns.attributes))


def _build_columns_from_header(file: Path, mapping: ColumnMapping) -> TrackColumns:
    roles = mapping.indices
    if "identity" in roles and normalize_header(mapping.get_header("identity")) == "label":
        ids = [index for index, header in enumerate(mapping.headers) if normalize_header(header) == "id"]
        if "track" in roles or ids:  # `label` is the class.
            del roles["identity"]
            roles.setdefault("track", ids[0] if ids else 0)
    if "identity" in roles and "track" in roles and normalize_header(mapping.get_header("identity")) != "id":
        mapping.problems.append("There is both an identity and a track column, which needs a path column too.")
    elif "identity" in roles:
        roles.setdefault("track", roles.pop("identity"))
    missing_roles = [role for role in ("frame", "track") if role not in roles]
    if missing_roles := missing_roles + ([] if mapping.box_roles else ["x", "y", "width", "height"]):
        options = " ".join(f"--column {role}=HEADER" for role in missing_roles)
        mapping.problems.append(f"The header is {', '.join(mapping.headers)[:300]!r}. Name its columns with {options}.")
    if mapping.problems:
        raise UserError(format_problems(file, mapping.problems))
    attributes = mapping.list_attribute_columns(including=("sequence", "camera", "split"))
    names = {normalize_header(name): name for name in attributes}
    category, confidence = (
        next((attributes.pop(names[header]) for header in headers if header in names), None)
        for headers in (_CLASS_HEADERS, _CONFIDENCE_HEADERS)
    )
    return TrackColumns(
        frame=roles["frame"],
        track=roles["track"],
        box=[roles[role] for role in mapping.box_roles],
        has_corners=mapping.box_roles == CORNERS,
        confidence=confidence,
        category=category,
        attributes=attributes if confidence is None else attributes | {"confidence": confidence},
        min_count=max(roles.values()) + 1,
    )


def _parse_box_line(cells: list[str], columns: TrackColumns, column_count: int) -> TrackedBox:
    if len(cells) < columns.min_count or any(cells[column_count:]):
        raise ValueError(f"{len(cells)} values, but {max(column_count, columns.min_count)} are expected")

    def get_value(index: int | None) -> str:
        if index is None or index >= len(cells):
            return ""
        value = _normalize_value(cells[index])
        return columns.value_names[index].get(value, value) if index in columns.value_names else value

    return TrackedBox(
        parse_integer(cells[columns.frame]),
        get_value(columns.track),
        build_box([parse_number(cells[index]) for index in columns.box], columns.has_corners),
        get_value(columns.category),
        get_value(columns.confidence) == "0",
        intern_value(tuple(map(get_value, columns.attributes.values()))),
    )


@lru_cache(maxsize=2**16)
def _normalize_value(cell: str) -> str:
    """Return a number in one canonical spelling, with "" for -1, which trackers write for "no value"."""
    if not is_number(cell):
        return cell
    number = float(cell.replace(",", "."))
    return "" if number == -1 else str(int(number)) if number.is_integer() else str(number)


def locate_frames(
    sources: list[tuple[TrackedSequence, Path]], root: Path, options: ReaderOptions, notes: list[str]
) -> list[TrackedSequence]:
    """Fill in `files` and `first_frame` of each sequence from its video or its directory of frames."""
    first_frame = infer_first_frame((box.frame for sequence, _ in sources for box in sequence.boxes), options)
    if first_frame == 0:
        notes.append("The labels count frames from 0.")
    is_known = options.first_frame is not None or first_frame == 0
    for sequence, source in sources:
        if frames := sorted({box.frame for box in sequence.boxes}):
            if frames[0] < first_frame:
                raise UserError(f"'{sequence.name}' has a frame {frames[0]}, but frames count from {first_frame}.")
            sequence.files = map_frames_to_files(source, root, frames, first_frame, is_known, notes)
            sequence.first_frame = first_frame
    return [sequence for sequence, _ in sources]
