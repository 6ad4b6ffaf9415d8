"""Reads the drone tracking benchmarks VisDrone-MOT and UAVDT."""

import os
import re
from collections import defaultdict
from pathlib import Path

from reid.data.manifest import DatasetManifest, read_label_text
from reid.errors import UserError, format_truncated_list
from reid.ingest.file_listing import format_skipped_files, is_hidden, list_subdirectories
from reid.ingest.readers.options import ReaderOptions
from reid.ingest.readers.split_names import find_split_in_name
from reid.ingest.readers.track_text import TrackColumns, locate_frames, read_track_text
from reid.ingest.readers.tracks import TRACK_OPTIONS, TrackedSequence, build_track_manifest


def _number_names(start: int, names: str) -> dict[str, str]:
    return {str(code): name for code, name in enumerate(names.split(), start)}


_VISDRONE_CLASSES = "ignored-region pedestrian people bicycle car van truck tricycle awning-tricycle bus motor other"
VISDRONE_COLUMNS = TrackColumns(
    confidence=6,
    category=7,
    attributes={"truncation": 8, "occlusion": 9},
    value_names={
        7: _number_names(0, _VISDRONE_CLASSES),
        8: _number_names(0, "none partial"),
        9: _number_names(0, "none partial heavy"),
    },
    min_count=8,
)
UAVDT_COLUMNS = TrackColumns(
    category=8,
    attributes={"out_of_view": 6, "occlusion": 7},
    value_names={
        6: _number_names(1, "none medium small"),
        7: _number_names(1, "none large medium small"),
        8: _number_names(1, "car truck bus"),
    },
    min_count=9,
)
# The meaning of the ten flags in SEQ_attr.txt, as (attribute, value).
UAVDT_FLAGS = [
    *(("weather", value) for value in ("daylight", "night", "fog")),
    *(("altitude", value) for value in ("low", "medium", "high")),
    *(("view", value) for value in ("front", "side", "bird")),
    ("duration", "long"),
]
UAVDT_FRAMES = "UAV-benchmark-M"


def _list_label_files(directory: Path, pattern: str) -> list[Path]:
    return sorted(file for file in directory.glob(pattern) if not is_hidden(file.name))


def _find_visdrone_roots(root: Path) -> list[Path]:
    """Return `root` or its subdirectories, one for each split. An archive may unpack into a directory of its name."""
    children = list_subdirectories(root)
    for candidates in ([root], [child / child.name if (child / child.name).is_dir() else child for child in children]):
        if roots := [path for path in candidates if (path / "sequences").is_dir()]:
            return roots
    return []


def is_visdrone(root: Path) -> bool:
    return any(any(path.glob("annotations/*.txt")) for path in _find_visdrone_roots(root))


def read_visdrone(source: Path, options: ReaderOptions) -> DatasetManifest:
    """Read one annotation file, the directory of one split, or a directory of those."""
    options.validate_only(TRACK_OPTIONS, "the format visdrone")
    source = Path(os.path.abspath(source))
    root = source.parent.parent if source.is_file() else source
    notes: list[str] = []
    sources, unlabeled = [], []
    for split_root in _find_visdrone_roots(root):
        files = [source] if source.is_file() else _list_label_files(split_root, "annotations/*.txt")
        for file in files:
            sequence = read_track_text(file, file.stem, options, lambda _: VISDRONE_COLUMNS, notes)
            sequence.split = find_split_in_name(split_root.name)
            sources.append((sequence, split_root / "sequences" / file.stem))
        if source.is_dir():
            names = {file.stem for file in files}
            unlabeled += [path.name for path in list_subdirectories(split_root / "sequences") if path.name not in names]
    if not sources:
        raise UserError(f"{root} has no VisDrone-MOT sequences: sequences/SEQUENCE/ with annotations/SEQUENCE.txt.")
    return _build_manifest(root, sources, unlabeled, options, notes)


def is_uavdt(root: Path) -> bool:
    return (root / UAVDT_FRAMES).is_dir() or (root / "M_attr").is_dir() or any(root.glob("UAV-benchmark-MOTD*"))


def read_uavdt(root: Path, options: ReaderOptions) -> DatasetManifest:
    options.validate_only(TRACK_OPTIONS, "the format uavdt")
    # Each of the three archives may unpack into a second directory of its own name.
    patterns = [f"{parent}GT/*_gt_whole.txt" for parent in ("", "UAV-benchmark-MOTD*/", "UAV-benchmark-MOTD*/*/")]
    if not (files := next(filter(None, (_list_label_files(root, pattern) for pattern in patterns)), None)):
        raise UserError(f"{root} lacks UAVDT's labels, UAV-benchmark-MOTD_v1.0/GT/SEQUENCE_gt_whole.txt.")
    frames_root = root / UAVDT_FRAMES
    frames_root = frames_root / UAVDT_FRAMES if (frames_root / UAVDT_FRAMES).is_dir() else frames_root
    attribute_files = {
        file.name.removesuffix("_attr.txt").strip(): file for file in _list_label_files(root, "M_attr/**/*_attr.txt")
    }
    names = [file.name.removesuffix("_gt_whole.txt") for file in files]
    if missing_names := [name for name in names if name not in attribute_files]:
        raise UserError(
            f"{root / 'M_attr'} lacks train/SEQUENCE_attr.txt or test/SEQUENCE_attr.txt for "
            f"{format_truncated_list(missing_names)}. They give UAVDT's split and weather, and are a separate download."
        )
    notes: list[str] = []
    sources = []
    for file, name in zip(files, names, strict=True):
        sequence = read_track_text(file, name, options, lambda _: UAVDT_COLUMNS, notes)
        sequence.split = find_split_in_name(attribute_files[name].parent.name)
        sequence.shared_attributes = _read_uavdt_flags(attribute_files[name])
        if (ignore_file := file.with_name(f"{name}_gt_ignore.txt")).is_file():
            _mark_ignored_boxes(sequence, read_track_text(ignore_file, name, options, lambda _: TrackColumns(), notes))
        sources.append((sequence, frames_root / name))
    unlabeled = [path.name for path in list_subdirectories(frames_root) if path.name not in names]
    return _build_manifest(root, sources, unlabeled, options, notes)


def _read_uavdt_flags(file: Path) -> dict[str, str]:
    """Return the sequence's attributes. Several flags of one attribute are joined, as in "front+side"."""
    flags = re.findall(r"[^\s,;]+", read_label_text(file))
    if len(flags) != len(UAVDT_FLAGS) or not set(flags) <= {"0", "1"}:
        raise UserError(f"{file} must have {len(UAVDT_FLAGS)} flags of 0 or 1, but has {','.join(flags)[:100]!r}.")
    values: dict[str, list[str]] = {name: [] for name, _ in UAVDT_FLAGS}
    for flag, (name, value) in zip(flags, UAVDT_FLAGS, strict=True):
        if flag == "1":
            values[name].append(value)
    values["duration"] = values["duration"] or ["short"]
    return {name: "+".join(parts) for name, parts in values.items()}


def _mark_ignored_boxes(sequence: TrackedSequence, ignored: TrackedSequence) -> None:
    """Mark each box of `sequence` that lies wholly inside one of the `ignored` regions of its frame."""
    regions = defaultdict(list)
    for region in ignored.boxes:
        regions[region.frame].append(region.box)
    for index, tracked in enumerate(sequence.boxes):
        left, top, right, bottom = tracked.box
        if any(x1 <= left and y1 <= top and right <= x2 and bottom <= y2 for x1, y1, x2, y2 in regions[tracked.frame]):
            sequence.boxes[index] = tracked._replace(is_ignored=True)


def _build_manifest(
    root: Path,
    sources: list[tuple[TrackedSequence, Path]],
    unlabeled: list[str],
    options: ReaderOptions,
    notes: list[str],
) -> DatasetManifest:
    if missing := [os.path.relpath(frames, root) for _, frames in sources if not frames.is_dir()]:
        raise UserError(
            f"{root} has labels but no frames for {format_truncated_list(missing)}. Unpack the frames there, or remove "
            "those sequences' label files."
        )
    manifest = build_track_manifest(root, locate_frames(sources, root, options, notes), options)
    manifest.notes += [*dict.fromkeys(notes), *format_skipped_files(unlabeled, "or sequences that have no tracks")]
    manifest.is_benchmark = not manifest.is_unsplit
    return manifest
