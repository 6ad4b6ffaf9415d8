"""The `status` command."""

import os
import shlex
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reid.cli.common import (
    DEFAULT_WORKSPACE,
    Json,
    SweepName,
    WorkspaceOption,
    format_duration,
    format_table,
    open_workspace,
    print_json,
)

if TYPE_CHECKING:
    from reid.storage.workspace import Workspace
    from reid.sweep_results.status import SweepStatus

app = typer.Typer()

WATCH_INTERVAL_SECONDS = 3


@app.command("status")
def show_status(
    name: SweepName,
    watch: Annotated[bool, typer.Option("--watch", help="Keep updating until the sweep has ended.")] = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Show each trial's state, epoch, speed and cause of failure, and the sweep's time left."""
    updates = _poll_status(open_workspace(workspace), name)
    status = next(updates)
    if watch and not status.is_finished:
        status = _watch_status(status, updates, as_json)
    if as_json:
        _print_status_json(status)
        return
    rows = status.build_rows()
    print(_format_trials(rows), end="\n\n")
    workspace_options = [] if workspace == _get_ambient_workspace() else ["--workspace", workspace]
    for row in rows:
        if row["failure"]:
            print(f"{row['trial']}: {row['failure']}")
            print(f"  Output:    {shlex.join(['reid', 'logs', row['trial'], *workspace_options])}")
            print(f"  Reproduce: {shlex.join(['reid', 'train', '--trial', row['trial'], *workspace_options])}")
    print(_format_summary(status))


def _get_ambient_workspace() -> str:
    return os.environ.get("REID_WORKSPACE") or DEFAULT_WORKSPACE


def _poll_status(workspace: "Workspace", name: str) -> Iterator["SweepStatus"]:
    """Yield the status now, and then at intervals until the sweep has ended."""
    from reid.sweep_results.status import SweepStatus
    from reid.sweep_results.sweep_record import open_sweep

    status = SweepStatus.load(workspace, open_sweep(workspace, name))
    yield status
    while not status.is_finished:
        time.sleep(WATCH_INTERVAL_SECONDS)
        status = SweepStatus.load(workspace, open_sweep(workspace, name), status)
        yield status


def _watch_status(first: "SweepStatus", updates: Iterator["SweepStatus"], as_json: bool) -> "SweepStatus":
    """Show each status until the final one, which is returned. A pipe gets a line for each change."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    status, last_summary = first, None
    is_terminal = sys.stdout.isatty() and not as_json
    with Live(console=Console(), transient=True, auto_refresh=False) if is_terminal else nullcontext() as live:
        while not status.is_finished:
            summary = _format_summary(status)
            if live:
                running_rows = [row for row in status.build_rows() if row["state"] == "running"]
                live.update(Text(f"{summary}\n\n{_format_trials(running_rows)}", no_wrap=True), refresh=True)
            elif as_json:
                _print_status_json(status)
            elif summary != last_summary:
                print(summary)
            sys.stdout.flush()
            status, last_summary = next(updates), summary
    return status


def _print_status_json(status: "SweepStatus") -> None:
    seconds_left = status.estimate_seconds_left()
    print_json({"name": status.record.name, "trials": status.build_rows(), "seconds_left": seconds_left})


def _get_displayed_state(row: dict[str, Any]) -> str:
    return "pruned" if row["state"] == "paused" and row.get("pruned") else row["state"]


def _format_trials(rows: list[dict[str, Any]]) -> str:
    cells = [
        [
            row["trial"],
            row["method"],
            _get_displayed_state(row),
            f"{row['epoch']}/{row['epochs']}",
            f"{row['images_per_second']:,.0f}" if row["images_per_second"] else "",
            format_duration(row["seconds_left"]) if row["seconds_left"] is not None else "",
        ]
        for row in rows
    ]
    return format_table(["trial", "method", "state", "epoch", "images/s", "left"], cells, 3)


def _format_summary(status: "SweepStatus") -> str:
    state_counts = Counter(map(_get_displayed_state, status.build_rows()))
    summary = f"{status.record.name}: " + ", ".join(f"{count:,} {state}" for state, count in state_counts.items())
    if (seconds := status.estimate_seconds_left()) is not None:
        summary += f"; about {format_duration(seconds)} of training left"
    return summary
