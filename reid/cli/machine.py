"""The `doctor` and `clean` commands."""

import sys
from typing import Annotated

import typer

from reid.cli.common import (
    DEFAULT_WORKSPACE,
    Address,
    Json,
    WorkspaceOption,
    format_size,
    open_workspace,
    print_json,
    print_table,
)

app = typer.Typer()


@app.command("doctor")
def check_environment(
    sweep: Annotated[str | None, typer.Argument(help="Also check that this sweep's weights are there.")] = None,
    address: Address = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Check GPUs, storage, weights and tracking, here and on every node of a cluster."""
    from reid.maintenance.doctor import run_diagnostics
    from reid.sweep.config import Sweep
    from reid.sweep.run import list_sweep_downloads

    root = open_workspace(workspace)
    nodes = run_diagnostics(root, address, list_sweep_downloads(Sweep.read(sweep, {}), root) if sweep else [])
    if as_json:
        print_json({node: [result._asdict() for result in results] for node, results in nodes.items()})
    else:
        for node, results in nodes.items():
            rows = [[result.check, "ok" if result.ok else "PROBLEM", result.detail] for result in results]
            print_table(node, ["check", "result", "detail"], rows, 3)
    if not all(result.ok for results in nodes.values() for result in results):
        raise typer.Exit(1)


@app.command("clean")
def clean_workspace(
    trials: Annotated[
        bool, typer.Option("--trials", help="Also delete trained models and checkpoints that no sweep uses.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Delete without asking.")] = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """List unused files that can be rebuilt without training, and delete them after confirmation."""
    from reid.maintenance.clean import find_unused_paths

    root = open_workspace(workspace)
    unused = find_unused_paths(root, include_trained=trials)
    rows = [{"path": root.get_relative_path(entry.path), "why": entry.reason, "bytes": entry.size} for entry in unused]
    total_size = format_size(sum(entry.size for entry in unused))
    if unused and not as_json:
        cells = [[row["path"], row["why"], format_size(entry.size)] for row, entry in zip(rows, unused, strict=True)]
        print_table("", ["path", "why", "size"], cells, 2)
        yes = yes or (sys.stdin.isatty() and typer.confirm(f"Delete these ({total_size})?"))
    if yes:
        for entry in unused:
            entry.path.delete()
    if as_json:
        print_json({"deleted": yes, "unused": rows})
        return
    if not unused:
        print("Nothing to free.")
    else:
        print(f"Freed {total_size}." if yes else f"Nothing was deleted. Add --yes to free {total_size}.")
    if not trials:
        print("Trained models were kept. Add --trials to list those that no sweep uses.")
