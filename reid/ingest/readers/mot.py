"""Reads MOTChallenge directories, and trackers' text files beside their frames or videos."""

import os
from collections import Counter
from functools import partial
from pathlib import Path

from reid.data.manifest import DatasetManifest, read_label_text
from reid.errors import UserError, format_truncated_list
from reid.ingest.file_listing import escape_surrogates, format_skipped_files, is_hidden, is_image, list_subdirectories
from reid.ingest.readers.csv_file import has_path_column
from reid.ingest.readers.options import ReaderOptions
from reid.ingest.readers.split_names import parse_split_directory
from reid.ingest.readers.table_text import is_number
from reid.ingest.readers.track_text import TrackColumns, find_table_start, locate_frames, read_track_text
from reid.ingest.readers.tracks import TRACK_OPTIONS, build_track_manifest
from reid.ingest.video import is_video

GROUND_TRUTH = "gt/gt.txt"
_LABEL_SUFFIXES = (".txt", ".csv", ".tsv")
_FRAME_DIRECTORIES = ("img1", "frames", "images", "img", "sequences", "videos")
_HEAD_CHARACTERS = 2**16


def is_track_text(file: Path, options: ReaderOptions) -> bool:
    """Return whether `file` starts like a tracker's output, and not like a table of image files."""
    try:
        with file.open(encoding=options.encoding, errors="replace") as stream:
            head = stream.read(_HEAD_CHARACTERS).removeprefix("\ufeff")
    except (LookupError, UnicodeError):  # `read_label_text` reports a wrong encoding.
        return False
    return find_table_start(head, options.column) is not None and not has_path_column(head, options.column)


def find_label_files(source: Path, options: ReaderOptions) -> list[Path]:
    """Return the label files of `source`: a label file, a video, or a directory of sequences."""
    if source.is_file():
        if not is_video(source.name):
            return [source]
        labels = [file for file in _list_text_files(source.parent) if is_track_text(file, options)]
        named_labels = [file for file in labels if file.stem == source.stem]
        return named_labels or (labels if len(labels) == len(_list_videos(source.parent)) == 1 else [])
    directories = _list_sequence_directories(source)
    if ground_truth := [directory / GROUND_TRUTH for directory in directories if (directory / GROUND_TRUTH).is_file()]:
        return ground_truth
    return [file for directory in directories for file in _list_text_files(directory) if is_track_text(file, options)]


def read_mot(source: Path, options: ReaderOptions) -> DatasetManifest:
    options.validate_only((*TRACK_OPTIONS, "root", "column", "first_frame"), "the format mot")
    if options.root and not options.root.exists():
        raise UserError(f"--root {options.root} does not exist.")
    source = Path(os.path.abspath(source))
    if not (label_files := find_label_files(source, options)):
        raise UserError(
            f"Found no tracks for {source}. Expected SEQUENCE/{GROUND_TRUTH}, or a text file with lines of frame, "
            "track, left, top, width and height that is named like its video or its directory of frames."
        )
    base = source if source.is_dir() else _get_sequence_directory(source)
    frames_root = options.root or (source if is_video(source.name) else None)
    root = Path(os.path.abspath(frames_root or base))
    root = root if root.is_dir() else root.parent

    label_counts = Counter(map(_get_sequence_directory, label_files))
    names = {file: _get_sequence_name(file, base, label_counts) for file in label_files}
    name_counts = Counter(names.values())
    notes: list[str] = []
    sources = []
    for file, name in names.items():
        relative_path = file.relative_to(base)
        is_only_label = label_counts[_get_sequence_directory(file)] == 1 and (not frames_root or len(names) == 1)
        frames = _find_frames(file, name, frames_root, base, is_only_label)
        unique_name = name if name_counts[name] == 1 else relative_path.as_posix().removesuffix(f"/{GROUND_TRUTH}")
        sequence = read_track_text(file, escape_surrogates(unique_name), options, partial(_get_columns, file), notes)
        sequence.split = parse_split_directory(relative_path.parts[0])
        sources.append((sequence, frames))
    if source.is_dir():
        notes += _describe_unused_files(source, {*label_files, *(frames for _, frames in sources)})
    manifest = build_track_manifest(root, locate_frames(sources, root, options, notes), options)
    manifest.notes += dict.fromkeys(notes)
    return manifest


def _get_columns(file: Path, cells: list[str]) -> TrackColumns:
    """Ground truth has 9 columns, ending in confidence, class and visibility. Trackers write 10, the last 3 being
    world coordinates, though many put the class in the eighth."""
    has_class = len(cells) > 7 and (not is_number(cells[7]) or float(cells[7].replace(",", ".")).is_integer())
    has_visibility = len(cells) == 9 and file.parent.name == "gt"
    class_names = {}
    if (names_file := file.with_name("labels.txt")).is_file():  # CVAT writes it, with class 1 on the first line.
        lines = read_label_text(names_file).splitlines()
        class_names = {str(number): line.strip() for number, line in enumerate(lines, 1) if line.strip()}
    return TrackColumns(
        confidence=6,
        category=7 if has_class else None,
        attributes={"visibility": 8} if has_visibility else {"confidence": 6},
        value_names={7: class_names},
    )


def _list_sequence_directories(source: Path) -> list[Path]:
    """Return `source`, its subdirectories, and the subdirectories of those that are named after splits."""
    children = list_subdirectories(source)
    split_directories = [child for child in children if parse_split_directory(child.name)]
    return [source, *children, *(child for parent in split_directories for child in list_subdirectories(parent))]


def _list_text_files(directory: Path) -> list[Path]:
    names = (name for name in sorted(os.listdir(directory)) if name.lower().endswith(_LABEL_SUFFIXES))
    return [directory / name for name in names if not is_hidden(name) and (directory / name).is_file()]


def _list_videos(directory: Path) -> list[Path]:
    return [directory / name for name in sorted(os.listdir(directory)) if is_video(name) and not is_hidden(name)]


def _has_images(directory: Path) -> bool:
    return directory.is_dir() and any(is_image(name) and not is_hidden(name) for name in os.listdir(directory))


def _get_sequence_directory(file: Path) -> Path:
    return file.parent.parent if file.parent.name in ("gt", "det") else file.parent


def _get_sequence_name(file: Path, base: Path, label_counts: Counter[Path]) -> str:
    """A sequence that has a directory of its own is named after it, and any other after its label file."""
    directory = _get_sequence_directory(file)
    is_own_directory = directory != base and label_counts[directory] == 1 and not _find_named_frames(file.stem, base)
    is_own_directory = is_own_directory and not parse_split_directory(directory.name)
    return directory.name if is_own_directory or file.stem in ("gt", "det") else file.stem


def _find_named_frames(name: str, directory: Path) -> Path | None:
    """Return the directory of frames or the video called `name`, in `directory` or in a usual subdirectory of it."""
    for parent in filter(Path.is_dir, (directory, *(directory / child for child in _FRAME_DIRECTORIES))):
        frame_directories = (parent / name / child for child in (*_FRAME_DIRECTORIES, ""))
        videos = (video for video in _list_videos(parent) if video.stem == name)
        if frames := next(filter(_has_images, frame_directories), None) or next(videos, None):
            return frames
    return None


def _find_frames(file: Path, name: str, frames_root: Path | None, base: Path, is_only_label: bool) -> Path:
    """Return the video or the directory of frames that the label `file` of the sequence `name` refers to."""
    if frames_root and frames_root.is_file():
        if not is_video(frames_root.name) or not is_only_label:
            raise UserError(f"--root {frames_root} must be a directory, or the video of a single label file.")
        return frames_root
    directory = frames_root or _get_sequence_directory(file)
    for parent in [directory] if frames_root else [directory, base]:
        if frames := _find_named_frames(name, parent) or _find_named_frames(file.stem, parent):
            return frames
    candidates = []
    if is_only_label:
        frame_directories = list(filter(_has_images, [directory, *list_subdirectories(directory)]))
        usual_directories = [path for path in frame_directories if path.name in _FRAME_DIRECTORIES]
        candidates = usual_directories or frame_directories + _list_videos(directory)
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise UserError(
            f"The frames of {file} could be {format_truncated_list(map(str, candidates))}. Choose with --root."
        )
    raise UserError(
        f"Found no frames for {file} in {directory}. Expected a video such as {name}.mp4 or a directory {name}/. "
        "--root gives the video, the directory of frames, or the directory that has one for each label file."
    )


def _describe_unused_files(source: Path, used: set[Path]) -> list[str]:
    unused: list[Path] = []
    for directory in _list_sequence_directories(source):
        unused += [path for path in (*_list_videos(directory), *_list_text_files(directory)) if path not in used]
        if (directory / "img1").is_dir() and directory / "img1" not in used:
            unused.append(directory)
    names = [path.relative_to(source).as_posix() for path in unused if path.parent.name != "gt"]
    return format_skipped_files(names, "or sequences that have no tracks")
