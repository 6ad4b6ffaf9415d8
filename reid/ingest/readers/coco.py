"""Reads COCO JSON files whose annotations have tracks."""

import json
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from reid.data.manifest import Box, DatasetManifest, read_label_text
from reid.errors import UserError
from reid.ingest.file_listing import is_hidden
from reid.ingest.label_checks import format_problems, truncate_problems
from reid.ingest.readers.frames import parse_frame_number
from reid.ingest.readers.options import ReaderOptions
from reid.ingest.readers.split_names import find_split_in_name
from reid.ingest.readers.table_text import build_box, intern_value
from reid.ingest.readers.tracks import TRACK_OPTIONS, TrackedBox, TrackedSequence, build_track_manifest

_TRACK_KEYS = ("track_id", "instance_id")
_FRAME_KEYS = ("frame_id", "frame_index", "frame")
_IGNORE_KEYS = ("iscrowd", "ignore")
# Scalar values under any other key of an annotation, an image or a video become attributes.
_STRUCTURAL_KEYS = {
    *(*_TRACK_KEYS, *_FRAME_KEYS, *_IGNORE_KEYS, "id", "image_id", "video_id", "category_id", "area", "keyframe"),
    *("name", "file_name", "width", "height", "license", "coco_url", "flickr_url", "prev_image_id", "next_image_id"),
}


class _Annotation(NamedTuple):
    image_id: Any
    category_id: Any
    track: str
    box: Box | None  # None if malformed.
    is_ignored: bool
    attributes: tuple[tuple[str, str], ...]


def find_coco_files(source: Path) -> list[Path]:
    """Return `source` if it is a file, or else the COCO files in it or in its `annotations` directory."""
    if source.is_file():
        return [source]
    files = []
    for file in sorted([*source.glob("*.json"), *source.glob("annotations/*.json")]):
        if not is_hidden(file.name) and file.is_file():
            with file.open("rb") as stream:
                if re.search(rb'"(images|annotations|videos|categories)"\s*:\s*\[\s*\{', stream.read(2**16)):
                    files.append(file)
    return files


def read_coco(source: Path, options: ReaderOptions) -> DatasetManifest:
    """Read one file, or a directory of files whose names give their splits."""
    options.validate_only((*TRACK_OPTIONS, "root"), "the format coco")
    source = Path(os.path.abspath(source))
    if not (files := find_coco_files(source)):
        raise UserError(f"{source} has no COCO file, as NAME.json or annotations/NAME.json.")
    directory = source if source.is_dir() else source.parent
    root = Path(os.path.abspath(options.root or (directory.parent if directory.name == "annotations" else directory)))
    sequences = []
    for file in files:
        try:
            content = json.loads(read_label_text(file, options.encoding), object_hook=_compact_annotation)
            sequences += _parse_sequences(file, content, root, f"{file.stem}/" if len(files) > 1 else "")
        except json.JSONDecodeError as error:
            raise UserError(f"{file} is not valid JSON: {error}.") from None
        except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
            cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{file} is not a COCO file with `images` and `annotations`: {cause}.") from None
        del content
    return build_track_manifest(root, sequences, options)


def _format_scalar(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _extract_attributes(entry: dict[str, Any]) -> dict[str, str]:
    nested = entry.get("attributes")
    values = entry | nested if isinstance(nested, dict) else entry
    return {
        intern_value(key.lower()): _format_scalar(value)
        for key, value in values.items()
        if key not in _STRUCTURAL_KEYS and isinstance(value, str | int | float)
    }


def _compact_annotation(entry: dict[str, Any]) -> Any:
    """Replace each annotation with a tuple while the file is parsed, which takes a fraction of the dict's memory."""
    if "image_id" not in entry:
        return entry
    nested = entry.get("attributes")
    values = nested | entry if isinstance(nested, dict) else entry
    track = next((values[key] for key in _TRACK_KEYS if values.get(key) is not None), "")
    numbers = entry.get("bbox")
    is_valid = isinstance(numbers, list) and len(numbers) == 4
    is_valid = is_valid and all(isinstance(number, int | float) and abs(number) < 1e9 for number in entry["bbox"])
    return _Annotation(
        intern_value(entry["image_id"]),
        entry.get("category_id"),
        intern_value(_format_scalar(track)),
        build_box(entry["bbox"], has_corners=False) if is_valid else None,
        any(values.get(key) not in (None, 0, "0", "false") for key in _IGNORE_KEYS),
        intern_value(tuple(_extract_attributes(entry).items())),
    )


def _parse_sequences(file: Path, content: dict[str, Any], root: Path, prefix: str) -> list[TrackedSequence]:
    """Return the sequences of one file. Names that are only unique within the file get `prefix`."""
    images, annotations = content["images"], content["annotations"]
    if not any(annotation.track for annotation in annotations):
        raise UserError(
            f"No annotation in {file} has a track_id, instance_id or attributes.track_id, so it does not say which "
            "boxes show the same vehicle."
        )
    class_names = {category["id"]: str(category["name"]) for category in content.get("categories") or []}
    videos = {video["id"]: video for video in content.get("videos") or []}
    image_directory = _find_image_directory(file, root, _get_file_name(images[0])) if images else ""
    problems: list[str] = []
    sequences: dict[str, TrackedSequence] = {}
    locations: dict[Any, tuple[TrackedSequence, int, dict[str, str]]] = {}
    for name, video, frames in _group_images(images, videos, file.stem, prefix):
        sequence = sequences[name] = TrackedSequence(name, [], split=find_split_in_name(file.stem), first_frame=0)
        for frame, image in frames:
            path = posixpath.normpath(posixpath.join(image_directory, _get_file_name(image)))
            path = os.path.relpath(path, root) if os.path.isabs(path) else path
            if sequence.files.setdefault(frame, path) != path:
                problems.append(f"{sequence.files[frame]} and {path} are both frame {frame} of '{name}'.")
            if image["id"] in locations:
                problems.append(f"More than one image has the id {image['id']}.")
            locations[image["id"]] = (sequence, frame, _extract_attributes(video) | _extract_attributes(image))

    keys = [key for *_, attributes in locations.values() for key in attributes]
    keys += [key for attributes in dict.fromkeys(entry.attributes for entry in annotations) for key, _ in attributes]
    attribute_names = tuple(dict.fromkeys(keys))
    annotation_count = len(annotations)
    annotations.reverse()
    while annotations:  # Popping frees each annotation as its box is created.
        index, annotation = annotation_count - len(annotations), annotations.pop()
        if annotation.image_id not in locations:
            problems.append(f"annotations[{index}] has the image_id {annotation.image_id}, which no image has.")
        elif annotation.box is None:
            problems.append(f"annotations[{index}] needs a bbox of four numbers: left, top, width and height.")
        else:
            sequence, frame, attributes = locations[annotation.image_id]
            attributes = attributes | dict(annotation.attributes)
            category = annotation.category_id
            class_name = class_names.get(category) or ("" if category is None else intern_value(str(category)))
            values = intern_value(tuple(attributes.get(name, "") for name in attribute_names))
            sequence.attribute_names = attribute_names
            sequence.boxes.append(
                TrackedBox(frame, annotation.track, annotation.box, class_name, annotation.is_ignored, values)
            )
    if problems:
        raise UserError(format_problems(file, truncate_problems(problems)))
    return list(sequences.values())


def _get_file_name(image: dict[str, Any]) -> str:
    return image["file_name"].replace("\\", "/")


def _group_images(
    images: list[dict[str, Any]], videos: dict[Any, dict[str, Any]], default_name: str, prefix: str
) -> Iterator[tuple[str, dict[str, Any], list[tuple[int, dict[str, Any]]]]]:
    """Yield `(sequence name, video entry, [(frame number, image)])` for each sequence.

    Images with no `video_id` form a sequence if their paths differ only in the frame number.
    """
    name_counts = Counter(video.get("name") for video in videos.values())
    groups = defaultdict(list)
    for image in images:
        stem = posixpath.splitext(_get_file_name(image))[0]
        video_id = image.get("video_id")
        groups[video_id, re.sub(r"\d+[^\d/]*$", "", stem) if video_id is None else ""].append(image)
    for (video_id, path_prefix), group in groups.items():
        video = videos.get(video_id, {})
        if video.get("name") and name_counts[video["name"]] == 1:
            name = str(video["name"])
        elif video_id is not None:
            name = f"{prefix}video{video_id}"
        else:
            name = f"{prefix}{path_prefix}" if len(groups) > 1 else default_name
        frames = []
        for image in group:
            frame = next((image[key] for key in _FRAME_KEYS if key in image), None)
            if frame is None and (frame := parse_frame_number(_get_file_name(image))) is None:
                raise ValueError(f"the image {image['file_name']} has neither a frame_id nor a number in its name")
            frames.append((int(frame), image))
        yield name, video, frames


def _find_image_directory(file: Path, root: Path, first_name: str) -> str:
    """Return the directory, relative to `root`, that the file names in the COCO `file` start from."""
    subset = file.stem.removeprefix("instances_")
    candidates = ("", subset, f"images/{subset}", "images", f"sequences/{subset}", "sequences", "frames", "data")
    return next((name for name in candidates if os.path.isfile(root / name / first_name)), "")
