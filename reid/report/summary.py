"""The tables that `reid sweep` prints last: mAP by method and test weather."""

import statistics
from collections import defaultdict

from reid.report.document import MISSING_CELL, Cell, Table
from reid.report.grouping import MAIN_AXES, SeedGroup, SweepResults, TestSet
from reid.storage.workspace import Workspace
from reid.sweep_results.sweep_record import SweepRecord
from reid.utils.config import format_value


def build_summary_tables(workspace: Workspace, record: SweepRecord) -> list[Table]:
    """Return one table for each test set of `record`. A planned evaluation without a result shows as missing."""
    test_sets = SweepResults.load(workspace, record).test_sets
    shows_train_weather = not all(group.is_in_training_weather for test_set in test_sets for group in test_set.groups)
    return [_build_summary_table(test_set, shows_train_weather) for test_set in test_sets]


def _build_summary_table(test_set: TestSet, shows_train_weather: bool) -> Table:
    axes = list(dict.fromkeys(key for group in test_set.groups for key in group.axes if key not in MAIN_AXES))
    if shows_train_weather:
        axes.append("train_weather")
    seed_count = max(group.planned_seed_count for group in test_set.groups)
    cells: dict[tuple[str, ...], dict[str, Cell]] = defaultdict(dict)
    for group in test_set.groups:
        values = group.axes | {"train_weather": group.train_weather}
        labels = (group.variant_label, *(format_value(values.get(key, "")) for key in axes))
        cells[labels][group.column] = _format_cell(group, seed_count)

    spread = f"mean ± standard deviation over {seed_count} seeds" if seed_count > 1 else "one seed"
    return Table(
        f"{test_set.title}: mAP by test weather, {spread}",
        ["method", *("trained in" if key == "train_weather" else key for key in axes), *test_set.columns],
        [
            [*map(Cell, labels), *(row.get(column, Cell("")) for column in test_set.columns)]
            for labels, row in cells.items()
        ],
        label_column_count=1 + len(axes),
    )


def _format_cell(group: SeedGroup, seed_count: int) -> Cell:
    scores = [result.evaluation.scores.mAP for result in group.results]
    if not scores:
        return MISSING_CELL
    details = []
    if len(scores) > 1:
        details.append(f"± {statistics.stdev(scores):.1f}")
    if len(scores) < group.planned_seed_count:
        details.append(f"({len(scores)} of {group.planned_seed_count})")
    elif len(scores) < seed_count:
        details.append(f"(n = {len(scores)})")
    return Cell(f"{statistics.fmean(scores):.1f}", " ".join(details))
