"""The names that sources give to splits, and the manifest that such splits define."""

import re
from collections.abc import Mapping
from pathlib import Path

from reid.data.manifest import DatasetManifest, ImageAnnotation, SplitManifest

SPLIT_NAMES = {
    "train": "train",
    "query": "query",
    "gallery": "gallery",
    "test": "test",
    "val": "val",
    "training": "train",
    "queries": "query",
    "probe": "query",
    "testing": "test",
    "valid": "val",
    "validation": "val",
}
# Words that benchmarks put beside a split's name, as in `train_images` and `bounding_box_test`.
_GENERIC_WORDS = re.compile(r"(image|img|crop)s?|set|data|split|bounding|box|all|dev|small|medium|big|large")


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def parse_split_directory(name: str) -> str:
    """Return the split that a directory called `name` holds, or "" if the name could be a vehicle's."""
    words = [word for word in _split_words(name) if not _GENERIC_WORDS.fullmatch(word)]
    return SPLIT_NAMES[words[0]] if words and all(word in SPLIT_NAMES for word in words) else ""


def find_split_in_name(name: str) -> str:
    """Return "train", "val" or "test" if exactly one is a word of `name`, as in `VisDrone2019-MOT-val`; else ""."""
    splits = {SPLIT_NAMES.get(word, "") for word in _split_words(name)} & {"train", "val", "test"}
    return splits.pop() if len(splits) == 1 else ""


def build_manifest_from_splits(root: Path, by_split: Mapping[str, list[ImageAnnotation]]) -> DatasetManifest:
    """Return the manifest of the annotations in `by_split`.

    Its keys are values of SPLIT_NAMES, "val query" and "val gallery"; or only "", if the source defines no splits.
    """
    if "" in by_split:
        return DatasetManifest(root, by_split[""], is_unsplit=True)
    manifest = DatasetManifest(root, by_split.get("train", []))
    for name, prefix in (("test", ""), ("val", "val ")):
        query, gallery, pool = (by_split.get(key, []) for key in (f"{prefix}query", f"{prefix}gallery", name))
        if pool and (query or gallery):
            manifest.problems.append(
                f"The splits mix '{name}' with 'query' or 'gallery'. Use 'query' and 'gallery' to fix their roles, "
                f"or '{name}' alone to have them sampled."
            )
        if query or gallery or pool:
            manifest.splits[name] = SplitManifest(query, gallery, pool, is_validation=name == "val")
    return manifest


def promote_validation_split(manifest: DatasetManifest) -> None:
    """Make the split "val" the test split if there is none, for formats that report their scores on it."""
    if list(manifest.splits) == ["val"]:
        manifest.splits = {"test": manifest.splits["val"]}
        manifest.splits["test"].is_validation = False
        manifest.notes.append("The source has no test split, so its validation split is imported as 'test'.")
