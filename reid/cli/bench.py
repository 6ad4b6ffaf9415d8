"""The `bench` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from reid.cli.common import (
    DEFAULT_WORKSPACE,
    Assignments,
    DeviceName,
    Json,
    WorkspaceOption,
    format_size,
    print_json,
    print_table,
)
from reid.utils.logging import get_logger

if TYPE_CHECKING:
    from reid.benchmarks.timing import Measurement

logger = get_logger(__name__)

app = typer.Typer()

PART_HELP = (
    "training, prompts, embedding, weather, depth, decoding, scoring, memory, help or rewrites; repeat for more. "
    "Default: all but rewrites."
)


@app.command()
def bench(
    part: Annotated[
        list[str] | None,
        typer.Option(help=PART_HELP),
    ] = None,
    method: Annotated[list[str] | None, typer.Option(help="A method to time; repeat for more. Default: all.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Published sizes on a CPU too. A GPU always gets them.")] = False,
    compiles: Annotated[
        bool | None, typer.Option("--compile/--no-compile", help="As `resources.compile`, in a long trial.")
    ] = None,
    experimental: Annotated[bool, typer.Option("--experimental", help="As `resources.experimental`.")] = False,
    assignments: Assignments = None,
    device: DeviceName = "auto",
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Time this machine, beside a reference pipeline. It downloads nothing and stores nothing."""
    from pathlib import Path

    from reid.benchmarks.suite import run_benchmarks
    from reid.methods.registry import METHODS, MethodCode
    from reid.runtime.device import Device
    from reid.utils.config import parse_assignments

    selected_device = Device.select(device, compiles=compiles, experimental=experimental)
    codes = [MethodCode.find(name, Path()) for name in method or METHODS]
    settings = parse_assignments(assignments or [])
    measurements = []
    for row in run_benchmarks(part or [], codes, settings, selected_device, full or selected_device.is_gpu):
        comparison = f", beside {row.other:,.1f} for {row.beside}" if row.other else ""
        logger.info(f"{row.work}: {row.ours:,.1f} {row.unit}{comparison}")
        measurements.append(row)
    if as_json:
        print_json({"device": selected_device.name, "measurements": [row._asdict() for row in measurements]})
        return
    header = ["work", "unit", "beside", "reid", "other", "speed", "peak memory"]
    print_table(selected_device.name, header, [_format_row(row) for row in measurements], 3)


def _format_row(row: "Measurement") -> list[str]:
    comparison = ["", ""]
    if row.other:
        speedup = row.other / row.ours if row.unit == "hours" else row.ours / row.other
        comparison = [f"{row.other:,.1f}", f"{speedup:.2f}"]
    value = f"{row.ours:,.2f}" if row.ours < 10 else f"{row.ours:,.1f}"
    peak_memory = format_size(row.peak_bytes) if row.peak_bytes else ""
    return [row.work, row.unit, row.beside or "", value, *comparison, peak_memory]
