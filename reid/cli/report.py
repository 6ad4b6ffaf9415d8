"""The `report` and `compare` commands."""

from typing import Annotated, Any, Literal

import typer

from reid.cli.common import DEFAULT_WORKSPACE, Json, SweepName, WorkspaceOption, open_workspace, print_json, print_table
from reid.errors import format_truncated_list

app = typer.Typer()

Selector = Annotated[
    str, typer.Argument(help="A method or variant, with any axes: adasp, lr=1e-3 or adasp,weather=fog.")
]
BY_HELP = "Split the queries by a dataset column, or by camera, brightness or size."


@app.command("report")
def write_sweep_report(
    name: SweepName,
    by: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help=f"{BY_HELP} Repeat for more.")] = None,
    spread: Annotated[
        Literal["interval", "std"],
        typer.Option(help="What follows ± in tables: the 95% interval, or the standard deviation over seeds."),
    ] = "interval",
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Write a sweep's findings, tables and figures as HTML, Markdown, LaTeX and CSV, also while it runs."""
    from reid.report.build import build_report, write_report
    from reid.report.grouping import SweepResults
    from reid.sweep_results.sweep_record import open_sweep
    from reid.tracking.reports import log_report

    root = open_workspace(workspace)
    record = open_sweep(root, name)
    report = build_report(SweepResults.load(root, record), spread, [column.lower() for column in by or []])
    page = write_report(root, record.name, report.files)
    if as_json:
        files = [str(page.get_sibling(path)) for path in report.files]
        print_json({"name": record.name, "report": str(page), "files": files})
    else:
        for test_set_title, tables in report.attribute_tables.items():
            for table in tables:
                title = " ".join([f"{test_set_title}: {table.title}.", *table.legend])
                for index, panel in enumerate(table.split_into_panels()):
                    print_table("" if index else title, panel.header, panel.text_rows, panel.label_column_count)
        print(f"Report: {page}", flush=True)
    log_report(root, record.name, report.files)


@app.command("compare")
def compare_sweep_variants(
    name: SweepName,
    a: Selector,
    b: Selector,
    metric: Annotated[str, typer.Option(help="mAP, rank1, rank5, rank10 or mINP.")] = "mAP",
    weather: Annotated[list[str] | None, typer.Option(help="A test weather; repeat for more. Default: all.")] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help=BY_HELP)] = None,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Test whether A is better than B, given the variance of both seeds and test vehicles."""
    from reid.report.compare import compare_variants
    from reid.report.grouping import SweepResults
    from reid.sweep_results.sweep_record import open_sweep

    root = open_workspace(workspace)
    by = by and by.lower()
    rows = compare_variants(SweepResults.load(root, open_sweep(root, name)), a, b, metric, weather or [], by)
    if as_json:
        print_json({"a": a, "b": b, "metric": metric, "by": by, "comparisons": rows})
        return
    for title in dict.fromkeys(row["test"] for row in rows):
        _print_comparisons(f"{title}: {metric}", [a, b], by, [row for row in rows if row["test"] == title])
    print(f"Intervals are 95%, each on its own. p and the verdicts have Holm's correction over all {len(rows)} rows.")


def _print_comparisons(title: str, selectors: list[str], attribute: str | None, rows: list[dict[str, Any]]) -> None:
    from reid.report.cells import format_seed_count
    from reid.utils.config import format_value

    def format_axis(row: dict[str, Any], key: str) -> str:
        values = (format_value(row[side]["axes"][key]) for side in "ab" if key in row[side]["axes"])
        return " / ".join(dict.fromkeys(values))

    all_axes = dict.fromkeys(key for row in rows for side in "ab" for key in row[side]["axes"])
    axes = [key for key in all_axes if key == "train_weather" or len({format_axis(row, key) for row in rows}) > 1]
    label_header = [*axes, "test_weather", *([attribute] if attribute else [])]
    cells = []
    for row in rows:
        weathers = format_truncated_list(row["over"], 3)
        seed_counts = (format_seed_count(row[side]["seeds"], row[side]["planned_seeds"]) for side in "ab")
        cells.append(
            [
                *(format_axis(row, key) for key in axes),
                f"mean of {weathers}" if len(row["over"]) > 1 else weathers,
                *([f"{row['value']} ({row['queries']:,} queries)"] if attribute else []),
                " / ".join(seed_counts),
                *(f"{row[side]['score']:.1f}" for side in "ab"),
                f"{row['difference']:+.1f}",
                "{:+.1f} to {:+.1f}".format(*row["interval"]) if row["interval"] else "",
                f"{row['p']:.3f}",
                row["verdict"],
            ]
        )
    header = [*label_header, "seeds", *selectors, "difference", "interval", "p", "verdict"]
    print_table(title, header, cells, len(label_header))
