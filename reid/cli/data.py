"""`reid data`: import, list and inspect datasets."""

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reid.cli.common import (
    DEFAULT_WORKSPACE,
    Json,
    Overwrite,
    WorkspaceOption,
    open_workspace,
    print_json,
    print_table,
    resolve_image_output,
)
from reid.errors import UserError, format_truncated_list
from reid.utils.logging import get_logger

if TYPE_CHECKING:
    from reid.data.manifest import SplitCounts
    from reid.data.records import DatasetRecord

logger = get_logger(__name__)

app = typer.Typer(help="Import and inspect datasets.", no_args_is_help=True)


class IdentityScope(StrEnum):
    GLOBAL = "global"
    SEQUENCE = "sequence"


SOURCE_HELP = "A benchmark's directory, a CSV, a directory for each vehicle, or tracks with their frames or video."
FORMAT_HELP = (
    "csv, folders, mot, coco, visdrone, uavdt, vru, uav-veid, veri-776, veri-wild, vehicleid, vrai, vric, cityflow or "
    "market. Default: detect it."
)
HOLDOUT_HELP = "For data with no test split: the fraction or number of identities to hold out. Default: 0.2 if unsplit."
COLUMN_HELP = "Give a table's column a role, as in identity=vehicle_id. `camera=` means that no column has that role."
ROOT_HELP = "The directory that image paths start from; for tracks also their video or directory of frames."
SCOPE_HELP = "Whether equal identities in two sequences of a table are one vehicle (global) or two (sequence)."
CLASSES_HELP = "Tracks: the classes to keep, as in car,bus; or all. Default: vehicles."
STRIDE_HELP = "Tracks: keep every Nth frame. Default: 5; 1 for a table of files."
MIN_SIZE_HELP = "Tracks: drop boxes with a shorter side, in pixels. Default: 12; 0 for a table of files."
MAX_SIZE_HELP = "Tracks: drop boxes with a longer side, in pixels."
GAP_HELP = "Tracks: a match must be at least this many frames from its query. Default: 30."
FIRST_FRAME_HELP = "Tracks: the number that the labels give to the first frame. Default: 0 if they use it, else 1."
OVERLAP_HELP = "Drop training images that are byte-identical to validation or test images."


@app.command("import")
def import_source(
    source: Annotated[Path, typer.Argument(help=SOURCE_HELP)],
    name: Annotated[str, typer.Option(help="The dataset's name in sweeps.")],
    source_format: Annotated[str | None, typer.Option("--format", help=FORMAT_HELP)] = None,
    holdout: Annotated[float | None, typer.Option(min=0, max=1e9, help=HOLDOUT_HELP)] = None,
    weather: Annotated[str | None, typer.Option(help="SOURCE is a copy of NAME in this weather, of any name.")] = None,
    encoding: Annotated[str, typer.Option(help="A table's text encoding.")] = "utf-8",
    column: Annotated[list[str] | None, typer.Option(metavar="ROLE=HEADER", help=COLUMN_HELP)] = None,
    root: Annotated[Path | None, typer.Option(help=ROOT_HELP)] = None,
    identity_scope: Annotated[IdentityScope | None, typer.Option(case_sensitive=False, help=SCOPE_HELP)] = None,
    classes: Annotated[str | None, typer.Option(help=CLASSES_HELP)] = None,
    frame_stride: Annotated[int | None, typer.Option(min=1, max=10**9, help=STRIDE_HELP)] = None,
    min_box_size: Annotated[int | None, typer.Option(min=0, help=MIN_SIZE_HELP)] = None,
    max_box_size: Annotated[int | None, typer.Option(min=1, help=MAX_SIZE_HELP)] = None,
    min_frame_gap: Annotated[int | None, typer.Option(min=0, max=10**9, help=GAP_HELP)] = None,
    first_frame: Annotated[int | None, typer.Option(min=0, max=10**9, help=FIRST_FRAME_HELP)] = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Leave out unusable images, and record that.")] = False,
    drop_overlap: Annotated[bool, typer.Option("--drop-overlap", help=OVERLAP_HELP)] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Allow other content under an existing name.")] = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Validate a dataset and store it as Parquet shards."""
    from reid.data.dataset import SYNTHETIC, Dataset
    from reid.ingest.importer import import_dataset
    from reid.ingest.readers import read_source
    from reid.ingest.readers.columns import parse_column_options
    from reid.ingest.readers.options import ReaderOptions
    from reid.ingest.weather_copies import import_weather_copy

    workspace_root = open_workspace(workspace)
    if re.fullmatch(rf"{SYNTHETIC}(-\d*)*", name):
        raise UserError(f"The name '{name}' is reserved for the built-in dataset. Choose another.")
    options = ReaderOptions(
        encoding=encoding,
        root=root,
        column=parse_column_options(column or []),
        identity_scope=identity_scope,
        classes=tuple(filter(None, (part.strip().lower() for part in (classes or "").split(",")))),
        frame_stride=frame_stride,
        min_box_size=min_box_size,
        max_box_size=max_box_size,
        min_frame_gap=min_frame_gap,
        first_frame=first_frame,
    )
    if weather is not None:
        from reid.weather.names import parse_copy_name

        if skip_bad or drop_overlap or holdout is not None:
            raise UserError(
                "A weather copy takes its images and splits from the clean dataset: drop the other options."
            )
        options.validate_only(["root"], "--weather, since a copy takes its labels from the clean dataset")
        dataset = import_weather_copy(
            Dataset.open(workspace_root, name), parse_copy_name(weather), root or source, replace
        )
    else:
        source_format, manifest = read_source(source, source_format, options)
        dataset = import_dataset(
            workspace_root,
            name,
            manifest,
            source_format,
            holdout=holdout,
            skip_bad=skip_bad,
            drop_overlap=drop_overlap,
            replace=replace,
        )
    if as_json:
        print_json(_serialize_record(dataset.record) | {"attributes": dataset.attributes.column_names})
        return
    _print_record(dataset.record)
    if attribute_names := dataset.attributes.column_names:
        print(f"Attributes: {format_truncated_list(attribute_names, 30)}.")


@app.command("drop-overlap")
def drop_dataset_overlap(name: str, workspace: WorkspaceOption = DEFAULT_WORKSPACE, as_json: Json = False) -> None:
    """Drop an imported dataset's training images that are byte-identical to validation or test images."""
    from reid.ingest.importer import drop_stored_overlap

    record = drop_stored_overlap(open_workspace(workspace), name).record
    if as_json:
        print_json(_serialize_record(record))
    else:
        _print_record(record)


@app.command("list")
def print_datasets(workspace: WorkspaceOption = DEFAULT_WORKSPACE, as_json: Json = False) -> None:
    """List the workspace's datasets."""
    from reid.data.dataset import list_datasets

    records = list_datasets(open_workspace(workspace))
    if as_json:
        print_json([_serialize_record(record) for record in records])
    elif records:
        rows = [
            [
                record.name,
                record.source_format,
                format_truncated_list(record.splits),
                *_format_counts(record.train_counts)[:2],
            ]
            for record in records
        ]
        print_table("", ["name", "format", "splits", "training identities", "training images"], rows, 3)
    else:
        print("No datasets yet. Use `reid data import`, or the built-in dataset `synthetic`.")


@app.command("show")
def show_dataset(
    name: str,
    sheet: Annotated[Path | None, typer.Option(help="Where to save the contact sheet. Default: the workspace.")] = None,
    overwrite: Overwrite = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Print a dataset's counts, crop sizes, brightness classes and attributes, and render a contact sheet."""
    from reid.data.images import encode_for_filename
    from reid.ingest.synthetic import open_dataset
    from reid.visualization.dataset_summary import (
        compute_dataset_statistics,
        format_attribute_summary,
        render_sample_sheet,
    )

    dataset = open_dataset(open_workspace(workspace), name)
    statistics = compute_dataset_statistics(dataset)
    sheet_file = resolve_image_output(sheet, overwrite) if sheet else dataset.directory / "sheet.png"
    sheet_file.write_bytes(encode_for_filename(sheet_file.name, render_sample_sheet(dataset)))
    if as_json:
        print_json(_serialize_record(dataset.record) | statistics | {"sheet": str(sheet_file)})
        return
    _print_record(dataset.record)
    for side in ("width", "height"):
        print(f"Crop {side}: {{min}} to {{max}} px, median {{median}}".format(**statistics[side]))
    print("Brightness: " + ", ".join(f"{count:,} {label}" for label, count in statistics["brightness"].items()))
    print(f"Cameras: {statistics['cameras'] or 'not given'}")
    if attributes := statistics["attributes"]:
        print("Attributes:")
        for attribute_name, summary in attributes.items():
            print(f"  {attribute_name}: {format_attribute_summary(summary)}")
    print(f"Contact sheet: {sheet_file}")


def _serialize_record(record: "DatasetRecord") -> dict[str, Any]:
    return {
        "name": record.name,
        "format": record.source_format,
        "fingerprint": record.fingerprint,
        "train": {"identities": record.train_counts.identities, "images": record.train_counts.images},
        "splits": {
            name: split.counts._asdict() | split.model_dump(exclude={"counts"}) for name, split in record.splits.items()
        },
        "published": {name: counts._asdict() for name, counts in record.published.items()},
        "weather_copies": list(record.copies),
        "skipped": record.skipped,
        "notes": record.notes,
    }


def _format_counts(counts: "SplitCounts", published_counts: "SplitCounts | None" = None) -> list[str]:
    """Return one cell for each count, followed by any published count in brackets."""
    return [
        f"{count:,} ({published:,})" if published else f"{count:,}" if count else ""
        for count, published in zip(counts, published_counts or (0, 0, 0, 0), strict=True)
    ]


def _print_record(record: "DatasetRecord") -> None:
    from reid.data.protocol import format_exclusion_rule

    counts = {"train": record.train_counts} | {name: split.counts for name, split in record.splits.items()}
    protocols = {
        name: format_exclusion_rule(split.rule, split.min_frame_gap)
        + (f", {split.draws} draws" if split.draws > 1 else "")
        for name, split in record.splits.items()
    }
    rows = [
        [name, protocols.get(name, ""), *_format_counts(counts[name], record.published.get(name))] for name in counts
    ]
    title = f"{record.name} ({record.source_format})"
    if record.published:
        title += ", with published counts in brackets"
    print_table(title, ["split", "protocol", "identities", "images", "queries", "gallery"], rows, 2)
    for note in record.notes:
        print(note)
    for name, split in record.splits.items():
        if split.unmatched:
            print(f"{split.unmatched:,} queries of '{name}' have no true match, and are left out of its scores.")
        if split.overlap:
            print(
                f"{split.overlap:,} images of '{name}' are byte-identical to training images. "
                f"`reid data drop-overlap {record.name}` drops them from training."
            )
    if record.skipped:
        print(f"Skipped {len(record.skipped):,} unusable images: {format_truncated_list(record.skipped)}.")
    if record.copies:
        print(f"Imported weather copies: {format_truncated_list(record.copies)}.")
    if differing := [name for name in counts if record.published.get(name, counts[name]) != counts[name]]:
        logger.warning(
            f"Counts differ from the published ones in: {format_truncated_list(differing)}. Scores may "
            "not be comparable."
        )
