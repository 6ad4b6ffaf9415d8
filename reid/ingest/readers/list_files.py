"""Reads benchmarks whose labels are in list files: VRU, UAV-VeID, VehicleID, VERI-Wild and VRIC."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path, PurePosixPath

from reid.data.manifest import DatasetManifest, ImageAnnotation, SplitCounts, SplitManifest, read_label_text
from reid.errors import UserError, format_truncated_list
from reid.ingest.file_listing import is_image, list_files_recursively

LIST_DIRECTORY = "train_test_split"

VRU = {
    "train": SplitCounts(7_085, 80_532),
    "small": SplitCounts(1_200, 13_920, 12_720, 1_200),
    "medium": SplitCounts(2_400, 27_345, 24_945, 2_400),
    "large": SplitCounts(8_000, 91_595, 83_595, 8_000),
}
UAV_VEID = {
    "train": SplitCounts(1_797, 18_709),
    "test": SplitCounts(2_208, 19_058, 16_850, 2_208),
    "val": SplitCounts(596, 4_150, 3_554, 596),
}
VEHICLE_ID = {
    "train": SplitCounts(13_164, 113_346),
    "small": SplitCounts(800, 6_493, 5_693, 800),
    "medium": SplitCounts(1_600, 13_377, 11_777, 1_600),
    "large": SplitCounts(2_400, 19_777, 17_377, 2_400),
}
VERI_WILD = {
    "train": SplitCounts(30_671, 277_797),
    "small": SplitCounts(3_000, 41_861, 3_000, 38_861),
    "medium": SplitCounts(5_000, 69_389, 5_000, 64_389),
    "large": SplitCounts(10_000, 138_517, 10_000, 128_517),
}


def _iterate_fields(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield `(line number, fields)` for each nonempty line of `file`, split on whitespace."""
    for line_number, line in enumerate(read_label_text(file).replace("\\", "/").splitlines(), 1):
        if fields := line.split():
            yield line_number, fields


def _read_list(file: Path, resolve_name: Callable[[str], str], notes: list[str]) -> list[ImageAnnotation]:
    """Read lines of image and identity. As in the weather paper's loaders, lines with no identity or -1 are skipped."""
    annotations, skipped_lines = [], []
    for line_number, (name, *labels) in _iterate_fields(file):
        if labels and labels[0] != "-1":
            annotations.append(ImageAnnotation(resolve_name(name), sys.intern(labels[0])))
        else:
            skipped_lines.append(str(line_number))
    if not annotations:
        raise UserError(f"{file} has no lines of an image and its identity.")
    if skipped_lines:
        notes.append(f"Left out lines of {file.name} with no identity, or -1: {format_truncated_list(skipped_lines)}.")
    return annotations


def _join_image_name(directory: str, stem: str) -> str:
    return f"{directory}/{stem}" if is_image(stem) else f"{directory}/{stem}.jpg"


def _read_pooled_benchmark(
    root: Path, image_directory: str, sizes: dict[str, int], draw_count: int, published_counts: dict[str, SplitCounts]
) -> DatasetManifest:
    """Read train_list.txt, and test_list_SIZE.txt for each split in `sizes`. Those lists do not assign roles."""
    notes: list[str] = []
    read_list = partial(_read_list, resolve_name=partial(_join_image_name, image_directory), notes=notes)
    train = read_list(root / LIST_DIRECTORY / "train_list.txt")
    files = {split: root / LIST_DIRECTORY / f"test_list_{size}.txt" for split, size in sizes.items()}
    splits = {
        split: SplitManifest(pool=read_list(file), draw_count=draw_count)
        for split, file in files.items()
        if file.exists()
    }
    return _build_manifest(root, train, splits, published_counts, notes)


def _build_manifest(
    root: Path,
    train: list[ImageAnnotation],
    splits: dict[str, SplitManifest],
    published_counts: dict[str, SplitCounts],
    notes: list[str],
) -> DatasetManifest:
    if missing_splits := [split for split in published_counts if split != "train" and split not in splits]:
        notes = [*notes, f"Found no lists for the splits: {format_truncated_list(missing_splits)}."]
    return DatasetManifest(root, train, splits, is_benchmark=True, published_counts=published_counts, notes=notes)


def _find_label_file(directory: Path, *names: str) -> Path:
    """Return the first of `names` that exists in `directory`."""
    for name in names:
        if (directory / name).is_file():
            return directory / name
    raise UserError(f"{directory} lacks the label file {' or '.join(names)}.")


def is_vru(root: Path) -> bool:
    return (root / "Pic").is_dir() or (root / LIST_DIRECTORY / "train.txt").is_file()


def read_vru(root: Path) -> DatasetManifest:
    if (root / LIST_DIRECTORY / "train.txt").is_file() and (root / "images_train").is_dir():
        return _read_weather_paper_vru(root)
    manifest = _read_pooled_benchmark(root, "Pic", {"small": 1200, "medium": 2400, "large": 8000}, 1, VRU)
    manifest.notes.append("The official lists name no gallery, so reid sampled one. It is not the weather paper's.")
    return manifest


def _read_weather_paper_vru(root: Path) -> DatasetManifest:
    notes: list[str] = []

    def read_list(name: str) -> list[ImageAnnotation]:
        return _read_list(root / LIST_DIRECTORY / f"{name}.txt", partial(_join_image_name, f"images_{name}"), notes)

    splits = {
        split: SplitManifest(read_list(f"query_{size}"), read_list(f"gallery_{size}"))
        for split, size in {"small": "small", "medium": "medium", "large": "big"}.items()
        if any((root / LIST_DIRECTORY / f"{role}_{size}.txt").exists() for role in ("query", "gallery"))
    }
    return _build_manifest(root, read_list("train"), splits, VRU, notes)


def is_vehicle_id(root: Path) -> bool:
    return (root / "image").is_dir() and (root / LIST_DIRECTORY).is_dir()


def read_vehicle_id(root: Path) -> DatasetManifest:
    sizes = {"small": 800, "medium": 1600, "large": 2400, "3200": 3200, "6000": 6000, "13164": 13164}
    return _read_pooled_benchmark(root, "image", sizes, 10, VEHICLE_ID)


def is_uav_veid(root: Path) -> bool:
    has_lists = any((root / name).is_file() for name in ("train_id_label.txt", "test_q_label.txt"))
    return (root / "UAV-labels").is_dir() or (has_lists and root.name != "UAV-labels")


def read_uav_veid(root: Path) -> DatasetManifest:
    list_directory = root / "UAV-labels" if (root / "UAV-labels").is_dir() else root
    notes: list[str] = []

    @cache
    def index_files_by_base_name() -> dict[str, list[str]]:
        files = defaultdict(list)
        for name in list_files_recursively(root):
            files[PurePosixPath(name).name].append(name)
        return files

    def resolve_name(directory: str, name: str) -> str:
        """The official directories are undocumented, so without the weather paper's `directory`, search by name."""
        base_name = PurePosixPath(name).name
        if os.path.isdir(root / directory):
            return f"{directory}/{base_name}"
        candidates = index_files_by_base_name().get(base_name, [name])
        candidates = [path for path in candidates if f"/{path}".endswith(f"/{name}")] or candidates
        if len(candidates) > 1:
            raise UserError(
                f"'{name}' could be any of {format_truncated_list(candidates)}. Put that list's images in "
                f"{root / directory}."
            )
        return candidates[0]

    def read_role(split: str, role: str) -> list[ImageAnnotation]:
        file = _find_label_file(list_directory, f"{split}_{role}_label.txt", f"{split}_{role[0]}_label.txt")
        return _read_list(file, partial(resolve_name, f"images_{role}_{split}"), notes)

    train = _read_list(list_directory / "train_id_label.txt", partial(resolve_name, "image_train"), notes)
    splits = {
        split: SplitManifest(read_role(split, "query"), read_role(split, "gallery"), is_validation=split == "val")
        for split in ("test", "val")
        if any(list_directory.glob(f"{split}_[qg]*_label.txt"))
    }
    return _build_manifest(root, train, splits, UAV_VEID, notes)


def is_veri_wild(root: Path) -> bool:
    return (root / "images").is_dir() and (root / LIST_DIRECTORY).is_dir()


def read_veri_wild(root: Path) -> DatasetManifest:
    list_directory = root / LIST_DIRECTORY
    resolve_name = partial(_join_image_name, "images/images" if (root / "images/images").is_dir() else "images")

    @cache
    def read_cameras() -> dict[str, str]:
        # Only the first two fields are used, so the encoding of the makes and models does not matter.
        file = _find_label_file(root, f"{LIST_DIRECTORY}/vehicle_info.txt", "vehicle_info.txt")
        rows = (line.split(";") for line in read_label_text(file, errors="replace").splitlines())
        return {resolve_name(row[0].strip()): sys.intern(row[1].strip()) for row in rows if len(row) > 1}

    def read_list(*file_names: str) -> list[ImageAnnotation]:
        file, annotations = _find_label_file(list_directory, *file_names), []
        for line_number, fields in _iterate_fields(file):
            name = resolve_name(fields[0])
            # The newer release numbers each list's vehicles from 0, so the identity is the directory's name.
            identity, slash, _ = fields[0].partition("/")
            camera = fields[2] if len(fields) > 2 else read_cameras().get(name)
            if not slash or camera is None:
                problem = "is not in vehicle_info.txt, which gives its camera" if slash else "is not VEHICLE/IMAGE"
                raise UserError(f"{file}, line {line_number}: '{fields[0]}' {problem}.")
            annotations.append(ImageAnnotation(name, sys.intern(identity), sys.intern(camera)))
        return annotations

    splits = {
        split: SplitManifest(
            read_list(f"test_{size}_id_query.txt", f"test_{size}_query.txt"),
            read_list(f"test_{size}_id.txt", f"test_{size}.txt"),
        )
        for split, size in {"small": 3000, "medium": 5000, "large": 10000}.items()
        if any(list_directory.glob(f"test_{size}[._]*"))
    }
    return _build_manifest(root, read_list("train_list_start0.txt", "train_list.txt"), splits, VERI_WILD, [])


def is_vric(root: Path) -> bool:
    return (root / "vric_train.txt").is_file() or (root / "probe_images").is_dir()


def read_vric(root: Path) -> DatasetManifest:
    def read_list(split: str) -> list[ImageAnnotation]:
        file, annotations = root / f"vric_{split}.txt", []
        for line_number, fields in _iterate_fields(file):
            if len(fields) != 3 or not (fields[1].isdecimal() and fields[2].isdecimal()):
                line = " ".join(fields)[:200]
                raise UserError(f"{file}, line {line_number}: expected a name, an identity and a camera, not '{line}'.")
            identity, camera = (sys.intern(str(int(field))) for field in fields[1:])
            annotations.append(ImageAnnotation(_join_image_name(f"{split}_images", fields[0]), identity, camera))
        if not annotations:
            raise UserError(f"{file} lists no images.")
        return annotations

    train = read_list("train")
    return _build_manifest(root, train, {"test": SplitManifest(read_list("probe"), read_list("gallery"))}, {}, [])
