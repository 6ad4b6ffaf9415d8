"""The `sweep`, `fetch` and `schema` commands."""

import shlex
from collections import Counter
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any

import typer

from reid.cli.common import (
    DEFAULT_WORKSPACE,
    Address,
    Assignments,
    Json,
    SweepFile,
    WorkspaceOption,
    format_duration,
    format_size,
    open_workspace,
    print_json,
    print_table,
)
from reid.utils.logging import get_logger

logger = get_logger(__name__)

app = typer.Typer()

MAX_LISTED_TRIALS = 200


@app.command("sweep")
def launch_sweep(
    file_or_name: SweepFile,
    address: Address = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and change nothing.")] = False,
    replaces_record: Annotated[
        bool, typer.Option("--replace", help="Discard the record of earlier launches under this sweep's name.")
    ] = False,
    assignments: Assignments = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Run a sweep's missing trials, on an embedded Ray cluster unless --address is given."""
    from reid.report.summary import build_summary_tables
    from reid.sweep.config import Sweep
    from reid.sweep.run import dry_run_sweep, run_sweep
    from reid.utils.config import parse_assignments

    root = open_workspace(workspace)
    sweep = Sweep.read(file_or_name, parse_assignments(assignments or []))
    sweep = replace(sweep, replaces_record=replaces_record)
    if dry_run:
        (print_json if as_json else _print_plan)(dry_run_sweep(sweep, root))
        return
    try:
        result = run_sweep(sweep, root, address)
    except KeyboardInterrupt:
        logger.info("Stopped. Run the same command to continue.")
        raise typer.Exit(130) from None

    results_file = root.get_results_file(sweep.config.name)
    if as_json:
        summary = {
            "name": sweep.config.name,
            "results": result.rows,
            "failed": result.failures,
            "csv": str(results_file),
        }
        print_json(summary | ({"search": result.search} if result.search else {}))
    elif result.search:
        _print_search(result.search)
        print(f"Results: {results_file}\nFor figures and parameter importance: reid report {sweep.config.name}")
    else:
        for table in build_summary_tables(root, result.record):
            print_table(table.title, table.header, table.text_rows, table.label_column_count)
        print(f"Results: {results_file}\nFor intervals, figures and LaTeX: reid report {sweep.config.name}")
    if result.failures:
        logger.error(
            f"{len(result.failures):,} trials failed; `reid status {sweep.config.name}` says why. Run again to retry."
        )
        raise typer.Exit(1)


def _print_plan(plan: dict[str, Any]) -> None:
    trials = plan["trials"]
    columns = [*(key for key in trials[0] if key != "trial"), "trial"]
    rows = [["" if trial[key] is None else trial[key] for key in columns] for trial in trials[:MAX_LISTED_TRIALS]]
    print_table("", columns, rows, len(columns))
    if len(trials) > MAX_LISTED_TRIALS:
        print(f"... and {len(trials) - MAX_LISTED_TRIALS:,} more, which --json lists.")
    actions = Counter(trial["action"] for trial in trials)
    print(
        f"{plan['name']}: {len(trials):,} trials; {actions['train']:,} to train, {actions['evaluate']:,} only to "
        f"evaluate, {actions['done']:,} done."
    )
    if "search" in plan:
        rung_sizes = ", ".join(f"{size:,}" for size in plan["search"])
        print(f"That is one fully trained candidate per method. Each method's rungs have {rung_sizes} candidates.")
    if plan["disk_bytes"]:
        print(f"Disk: about {format_size(plan['disk_bytes'])} more.")
    for device, hours in plan["hours"].items():
        print(f"Training: about {format_duration(3600 * hours)} on one {device}.")
    if blocked_count := plan["not_estimated"]["disk"]:
        print(f"No estimate of disk or time for {blocked_count:,} trials whose dataset is not in the workspace yet.")
    if untimed_count := plan["not_estimated"]["hours"] - blocked_count:
        print(f"No estimate of time for {untimed_count:,} trials, until one of the same method and size has finished.")
    for line in plan["missing"]:
        print(line)


def _print_search(search: dict[str, Any]) -> None:
    from reid.utils.config import format_value

    for method, group in groupby(search["candidates"], key=lambda candidate: candidate["method"]):
        candidates = list(group)
        rung_count = max(len(candidate["scores"]) for candidate in candidates)
        setting_names = list(candidates[0]["settings"])
        rows = []
        for candidate in candidates:
            values = [format_value(candidate["settings"][name]) for name in setting_names]
            scores = ["failed" if score is None else f"{score:.1f}" for score in candidate["scores"]]
            if candidate["state"] == "pruned":
                scores.append("pruned")
            rows.append([candidate["index"], *values, *scores[:rung_count]])
        header = ["candidate", *setting_names, *(f"rung {number}" for number in range(1, rung_count + 1))]
        print_table(f"{method}: validation mAP, best first", header, rows, len(setting_names) + 1)
    if search["confirm"]:
        print(f"To confirm the best settings on the test split: reid sweep {shlex.quote(search['confirm'])}")


@app.command("fetch")
def fetch_weights(
    file_or_name: SweepFile,
    assignments: Assignments = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Put a sweep's pretrained weights in the workspace, for nodes with no internet."""
    from reid.sweep.config import Sweep
    from reid.sweep.run import list_sweep_downloads
    from reid.utils.config import parse_assignments

    root = open_workspace(workspace)
    downloads = list_sweep_downloads(Sweep.read(file_or_name, parse_assignments(assignments or [])), root)
    for download in downloads:
        download.store(root)
    files = [str(download.find_stored(root)) for download in downloads]
    if as_json:
        print_json({"files": files})
    else:
        print("\n".join(files) or "This sweep downloads nothing.")


@app.command("schema")
def print_schema(workspace: WorkspaceOption = DEFAULT_WORKSPACE) -> None:
    """Print the JSON schema of sweep files, for editors. It includes the workspace's imported weathers."""
    from reid.data.dataset import list_datasets
    from reid.sweep.schema import build_sweep_schema

    copy_names = {name for record in list_datasets(open_workspace(workspace)) for name in record.copies}
    print_json(build_sweep_schema(sorted(copy_names)))
