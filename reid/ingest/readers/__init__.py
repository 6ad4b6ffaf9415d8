"""Detects the format of a source, and reads it into a manifest."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from reid.data.manifest import DatasetManifest
from reid.errors import UserError, format_truncated_list, format_unknown_name
from reid.ingest.file_listing import list_subdirectories
from reid.ingest.readers import cityflow, coco, drone_tracks, file_names, list_files, mot
from reid.ingest.readers.csv_file import read_csv
from reid.ingest.readers.directories import read_directories
from reid.ingest.readers.options import ReaderOptions
from reid.ingest.video import is_video

type Reader = Callable[[Path, ReaderOptions], DatasetManifest]

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".rar", ".7z", ".xls", ".xlsx", ".ods")
_FILE_FORMATS = ("csv", "mot", "coco", "visdrone")


class Benchmark(NamedTuple):
    matches: Callable[[Path], bool]  # Whether a directory has this layout.
    read: Reader
    availability: str


def _without_options(read: Callable[[Path], DatasetManifest]) -> Reader:
    def read_benchmark(root: Path, options: ReaderOptions) -> DatasetManifest:
        options.validate_only((), "a benchmark of cropped images")
        return read(root)

    return read_benchmark


BENCHMARKS = {
    name: Benchmark(matches, _without_options(read), availability)
    for name, matches, read, availability in [
        ("vru", list_files.is_vru, list_files.read_vru, "VRU is an open download from its authors"),
        (
            "uav-veid",
            list_files.is_uav_veid,
            list_files.read_uav_veid,
            "UAV-VeID's authors send it after a signed agreement",
        ),
        ("veri-776", file_names.is_veri, file_names.read_veri, "VeRi-776's authors send it on request"),
        ("veri-wild", list_files.is_veri_wild, list_files.read_veri_wild, "VERI-Wild's authors send it on request"),
        ("vehicleid", list_files.is_vehicle_id, list_files.read_vehicle_id, "VehicleID's authors send it on request"),
        ("vrai", file_names.is_vrai, file_names.read_vrai, "VRAI is an open download from its authors"),
        ("market", file_names.is_market, file_names.read_market, "Market-1501 comes from its authors"),
        ("vric", list_files.is_vric, list_files.read_vric, "VRIC comes from its authors"),
        ("cityflow", cityflow.is_cityflow, cityflow.read_cityflow, "CityFlow comes from the AI City Challenge"),
    ]
} | {
    "visdrone": Benchmark(drone_tracks.is_visdrone, drone_tracks.read_visdrone, "VisDrone-MOT comes from its authors"),
    "uavdt": Benchmark(
        drone_tracks.is_uavdt, drone_tracks.read_uavdt, "UAVDT comes from its authors, for research only"
    ),
}
READERS: dict[str, Reader] = {
    "csv": read_csv,
    "folders": read_directories,
    "mot": mot.read_mot,
    "coco": coco.read_coco,
    **{name: benchmark.read for name, benchmark in BENCHMARKS.items()},
}


def read_source(source: Path, source_format: str | None, options: ReaderOptions) -> tuple[str, DatasetManifest]:
    """Return the format and the manifest of `source`. The format is detected if `source_format` is None."""
    if source_format is not None and source_format not in READERS:
        raise UserError(format_unknown_name("format", source_format, READERS))
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    if source.is_file():
        source_format = _detect_file_format(source, source_format, options)
    else:
        source_format, source = _detect_directory_format(source, source_format, options)
    return source_format, READERS[source_format](source, options)


def _detect_file_format(file: Path, source_format: str | None, options: ReaderOptions) -> str:
    if file.suffix.lower() in _ARCHIVE_SUFFIXES:
        raise UserError(f"{file} is not a CSV or a directory. Unpack an archive; save a spreadsheet as CSV.")
    if source_format is not None:
        if source_format not in _FILE_FORMATS:
            raise UserError(f"The format {source_format} needs a directory, but {file} is a file.")
        return source_format
    if file.suffix.lower() == ".json":
        return "coco"
    if is_video(file.name):
        return "mot"
    if not mot.is_track_text(file, options):
        return "csv"
    directory = file.absolute().parent
    if file.name.endswith(("_gt.txt", "_gt_whole.txt")) and directory.name == "GT":
        raise UserError(f"{file} is one of UAVDT's files. Give the directory that has {drone_tracks.UAVDT_FRAMES}.")
    return "visdrone" if directory.name == "annotations" and (directory.parent / "sequences").is_dir() else "mot"


def _detect_directory_format(source: Path, source_format: str | None, options: ReaderOptions) -> tuple[str, Path]:
    """Return the format and the root, which may be the subdirectory that a benchmark's archive unpacked into."""
    if source_format == "csv":
        raise UserError(f"{source} is a directory. Give the CSV file itself.")
    if source_format is not None and source_format not in BENCHMARKS:
        return source_format, source
    names = [source_format] if source_format else list(BENCHMARKS)
    for roots in ([source], list_subdirectories(source)):
        matches = [(name, root) for root in roots for name in names if BENCHMARKS[name].matches(root)]
        if len(matches) > 1:
            choices = format_truncated_list(f"{root} ({name})" for name, root in matches)
            raise UserError(f"{source} could be read as: {choices}. Give one directory, and --format if necessary.")
        if matches:
            return matches[0]
    if source_format:
        return source_format, source
    if mot.find_label_files(source, options):
        return "mot", source
    if coco.find_coco_files(source):
        return "coco", source
    if tables := sorted(source.glob("*.[cCtT][sS][vV]")):
        raise UserError(
            f"{source} holds {tables[0].name}. Give that file to use its labels, or add --format folders to take "
            "each directory as a vehicle."
        )
    return "folders", source
