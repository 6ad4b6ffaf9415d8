"""The score tables of one test set."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from reid.evaluation.metrics import OPERATING_POINT_FIELDS
from reid.report.cells import (
    METRIC_NAMES,
    SERIES_HEADER,
    CellFormatter,
    Spread,
    format_seed_count,
    format_series_cells,
)
from reid.report.document import MISSING_CELL, Cell, Table
from reid.report.grouping import NOT_TRAINED, PER_WEATHER, ResultSeries, SeedGroup, SweepResults, TestSet
from reid.report.leaderboard import Leaderboard
from reid.report.published import get_published_score
from reid.report.statistics import ScoreSample
from reid.weather.names import CLEAN

PAPER_METRICS = ("mAP", "rank1")


def build_score_tables(sweep: SweepResults, test_set: TestSet, spread: Spread) -> Iterator[Table]:
    """Yield the table of mAP by test weather, then one for every training weather if that adds results."""
    yield build_metric_table(sweep, test_set, "mAP", spread)
    if len(test_set.all_series) > len(test_set.primary_series):
        title = "mAP by training weather and test weather"
        yield _build_score_table(sweep, test_set, test_set.model_series, "mAP", title, spread)


def build_metric_table(sweep: SweepResults, test_set: TestSet, metric: str, spread: Spread) -> Table:
    title = f"{METRIC_NAMES[metric]} by test weather"
    return _build_score_table(sweep, test_set, test_set.primary_series, metric, title, spread)


def _build_score_table(
    sweep: SweepResults, test_set: TestSet, rows: Sequence[ResultSeries], metric: str, title: str, spread: Spread
) -> Table:
    columns, formatter = _list_used_columns(test_set, rows), CellFormatter(spread)
    leaderboard = Leaderboard.from_series(rows, columns, metric)

    def format_cell(group: SeedGroup | None) -> Cell:
        if group is None or not group.results:
            return _format_absent_cell(group)
        return formatter.format_score(
            group.get_sample(metric),
            group.planned_seed_count,
            leaderboard.styles.get(group, ""),
            group in leaderboard.clearly_worse,
            get_published_score(sweep, group, metric),
        )

    cells = [
        [*format_series_cells(series), *(format_cell(series.groups.get(column)) for column in columns)]
        for series in rows
    ]
    return Table(title, [*SERIES_HEADER, *columns], cells, len(SERIES_HEADER), formatter.legend)


def build_paper_table(test_set: TestSet, spread: Spread) -> Table:
    """Return the weather paper's layout, mAP and rank-1 side by side under each weather, with a full caption."""
    rows, formatter = test_set.primary_series, CellFormatter(spread)
    columns = _list_used_columns(test_set, rows)
    styles = {metric: Leaderboard.from_series(rows, columns, metric).styles for metric in PAPER_METRICS}
    train_weathers = list(dict.fromkeys(series.train_weather for series in rows))
    label_count = 1 if len(train_weathers) == 1 else 2

    def format_cell(group: SeedGroup | None, metric: str) -> Cell:
        if group is None or not group.results:
            return _format_absent_cell(group)
        expected_seed_count = group.planned_seed_count if group.train_weather == NOT_TRAINED else seed_count
        return formatter.format_score(group.get_sample(metric), expected_seed_count, styles[metric].get(group, ""))

    seed_count = max((len(group.results) for series in rows for group in series.groups.values()), default=0)
    cells = [
        format_series_cells(series)[:label_count]
        + [format_cell(series.groups.get(column), metric) for column in columns for metric in PAPER_METRICS]
        for series in rows
    ]
    sentences = [f"mAP and rank-1 accuracy (%) on {test_set.title}, by test weather."]
    if train_weathers == [PER_WEATHER]:
        sentences.append("Each model is trained and tested in the same weather.")
    elif label_count == 1 and train_weathers != [NOT_TRAINED]:
        sentences.append(f"Training weather: {train_weathers[0]}.")
    if seed_count > 1:
        sentences.append(f"Scores are means over {seed_count} seeds.")
    return Table(
        "Paper table",
        [*SERIES_HEADER[:label_count], *(METRIC_NAMES[metric] for _ in columns for metric in PAPER_METRICS)],
        cells,
        label_count,
        column_groups=columns,
        caption=" ".join(sentences + formatter.legend),
    )


def build_true_accept_tables(test_set: TestSet, spread: Spread) -> Iterator[Table]:
    """Yield a table for each false-accept rate at which any evaluation has a true-accept rate."""
    rows = test_set.all_series
    columns = _list_used_columns(test_set, rows)
    for false_accept_rate, fields in OPERATING_POINT_FIELDS.items():
        samples = {group: group.get_stored_sample(fields.true_accept_rate) for group in test_set.finished_groups}
        if not any(samples.values()):
            continue
        formatter, cells = CellFormatter(spread, sources="seeds only"), []
        for series in rows:
            cells.append(format_series_cells(series))
            for group in map(series.groups.get, columns):
                if group is None or not group.results:
                    cells[-1].append(_format_absent_cell(group))
                elif sample := samples[group]:
                    cells[-1].append(formatter.format_score(sample, group.planned_seed_count))
                else:
                    cells[-1].append(Cell("not measured", style="missing"))
        yield Table(
            f"True-accept rate at {100 * false_accept_rate:g}% false accepts",
            [*SERIES_HEADER, *columns],
            cells,
            len(SERIES_HEADER),
            formatter.legend,
            "The share of same-vehicle pairs within the distance that accepts this share of different-vehicle pairs. "
            "Each weather has its own threshold.",
        )


def build_robustness_tables(test_set: TestSet, spread: Spread) -> Iterator[Table]:
    """Yield one table for each set of corruptions, because means over different sets are not comparable."""
    rows: dict[tuple[str, ...], list[ResultSeries]] = defaultdict(list)
    for series in test_set.all_series:
        corruptions = tuple(column for column in test_set.columns if column != CLEAN and column in series.groups)
        if CLEAN in series.groups and corruptions:
            rows[corruptions].append(series)
    header = [*SERIES_HEADER, "seeds", CLEAN, "mean under corruption", "ratio", "worst case"]
    for corruptions, members in rows.items():
        formatter = CellFormatter(spread)
        cells = [[*format_series_cells(series), *_format_robustness(series, formatter)] for series in members]
        note = f"The corruptions are {', '.join(corruptions)}. A row uses the seeds that finished every weather."
        yield Table("Robustness, in mAP", header, cells, len(SERIES_HEADER), formatter.legend, note)


def _format_robustness(series: ResultSeries, formatter: CellFormatter) -> list[Cell]:
    groups = series.groups.values()
    seeds = sorted(set.intersection(*(set(group.seeds) for group in groups)))
    seed_cell = Cell(format_seed_count(len(seeds), max(group.planned_seed_count for group in groups)))
    if not seeds:
        return [seed_cell, *[MISSING_CELL] * 4]
    samples = {column: group.get_sample("mAP", seeds) for column, group in series.groups.items()}
    clean = samples.pop(CLEAN)
    mean = ScoreSample.average_samples(list(samples.values()))
    worst_column = min(samples, key=lambda column: samples[column].estimate.value)
    worst_cell = formatter.format_score(samples[worst_column], len(seeds))
    return [
        seed_cell,
        formatter.format_score(clean, len(seeds)),
        formatter.format_score(mean, len(seeds)),
        formatter.format_ratio(mean.divide_by(clean)),
        worst_cell._replace(detail=f"{worst_cell.detail} in {worst_column}".strip()),
    ]


def _list_used_columns(test_set: TestSet, rows: Sequence[ResultSeries]) -> list[str]:
    return [column for column in test_set.columns if any(column in series.groups for series in rows)]


def _format_absent_cell(group: SeedGroup | None) -> Cell:
    """A planned evaluation is missing; one that the sweep does not ask for is blank."""
    return MISSING_CELL if group else Cell("")
