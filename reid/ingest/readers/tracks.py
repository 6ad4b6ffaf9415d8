"""Turns tracked boxes, which all tracking formats are parsed into, into a manifest."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from reid.data.manifest import Box, DatasetManifest, ImageAnnotation
from reid.ingest.readers.frames import read_frame_size
from reid.ingest.readers.options import DEFAULT_FRAME_STRIDE, DEFAULT_MIN_BOX_SIZE, ReaderOptions
from reid.ingest.readers.split_names import build_manifest_from_splits, promote_validation_split
from reid.ingest.readers.table_text import intern_value
from reid.ingest.readers.track_filters import (
    UNTRACKED_RULE,
    SamplingRules,
    format_removed_boxes,
    is_untracked,
    select_classes,
)

TRACK_OPTIONS = ("classes", "frame_stride", "min_box_size", "max_box_size", "min_frame_gap")


class TrackedBox(NamedTuple):
    frame: int  # As the labels number it.
    track: str
    box: Box
    class_name: str = ""
    is_ignored: bool = False
    attributes: tuple[str, ...] = ()  # The values of `TrackedSequence.attribute_names`.


@dataclass
class TrackedSequence:
    name: str
    boxes: list[TrackedBox]
    attribute_names: tuple[str, ...] = ()
    shared_attributes: dict[str, str] = field(default_factory=dict)  # These apply to every box.
    split: str = ""  # "train", "val" or "test", if the source defines splits.
    files: dict[int, str] = field(default_factory=dict)  # Frame -> image or video, relative to the manifest's root.
    first_frame: int = 1


def build_track_manifest(root: Path, sequences: list[TrackedSequence], options: ReaderOptions) -> DatasetManifest:
    """Filter the boxes of `sequences` by `options`, and return them with one identity per sequence and track.

    The sequences' boxes are cleared as they are converted, which bounds memory.
    """
    rules = SamplingRules(
        options.frame_stride or DEFAULT_FRAME_STRIDE,
        DEFAULT_MIN_BOX_SIZE if options.min_box_size is None else options.min_box_size,
        options.max_box_size,
    )
    class_counts = Counter(box.class_name for sequence in sequences for box in sequence.boxes if not box.is_ignored)
    classes = select_classes(class_counts, options.classes)
    names = (name for sequence in sequences for name in (*sequence.shared_attributes, *sequence.attribute_names))
    attribute_names = tuple(dict.fromkeys(("sequence", "class", *names)))
    splits = {sequence.split for sequence in sequences}
    has_splits = "train" in splits and len(splits) > 1 and "" not in splits

    total_count = sum(len(sequence.boxes) for sequence in sequences)
    removed: Counter[str] = Counter()
    problems: list[str] = []
    by_split: dict[str, list[ImageAnnotation]] = defaultdict(list)
    for sequence in sequences:
        sizes = (read_frame_size(root / name) for name in islice(dict.fromkeys(sequence.files.values()), 10))
        frame_size = next(filter(None, sizes), None)
        problems += _find_coordinate_problems(sequence, frame_size)
        boxes = _filter_boxes(sequence, classes, rules, frame_size, removed)
        by_split[sequence.split if has_splits else ""] += _convert_boxes(sequence, boxes, attribute_names)

    manifest = build_manifest_from_splits(root, by_split)
    manifest.attribute_names, manifest.min_frame_gap = attribute_names, options.get_min_frame_gap()
    summary = format_removed_boxes(total_count, removed)
    manifest.notes += [f"Sequences: {len(sequences):,}. Each track of a sequence is one identity.", summary]
    manifest.problems += problems
    for split, annotations in by_split.items():
        if not annotations:
            manifest.problems.append(f"No box is left{f' in the split {split!r}' if split else ''}. {summary}")
    promote_validation_split(manifest)
    return manifest


def _find_coordinate_problems(sequence: TrackedSequence, frame_size: tuple[int, int] | None) -> Iterator[str]:
    boxes = [tracked.box for tracked in sequence.boxes]
    if boxes and all(max(box) <= 2 for box in boxes):
        yield f"The boxes of '{sequence.name}' look like fractions of the frame. Give them in pixels."
    elif frame_size and len(boxes) >= 10:
        width, height = frame_size
        could_be_corners = all(
            left < right - left <= width + 2 and top < bottom - top <= height + 2 for left, top, right, bottom in boxes
        )
        if could_be_corners and any(right > width or bottom > height for _, _, right, bottom in boxes):
            yield (
                f"The boxes of '{sequence.name}' look like left, top, right and bottom, not left, top, width and "
                "height. In a text file, say which with a header line, such as frame,id,x1,y1,x2,y2."
            )


def _filter_boxes(
    sequence: TrackedSequence,
    classes: set[str],
    rules: SamplingRules,
    frame_size: tuple[int, int] | None,
    removed: Counter[str],
) -> list[TrackedBox]:
    """Return the boxes of `sequence` that pass all rules, and count each other one in `removed`."""
    sampled_frames = rules.sample_frames({tracked.frame for tracked in sequence.boxes})
    width, height = frame_size or (2**31, 2**31)
    candidates = []
    for tracked in sequence.boxes:
        left, top, right, bottom = tracked.box
        clipped = (max(left, 0), max(top, 0), min(right, width), min(bottom, height))
        if tracked.is_ignored:
            removed["that the labels mark as ignored"] += 1
        elif tracked.class_name not in classes:
            removed[f"of the class '{tracked.class_name}' (--classes)"] += 1
        elif is_untracked(tracked.track):
            removed[UNTRACKED_RULE] += 1
        elif rule := rules.find_violation(clipped, tracked.frame in sampled_frames):
            removed[rule] += 1
        else:
            candidates.append(tracked)
    sequence.boxes = []

    by_frame = defaultdict(list)
    for tracked in candidates:
        by_frame[tracked.frame].append(tracked)
    boxes = []
    for frame_boxes in by_frame.values():
        unique = {(tracked.box, tracked.track): tracked for tracked in frame_boxes}
        track_counts = Counter(box for box, _ in unique)
        unambiguous = [tracked for tracked in unique.values() if track_counts[tracked.box] == 1]
        removed += Counter({"that repeat another box of their frame": len(frame_boxes) - len(unambiguous)})
        boxes += unambiguous
    return boxes


def _convert_boxes(
    sequence: TrackedSequence, boxes: list[TrackedBox], attribute_names: tuple[str, ...]
) -> Iterator[ImageAnnotation]:
    shared = dict.fromkeys(attribute_names, "") | sequence.shared_attributes | {"sequence": sequence.name}
    while boxes:
        frame, track, box, class_name, _, attributes = boxes.pop()
        values = shared | dict(zip(sequence.attribute_names, attributes, strict=True)) | {"class": class_name}
        yield ImageAnnotation(
            sequence.files[frame],
            intern_value(f"{sequence.name}/{track}"),
            box=box,
            sequence=sequence.name,
            frame=intern_value(frame - sequence.first_frame + 1),
            attributes=intern_value(tuple(values.values())),
        )
