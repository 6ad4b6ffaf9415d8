"""Reads benchmarks whose labels are in the file names: VeRi-776, VRAI and Market-style directories."""

import posixpath
import re
from dataclasses import replace
from pathlib import Path

from reid.data.manifest import DatasetManifest, ImageAnnotation, SplitCounts, SplitManifest
from reid.errors import UserError, format_truncated_list
from reid.ingest.file_listing import escape_surrogates, format_skipped_files, is_image, list_files_recursively
from reid.ingest.readers.cityflow import is_cityflow

VERI = {"train": SplitCounts(576, 37_778), "test": SplitCounts(200, 11_579, 1_678, 11_579)}
VRAI = {"train": SplitCounts(6_302, 66_113)}
MARKET = {"train": SplitCounts(751, 12_936), "test": SplitCounts(750, 19_281, 3_368, 15_913)}

IDENTITY_AND_CAMERA = r"(-?\d+)_[cC](\d+)"


def _read_directory(root: Path, directory: str, pattern: str, example: str, notes: list[str]) -> list[ImageAnnotation]:
    """Return the images in `root / directory`, whose names must match `pattern` with groups (identity, camera)."""
    if not (root / directory).is_dir():
        raise UserError(f"The directory {root / directory} is missing.")
    files = [f"{directory}/{name}" for name in list_files_recursively(root / directory)]
    notes += format_skipped_files([name for name in files if not is_image(name)])
    matches = {name: re.match(pattern, posixpath.basename(name)) for name in files if is_image(name)}
    if unmatched := [name for name, match in matches.items() if not match]:
        raise UserError(
            f"Names in {root / directory} should give identity and camera, as {example} does: "
            f"{escape_surrogates(format_truncated_list(unmatched))}."
        )
    return [ImageAnnotation(name, match[1], str(int(match[2]))) for name, match in matches.items() if match]


def drop_junk_images(splits: list[list[ImageAnnotation]]) -> list[str]:
    """Remove identity -1, Market-1501's label for junk, from each of `splits` in place. Returns notes for the user."""
    total_count = sum(map(len, splits))
    for annotations in splits:
        annotations[:] = [annotation for annotation in annotations if not re.fullmatch("-0*1", annotation.identity)]
    junk_count = total_count - sum(map(len, splits))
    return [f"Left out {junk_count:,} junk images (identity -1)."] if junk_count else []


def is_veri(root: Path) -> bool:
    return ((root / "image_query").is_dir() or (root / "image_test").is_dir()) and not is_cityflow(root)


def read_veri(root: Path) -> DatasetManifest:
    notes: list[str] = []
    train, query, gallery = (
        _read_directory(root, directory, IDENTITY_AND_CAMERA, "0701_c007_00012345_0.jpg", notes)
        for directory in ("image_train", "image_query", "image_test")
    )
    # Each query is also in the gallery under the same name. It is one image, so it gets one row of the index.
    gallery_by_name = {posixpath.basename(annotation.name): annotation for annotation in gallery}
    for index, annotation in enumerate(query):
        duplicate = gallery_by_name.get(posixpath.basename(annotation.name))
        if duplicate and _have_equal_content(root / annotation.name, root / duplicate.name):
            query[index] = duplicate
    splits = {"test": SplitManifest(query, gallery)}
    return DatasetManifest(root, train, splits, is_benchmark=True, published_counts=VERI, notes=notes)


def _have_equal_content(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and first.read_bytes() == second.read_bytes()


def is_vrai(root: Path) -> bool:
    has_vru_files = (root / "train_test_split").is_dir() or any(root.glob("images_query_*"))
    return (root / "train_annotation.pkl").is_file() or ((root / "images_train").is_dir() and not has_vru_files)


def read_vrai(root: Path) -> DatasetManifest:
    """Read the training images. The annotations are pickles, which can run code, so only file names are used."""
    notes = [
        "VRAI's test identities are withheld by its owners, so its test images cannot be scored and were not "
        "imported. --holdout 0.2 makes a labeled split from a fifth of the training identities."
    ]
    train = _read_directory(root, "images_train", r"(\d+)_(\d+)_\d+", "00000412_0002_00000007.jpg", notes)
    return DatasetManifest(root, train, is_benchmark=True, published_counts=VRAI, notes=notes)


def is_market(root: Path) -> bool:
    return (root / "bounding_box_train").is_dir() or (root / "bounding_box_test").is_dir()


def read_market(root: Path) -> DatasetManifest:
    notes: list[str] = []
    train, query, gallery = (
        _read_directory(root, directory, IDENTITY_AND_CAMERA, "0123_c4s2_056789_01.jpg", notes)
        for directory in ("bounding_box_train", "query", "bounding_box_test")
    )
    notes += drop_junk_images([train, query, gallery])
    # Identity 0 is a vehicle if it is queried. Otherwise it marks distractors, whatever it means in training.
    if all(int(annotation.identity) for annotation in query):
        gallery = [entry if int(entry.identity) else replace(entry, identity="distractor") for entry in gallery]
        if distractor_count := sum(annotation.identity == "distractor" for annotation in gallery):
            notes.append(f"Kept {distractor_count:,} distractors (identity 0) in the gallery, as one identity.")
    manifest = DatasetManifest(root, train, {"test": SplitManifest(query, gallery)}, notes=notes)
    if root.resolve().name.lower().startswith("market"):  # Any other tree is a user's own, in Market's layout.
        manifest.is_benchmark, manifest.published_counts = True, MARKET
    return manifest
