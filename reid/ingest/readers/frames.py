"""Maps the frame numbers of a label file to image files or to the frames of a video."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from reid.data.images import InvalidImageError, decode_image, read_file
from reid.errors import UserError
from reid.ingest.file_listing import format_skipped_files, is_hidden, is_image
from reid.ingest.readers.options import ReaderOptions
from reid.ingest.video import is_video, iterate_video_frames

_NUMBERED_STEM = re.compile(r"(.*?)(\d{1,9})(\D*)", re.ASCII)


def parse_frame_number(name: str) -> int | None:
    """Return the last number in the stem of the file `name`, if it has one."""
    match = _NUMBERED_STEM.fullmatch(Path(name).stem)
    return int(match[2]) if match else None


def infer_first_frame(frames: Iterable[int], options: ReaderOptions) -> int:
    """Return the number that labels give to the first frame: --first-frame, or 0 if it is in `frames`, or else 1."""
    if options.first_frame is not None:
        return options.first_frame
    return 0 if 0 in frames else 1


def list_frame_files(directory: Path, notes: list[str]) -> dict[int, str]:
    """Return file number -> file name for the frames in `directory`. Other files are reported in `notes`."""
    names = sorted(name for name in os.listdir(directory) if not is_hidden(name) and is_image(name))
    matches = {name: _NUMBERED_STEM.fullmatch(Path(name).stem) for name in names}
    patterns = Counter((match[1], match[3]) for match in matches.values() if match)
    pattern, count = patterns.most_common(1)[0] if patterns else (None, 0)
    if 2 * count <= len(names):
        example = f", but there are names like {', '.join(names[:2])}" if names else ", but it has no images"
        raise UserError(f"The frames in {directory} must differ only in their number, as in 000001.jpg{example}.")
    files: dict[int, str] = {}
    for name, match in matches.items():
        if match and (match[1], match[3]) == pattern and files.setdefault(int(match[2]), name) != name:
            raise UserError(f"{files[int(match[2])]} and {name} in {directory} are the same frame. Remove one.")
    notes += format_skipped_files(sorted(set(names) - set(files.values())), f"in {directory} that are not frames")
    return files


def map_frames_to_files(
    source: Path, root: Path, frames: Collection[int], first_frame: int, is_first_frame_known: bool, notes: list[str]
) -> dict[int, str]:
    """Return the file of each of `frames`, relative to `root`. A missing frame gets the name that it should have.

    Args:
        source: A video, or a directory of frames that are numbered from 0 or from 1.
        root: The manifest's root.
        frames: Frame numbers, as the labels give them.
        first_frame: The number that the labels give to the first frame.
        is_first_frame_known: False if `first_frame` is only the default.
        notes: Receives notes for the user.
    """
    prefix = os.path.relpath(source, root)
    if not source.is_dir():
        return dict.fromkeys(frames, prefix)
    files = list_frame_files(source, notes)
    first_file = 0 if 0 in files else 1
    if first_file == 0 and not is_first_frame_known and max(frames, default=0) <= max(files):
        raise UserError(
            f"The frames in {source} are numbered from 0, but no box is in frame 0. Add --first-frame 1 if the labels "
            f"call {files[0]} frame 1, as MOTChallenge does, or --first-frame 0 if they call it frame 0."
        )
    example = Path(next(iter(files.values())))
    match = _NUMBERED_STEM.fullmatch(example.stem)
    assert match
    names = {}
    for frame in frames:
        number = frame - first_frame + first_file
        name = files.get(number) or f"{match[1]}{number:0{len(match[2])}}{match[3]}{example.suffix}"
        names[frame] = os.path.normpath(f"{prefix}/{name}")
    return names


def read_frame_size(file: Path) -> tuple[int, int] | None:
    """Return the upright (width, height) of an image or a video, or None if it is unusable, which the scan reports."""
    if is_video(file.name):
        (load_frame,) = iterate_video_frames(file, [1])
        return None if isinstance(load_frame, InvalidImageError) else load_frame().size
    try:
        return decode_image(read_file(str(file))).size
    except InvalidImageError:
        return None
