"""Options and output that commands share."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reid.errors import UserError
from reid.utils.worker_context import set_worker_context

if TYPE_CHECKING:
    from reid.storage.paths import StoragePath
    from reid.storage.workspace import Workspace

DEFAULT_WORKSPACE = "reid-workspace"
TAR_COLUMNS = ("tar_1pct", "tar_0p1pct")
MAX_TABLE_WIDTH = 1_000_000  # The console width for tables, so that a narrow terminal truncates nothing.

WorkspaceOption = Annotated[
    str, typer.Option(envvar="REID_WORKSPACE", metavar="DIR", help="The directory or s3:// URI for data and results.")
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. The value is read as YAML.")
]
DeviceName = Annotated[
    str, typer.Option("--device", metavar="auto|cpu|cuda", help="auto selects a GPU if there is one.")
]
Address = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A running Ray cluster's head, or 'auto'.")]
SweepFile = Annotated[
    str, typer.Argument(metavar="FILE_OR_NAME", help="A sweep file, or a shipped sweep such as demo.")
]
SweepName = Annotated[str, typer.Argument(metavar="SWEEP", help="A launched sweep's name, or its file.")]
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A trial, a weight or ONNX file, or a checkpoint.")]
ModelMethod = Annotated[str | None, typer.Option(help="The method of an author's checkpoint, or your method's file.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")]


def open_workspace(workspace: str) -> "Workspace":
    """Open the workspace, and have the rest of the command read pretrained weights from it."""
    from reid.storage import workspace as workspace_module

    root = workspace_module.open_workspace(workspace)
    set_worker_context(workspace=root)
    return root


def resolve_output_file(path: Path, overwrite: bool, *suffixes: str) -> "StoragePath":
    """Validate an output `path`: it must end in one of `suffixes`, if any, and be new unless `overwrite` is set."""
    from reid.storage.paths import StoragePath

    if suffixes and path.suffix.lower() not in suffixes:
        raise UserError(f"Cannot write '{path}'. End the name with {' or '.join(suffixes)}.")
    if path.is_dir() or (path.exists() and not overwrite):
        raise UserError(f"{path} exists. Give another name{'' if path.is_dir() else ', or add --overwrite'}.")
    return StoragePath.from_uri(path)


def resolve_image_output(path: Path, overwrite: bool) -> "StoragePath":
    return resolve_output_file(path, overwrite, ".png", ".jpg", ".jpeg")


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]], labels: int = 1) -> str:
    """Render a table whose first `labels` columns are left-aligned. Cells are never truncated or parsed as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < labels else "right", no_wrap=True)
    for row in rows:
        table.add_row(*map(str, row))
    output = io.StringIO()
    console = Console(file=output, width=MAX_TABLE_WIDTH, height=1, color_system=None, markup=False, emoji=False)
    console.print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]], labels: int = 1) -> None:
    """Print `title`, unless it is empty, and then the table of `format_table` and a blank line."""
    if title:
        print(title)
    print(format_table(header, rows, labels), end="\n\n")


def print_scores(title: str, rows: Sequence[dict[str, Any]]) -> None:
    """Print the scores in `rows`, after a `test` column if they have a split and a `condition` if they have one."""
    from reid.evaluation.metrics import METRICS, format_metric_prefix

    label_columns = [name for name, key in (("test", "split"), ("condition", "condition")) if key in rows[0]]
    table = [
        [
            *(row.get(name) or format_metric_prefix(row) for name in label_columns),
            *(f"{row[name]:.1f}" for name in METRICS),
            *("-" if row.get(name) is None else f"{row[name]:.1f}" for name in TAR_COLUMNS),
            row["queries"],
            row["unmatched"],
        ]
        for row in rows
    ]
    print_table(title, [*label_columns, *METRICS, *TAR_COLUMNS, "queries", "unmatched"], table, len(label_columns))


def format_size(size: float) -> str:
    from rich.filesize import decimal

    return decimal(int(size))


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
