"""Reads, validates and crops the images of a manifest on all cores, in bounded memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self

from PIL import Image

from reid.data.images import (
    InvalidImageError,
    classify_brightness,
    compute_content_hash,
    decode_image,
    encode_png,
    read_file,
)
from reid.data.manifest import Box, ImageAnnotation
from reid.ingest.file_listing import escape_surrogates, is_unsupported_image
from reid.ingest.video import FrameLoader, is_video, iterate_video_frames
from reid.utils.concurrency import get_core_count, map_in_processes, map_in_threads
from reid.utils.logging import track_progress

# A worker's task ends with the file that reaches either limit.
TASK_IMAGES = 128
TASK_BYTES = 8 * 2**20


class ScannedImage(NamedTuple):
    encoded: bytes
    hash: str
    width: int
    height: int
    brightness: int
    mask: bytes | None = None
    frame_size: tuple[int, int] = (0, 0)  # (width, height) of the frame that the image was cropped from.

    @classmethod
    def from_image(cls, encoded: bytes, image: Image.Image, mask: bytes | None = None) -> Self:
        return cls(encoded, compute_content_hash(encoded), *image.size, classify_brightness(image), mask)


type ScanResult = ScannedImage | InvalidImageError
type ImageScanner = Callable[[Path, Sequence[ImageAnnotation]], Iterable[ScanResult]]
type _FileTask = tuple[str, list[Box | None]]  # A file's name, and its boxes; None stands for the whole image.


def scan_images(root: Path, annotations: Sequence[ImageAnnotation]) -> Iterator[ScanResult]:
    """Yield the image of each of `annotations`, or the reason why it is unusable.

    A frame is decoded once if its annotations are adjacent. Those of a video must be sorted by frame.
    """
    with track_progress("Reading images", len(annotations)) as advance:
        for video_name, group in groupby(annotations, _get_video_name):
            if video_name:
                batches = _scan_video(root / video_name, group)
            else:
                batches = map_in_processes(partial(_scan_files, str(root)), _build_tasks(str(root), group))
            for results in batches:
                advance(len(results))
                yield from results


def _get_video_name(annotation: ImageAnnotation) -> str:
    return annotation.name if annotation.frame and is_video(annotation.name) else ""


def _build_tasks(root: str, annotations: Iterable[ImageAnnotation]) -> list[list[_FileTask]]:
    tasks: list[list[_FileTask]] = [[]]
    image_count = byte_count = 0
    for name, group in groupby(annotations, lambda annotation: annotation.name):
        if image_count >= TASK_IMAGES or byte_count >= TASK_BYTES:
            tasks.append([])
            image_count = byte_count = 0
        boxes = [annotation.box for annotation in group]
        tasks[-1].append((name, boxes))
        path = os.path.join(root, name)
        image_count += len(boxes)
        byte_count += os.path.getsize(path) if os.path.isfile(path) else 0
    return tasks


def _scan_files(root: str, files: Sequence[_FileTask]) -> list[ScanResult]:
    results: list[ScanResult] = []
    for name, boxes in files:
        try:
            if escape_surrogates(name) != name:
                raise InvalidImageError("named with bytes that are not UTF-8; rename it")
            encoded = read_file(os.path.join(root, name))
            if is_unsupported_image(name) and encoded.startswith((b"II", b"MM")):
                # Most raw formats are TIFF containers, of which Pillow would decode only the thumbnail.
                raise InvalidImageError("a camera's raw file; convert it to JPEG or PNG")
            frame = decode_image(encoded)
        except InvalidImageError as error:
            results += [InvalidImageError(str(error))] * len(boxes)
        else:
            results += [_crop_box(frame, box) if box else ScannedImage.from_image(encoded, frame) for box in boxes]
    return results


def _scan_video(file: Path, annotations: Iterable[ImageAnnotation]) -> Iterator[list[ScanResult]]:
    """Decode `file` once, with FFmpeg's threads, while a thread pool converts and crops the labeled frames."""
    boxes = {
        frame: [annotation.box for annotation in group]
        for frame, group in groupby(annotations, lambda annotation: annotation.frame)
    }
    tasks = zip(iterate_video_frames(file, list(boxes)), boxes.values(), strict=True)
    return map_in_threads(_scan_video_frame, tasks, get_core_count())


def _scan_video_frame(task: tuple[FrameLoader | InvalidImageError, list[Box | None]]) -> list[ScanResult]:
    load_frame, boxes = task
    if isinstance(load_frame, InvalidImageError):
        return [load_frame] * len(boxes)
    frame = load_frame()
    return [_crop_box(frame, box or (0, 0, *frame.size)) for box in boxes]


def _crop_box(frame: Image.Image, box: Box) -> ScanResult:
    left, top, right, bottom = box
    if left >= right or top >= bottom:
        return InvalidImageError("a box with no area")
    left, top, right, bottom = max(left, 0), max(top, 0), min(right, frame.width), min(bottom, frame.height)
    if left >= right or top >= bottom:
        return InvalidImageError(f"a box outside the {frame.width} x {frame.height} frame")
    crop = frame.crop((left, top, right, bottom))
    return ScannedImage.from_image(encode_png(crop), crop)._replace(frame_size=frame.size)
