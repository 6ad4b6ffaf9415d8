"""Reads a directory for each vehicle, optionally inside directories that are named after splits."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from reid.data.manifest import DatasetManifest, ImageAnnotation
from reid.errors import UserError, format_truncated_list
from reid.ingest.file_listing import escape_surrogates, format_skipped_files, is_image, list_files_recursively
from reid.ingest.readers.file_names import IDENTITY_AND_CAMERA, drop_junk_images
from reid.ingest.readers.options import ReaderOptions
from reid.ingest.readers.split_names import build_manifest_from_splits, parse_split_directory

_CAMERA_IN_NAME = re.compile(r"(?:^|[_-])c(?:am(?:era)?[_-]?)?(\d+)(?:s\d+)?[_.-]", re.IGNORECASE)
# Person_reID_baseline_pytorch's `prepare.py` writes these beside `train_all`, with copies of other images.
_DERIVED_DIRECTORIES = ("train", "val", "multi-query")


def read_directories(root: Path, options: ReaderOptions) -> DatasetManifest:
    """Read VEHICLE/IMAGE, SPLIT/VEHICLE/IMAGE, or SPLIT/IMAGE with identity and camera in each image's name."""
    ignores_cameras = dict(options.column) == {"camera": ""}
    options.validate_only(["column"] if ignores_cameras else [], "directories of vehicles")
    files = list_files_recursively(root)
    names = [name for name in files if "/" in name and is_image(name)]
    notes = format_skipped_files(sorted(set(files) - set(names)), "that are not a vehicle's image")
    if any(name.startswith("train_all/") for name in names):
        copies = {name for name in names if name.partition("/")[0] in _DERIVED_DIRECTORIES}
        notes += format_skipped_files(sorted(copies), "that repeat train_all/ or the queries")
        names = [name for name in names if name not in copies]
    if not names:
        raise UserError(f"{root} is not a known benchmark, and has no directory of images for each vehicle.")

    splits = _map_split_directories(root, {name.partition("/")[0] for name in names})
    by_split: dict[str, list[ImageAnnotation]] = defaultdict(list)
    unlabeled = []
    for name in names:
        top, *below = name.split("/")
        parts = below if splits else [top, *below]
        if len(parts) > 2:
            raise UserError(
                f"{escape_surrogates(str(root / name))} is not directly in a vehicle's directory, so its identity is "
                "unclear. Lay images out as VEHICLE/IMAGE or SPLIT/VEHICLE/IMAGE, or list them in a CSV."
            )
        if len(parts) == 2:
            by_split[splits.get(top, "")].append(ImageAnnotation(name, unicodedata.normalize("NFC", parts[0])))
        elif match := re.match(IDENTITY_AND_CAMERA, parts[0]):
            by_split[splits[top]].append(ImageAnnotation(name, match[1]))
        else:
            unlabeled.append(name)
    if unlabeled:
        raise UserError(
            f"{root} has directories named after splits, but nothing gives the identity of "
            f"{escape_surrogates(format_truncated_list(unlabeled, 5))}. Put each vehicle's images in a directory, "
            "list them in a CSV, or add the benchmark's label files and its --format."
        )
    if not ignores_cameras:
        notes += _assign_cameras(root, by_split)
    manifest = build_manifest_from_splits(root, by_split)
    manifest.notes += notes
    return manifest


def _map_split_directories(root: Path, directories: set[str]) -> dict[str, str]:
    """Return directory name -> split if all `directories` are named after splits, and {} if none is."""
    splits = {name: split for name in sorted(directories) if (split := parse_split_directory(name))}
    if splits and len(splits) < len(directories):
        raise UserError(
            f"{root} has directories named after splits ({format_truncated_list(splits)}) beside others "
            f"({format_truncated_list(sorted(directories - splits.keys()))}). Keep either splits or vehicles there."
        )
    if len(set(splits.values())) < len(splits):
        raise UserError(
            f"{root} has several directories for one split: {format_truncated_list(splits)}. Keep one each."
        )
    if {"query", "test"} <= set(splits.values()) and "gallery" not in splits.values():  # As in VeRi and Market.
        return {name: "gallery" if split == "test" else split for name, split in splits.items()}
    return splits


def _assign_cameras(root: Path, by_split: dict[str, list[ImageAnnotation]]) -> list[str]:
    """Set each annotation's camera from its file name, if the names give cameras. Returns notes for the user."""
    base_names = {entry.name: posixpath.basename(entry.name) for entries in by_split.values() for entry in entries}
    cameras = {name: str(int(match[1])) for name, base in base_names.items() if (match := _CAMERA_IN_NAME.search(base))}
    if len(cameras) < len(base_names):
        labeled = [name for name in cameras if re.match(IDENTITY_AND_CAMERA, base_names[name])]
        if labeled or 2 * len(cameras) > len(base_names):
            others = format_truncated_list(sorted(base_names.keys() - cameras.keys()), 5)
            raise UserError(
                escape_surrogates(
                    f"In {root}, names such as {(labeled or list(cameras))[0]} give a camera, but these do not: "
                    f"{others}. Rename them, or add `--column camera=` to use no cameras."
                )
            )
        return []
    junk_notes = drop_junk_images(list(by_split.values()))
    for entries in by_split.values():
        entries[:] = [replace(entry, camera=cameras[entry.name]) for entry in entries]
    example = next(iter(cameras))
    return [f"Cameras are taken from the file names: {example} is from camera {cameras[example]}.", *junk_notes]
