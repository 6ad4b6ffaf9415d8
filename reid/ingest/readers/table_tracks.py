"""Interprets the `sequence`, `track` and `frame` columns of a table, which select its identities and its protocol."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from reid.data.manifest import ImageAnnotation
from reid.ingest.label_checks import truncate_problems
from reid.ingest.readers.columns import ColumnMapping, is_spelling_of, normalize_header
from reid.ingest.readers.frames import infer_first_frame, parse_frame_number
from reid.ingest.readers.options import ReaderOptions
from reid.ingest.readers.table_text import parse_integer
from reid.ingest.readers.track_filters import (
    UNTRACKED_RULE,
    SamplingRules,
    format_removed_boxes,
    is_class_name,
    is_untracked,
)
from reid.ingest.video import is_video

_SEQUENCE_NAME = re.compile(r".*(seq|flight|video|clip|mvi_|dji_|mot\d).*|M\d{4}|uav\d{7}.*", re.IGNORECASE)


@dataclass(slots=True)
class TableRow:
    line_number: int
    annotation: ImageAnnotation
    splits: tuple[str, ...]
    frame: str  # The unparsed cell, which is only an attribute unless the table is tracking data.


@dataclass
class ResolvedTable:
    rows: list[TableRow]
    min_frame_gap: int = 0
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def resolve_tracks(rows: list[TableRow], mapping: ColumnMapping, options: ReaderOptions) -> ResolvedTable:
    """Finalize the identity, track, sequence and frame of the annotations in `rows`.

    The table is tracking data, scored with a frame gap, if it has frames or per-sequence identities and no identity
    has two cameras, tracks or sequences to be matched across. Otherwise a sequence counts as a track.
    """
    table = ResolvedTable(rows)
    is_per_sequence = _resolve_identity_scope(table, mapping, options)
    sources = {(a.identity, a.camera, a.track, a.sequence) for a in (row.annotation for row in rows)}
    has_one_source = len(sources) == len({identity for identity, *_ in sources})
    is_tracking = has_one_source and (is_per_sequence or "frame" in mapping.indices)
    supported = ["root", "column", "identity_scope"]
    if is_tracking or any(is_video(row.annotation.name) for row in rows):
        supported.append("first_frame")
        _assign_frames(table, mapping, options)
    if is_tracking:
        options.validate_only([*supported, "frame_stride", "min_box_size", "max_box_size", "min_frame_gap"], "a table")
        table.min_frame_gap = options.get_min_frame_gap()
        _filter_rows(table, SamplingRules(options.frame_stride or 1, options.min_box_size or 0, options.max_box_size))
        return table
    if not table.problems:
        options.validate_only(supported, "this table, which needs a frame column and one track per vehicle for that")
    if "sequence" in mapping.indices:
        is_used = options.column.get("track") != ""
        for row in rows:
            parts = (row.annotation.sequence if is_used else "", row.annotation.track)
            row.annotation = replace(row.annotation, track="/".join(filter(None, parts)), sequence="")
        if is_used:
            table.notes.append(
                f"Images with different values of '{mapping.get_header('sequence')}' are in different tracks."
            )
    return table


def _resolve_identity_scope(table: ResolvedTable, mapping: ColumnMapping, options: ReaderOptions) -> bool:
    """Return whether identities are per sequence, and if so, prefix each with its sequence."""
    roles = mapping.indices
    header = mapping.get_header("identity" if "identity" in roles else "track")
    has_boxes = bool(mapping.box_roles)
    has_frames = has_boxes or "frame" in roles
    is_track_number = "identity" not in roles or is_spelling_of("track", header)
    identities = {row.annotation.identity for row in table.rows}
    if (
        normalize_header(header) in ("label", "id")
        and "identity" not in options.column
        and ((identities and all(map(is_class_name, identities))) or ("track" in roles and has_frames))
    ):
        table.problems.append(
            f"The column '{header}' may be a class or a row number, not an identity. Name the column that tells "
            f"vehicles apart with --column identity=HEADER, even if it is '{header}'."
        )
        return False

    def get_sequence(annotation: ImageAnnotation) -> str:
        if is_track_number and annotation.sequence and annotation.camera:  # A tracker runs on one camera's video.
            return f"{annotation.sequence}/{annotation.camera}"
        if annotation.sequence or annotation.camera:
            return annotation.sequence or annotation.camera
        return annotation.name if is_video(annotation.name) else os.path.dirname(annotation.name) if has_boxes else ""

    if options.identity_scope is None and not is_track_number:
        sequences = _find_restarting_sequences(table.rows, get_sequence)
        is_tracker_output = has_frames or "sequence" in roles or all(map(_SEQUENCE_NAME.fullmatch, sequences))
        if sequences and is_tracker_output:
            table.problems.append(
                f"The numbers in '{header}' start again in '{sequences[0]}' and in '{sequences[1]}', as a tracker's "
                "do. If equal numbers there are different vehicles, add --identity-scope sequence; if they are the "
                "same vehicle, add --identity-scope global."
            )
        return False
    if options.identity_scope == "global":
        return False
    labels: dict[tuple[str, str], tuple[str, str]] = {}  # Shares the strings between rows.
    for row in table.rows:
        sequence, number = get_sequence(row.annotation), row.annotation.identity
        sequence, identity = labels.setdefault((sequence, number), (sequence, f"{sequence}/{number}".lstrip("/")))
        row.annotation = replace(row.annotation, identity=identity, sequence=sequence)
    table.notes.append(f"Identities are per sequence: equal values of '{header}' in two sequences are two vehicles.")
    return True


def _find_restarting_sequences(rows: list[TableRow], get_sequence: Callable[[ImageAnnotation], str]) -> list[str]:
    """Return the sequences whose identities are numbers that count up from 0 or 1, if two or more share numbers."""
    numbers: dict[str, set[int]] = defaultdict(set)
    for sequence, identity in {(get_sequence(row.annotation), row.annotation.identity) for row in rows}:
        if not re.fullmatch(r"-1|\d{1,9}(\.0)?", identity):
            return []
        numbers[sequence].add(parse_integer(identity))
    restarting = {name: values - {-1} for name, values in numbers.items() if len(values) > 1 and values & {0, 1}}
    counts = Counter(number for values in restarting.values() for number in values)
    return sorted(restarting) if max(counts.values(), default=0) > 1 else []


def _assign_frames(table: ResolvedTable, mapping: ColumnMapping, options: ReaderOptions) -> None:
    names = sorted({row.annotation.name for row in table.rows})
    if "frame" in mapping.indices:
        frames, problems = [], []
        for row in table.rows:
            try:
                frames.append(parse_integer(row.frame))
            except ValueError as error:
                frames.append(1)
                problems.append(
                    f"line {row.line_number}: frame {error}. If it is no frame number, add `--column frame=`."
                )
        table.problems += truncate_problems(problems)
    else:
        numbers = {name: parse_frame_number(name) if mapping.box_roles else None for name in names}
        if any(map(is_video, names)) or (None in numbers.values() and options.get_min_frame_gap() > 1):
            table.problems.append(
                "Each vehicle has one track, so its matches must be some frames apart, but the table has no frame "
                "column. Add one, or add --min-frame-gap 0 to let neighboring frames match."
            )
        elif None in numbers.values():
            numbers = {name: rank for rank, name in enumerate(names, 1)}
        else:
            table.notes.append("Frame numbers are taken from the file names.")
        frames = [numbers[row.annotation.name] or 0 for row in table.rows]
    first_frame = infer_first_frame(frames, options)
    if min(frames, default=first_frame) < first_frame:
        table.problems.append(f"There is a frame {min(frames)}, but frames count from {first_frame} (--first-frame).")
    for row, frame in zip(table.rows, frames, strict=True):
        row.annotation = replace(row.annotation, frame=frame - first_frame + 1)


def _filter_rows(table: ResolvedTable, rules: SamplingRules) -> None:
    frames = defaultdict(set)
    for row in table.rows:
        frames[row.annotation.sequence].add(row.annotation.frame)
    sampled_frames = {sequence: rules.sample_frames(numbers) for sequence, numbers in frames.items()}
    removed: Counter[str] = Counter()
    kept_rows = []
    for row in table.rows:
        annotation = row.annotation
        if is_untracked(annotation.identity.rpartition("/")[2]):
            removed[UNTRACKED_RULE] += 1
        elif rule := rules.find_violation(annotation.box, annotation.frame in sampled_frames[annotation.sequence]):
            removed[rule] += 1
        else:
            kept_rows.append(row)
    table.notes.append(format_removed_boxes(len(table.rows), removed))
    if table.rows and not kept_rows:
        table.problems.append(table.notes[-1])
    table.rows = kept_rows
