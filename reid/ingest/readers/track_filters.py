"""The rules that select which boxes of tracking data become images."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from reid.data.manifest import Box
from reid.errors import UserError, format_truncated_list, format_unknown_name

UNTRACKED_RULE = "with no track"
ALL_CLASSES = "all"
_VEHICLE_WORD = re.compile(r"(car|van|minivan|truck|lorry|bus|buse|minibus|vehicle|suv|sedan|pickup|taxi|trailer)s?")
_OTHER_CLASS_WORD = re.compile(r"person|people|pedestrian|rider|bicycle|bike|motor(cycle|bike)?|tricycle")


class SamplingRules(NamedTuple):
    frame_stride: int
    min_box_size: int  # Applies to the shorter side.
    max_box_size: int | None  # Applies to the longer side.

    def sample_frames(self, frames: Iterable[int]) -> set[int]:
        """Return the first of `frames`, and each later one that is `frame_stride` or more after the last returned."""
        sampled: list[int] = []
        for frame in sorted(frames):
            if not sampled or frame - sampled[-1] >= self.frame_stride:
                sampled.append(frame)
        return set(sampled)

    def find_violation(self, box: Box | None, is_frame_sampled: bool) -> str | None:
        """Return the description of the first rule that removes `box`, or None if it is kept."""
        if box:
            sides = (box[2] - box[0], box[3] - box[1])
            if min(sides) <= 0:
                return "with no area inside the frame"
            if min(sides) < self.min_box_size:
                return f"with a side under {self.min_box_size:,} px (--min-box-size)"
            if self.max_box_size and max(sides) > self.max_box_size:
                return f"with a side over {self.max_box_size:,} px (--max-box-size)"
        return None if is_frame_sampled else f"between sampled frames (--frame-stride {self.frame_stride:,})"


def is_untracked(track: str) -> bool:
    return track in ("", "-1", "-1.0")


def is_vehicle_class(name: str) -> bool:
    words = re.findall(r"[a-z]+", name.lower())
    return any(map(_VEHICLE_WORD.fullmatch, words)) and not {"person", "non"}.intersection(words)


def is_class_name(name: str) -> bool:
    """Return whether `name` is exactly a common object class, such as "car" or "person"."""
    return bool(_VEHICLE_WORD.fullmatch(name.lower()) or _OTHER_CLASS_WORD.fullmatch(name.lower()))


def select_classes(box_counts: Mapping[str, int], requested: Sequence[str]) -> set[str]:
    """Return the classes to keep.

    Args:
        box_counts: The number of boxes of each class. A class is a name, a number with no known name, or "".
        requested: The values of --classes. If empty, vehicle classes are kept, or the only class if it has no name.
    """
    by_lowercase = {name.lower(): name for name in sorted(box_counts)}
    if ALL_CLASSES in requested:
        return set(box_counts)
    if unknown := [name for name in requested if name not in by_lowercase]:
        raise UserError(f"--classes: {format_unknown_name('class', unknown[0], filter(None, by_lowercase))}")
    if requested:
        return {name for name in box_counts if name.lower() in requested}
    numbers = [name for name in box_counts if name.isdigit()]
    if len(numbers) <= 1 and all(name in ("", *numbers) for name in box_counts):
        return set(box_counts)
    if not numbers and (vehicles := set(filter(is_vehicle_class, box_counts))):
        return vehicles | {""}
    counts = format_truncated_list((f"{name} ({box_counts[name]:,} boxes)" for name in sorted(box_counts) if name), 30)
    raise UserError(
        f"The source does not say which of its classes are vehicles: {counts}. List them as in "
        f"--classes {','.join(sorted(filter(None, by_lowercase))[:2])}, or give --classes {ALL_CLASSES}."
    )


def format_removed_boxes(total_count: int, removed: Counter[str]) -> str:
    """Return a note with the number of boxes that each rule in `removed` took from `total_count`."""
    summary = f"Kept {total_count - removed.total():,} of {total_count:,} boxes."
    lines = [f"\n  {count:,} {rule}" for rule, count in removed.most_common()]
    return f"{summary} Removed:{''.join(lines)}" if removed else summary
