"""Scores on subsets of the queries: by brightness, by size, and by a dataset column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from reid.report.attributes import partition_by_brightness, partition_by_size
from reid.report.cells import SERIES_HEADER, CellFormatter, Spread, format_series_cells
from reid.report.document import Cell, Table
from reid.report.grouping import ResultSeries, SeedGroup, TestSet
from reid.report.queries import QuerySubset
from reid.report.statistics import ScoreSample
from reid.weather.names import CLEAN

MAX_EXPANDED_ROWS = 24
MAX_EXPANDED_TABLES = 3


def build_brightness_table(test_set: TestSet) -> Table:
    """Return mAP by the query's brightness, and the night queries' part of each drop from clean."""
    queries = test_set.finished_groups[0].queries
    subsets = partition_by_brightness(queries)
    night_indices = [subset.indices for subset in subsets if subset.name == "night"]

    def format_drops(series: ResultSeries, group: SeedGroup) -> list[Cell]:
        clean = series.finished_groups.get(CLEAN)
        if clean is None or clean is group:
            return [Cell("")] * 2
        drops = queries.weights * (clean.metrics.average_precision - group.metrics.average_precision)
        night_drop = sum(drops[indices].sum() for indices in night_indices)
        return [Cell(f"{drops.sum():.1f}"), Cell(f"{night_drop:.1f}")]

    rows = [
        [*_format_subset_row(series, group, subsets), *format_drops(series, group)]
        for series, group in _iterate_finished(test_set)
    ]
    note = (
        "Brightness is that of the clean image. The published rain nearly erases night images, so the last column "
        "gives the points of the drop that come from night queries. Night images in the gallery cost further points."
    )
    return _build_subset_table("mAP by the query's brightness", subsets, rows, note, ["drop from clean", "at night"])


def build_size_table(test_set: TestSet) -> Table:
    subsets = partition_by_size(test_set.finished_groups[0].queries)
    rows = [_format_subset_row(series, group, subsets) for series, group in _iterate_finished(test_set)]
    return _build_subset_table("mAP by the query's size", subsets, rows, "Size is the square root of the crop's area.")


def _iterate_finished(test_set: TestSet) -> Iterator[tuple[ResultSeries, SeedGroup]]:
    return ((series, group) for series in test_set.all_series for group in series.finished_groups.values())


def _format_subset_row(series: ResultSeries, group: SeedGroup, subsets: Sequence[QuerySubset]) -> list[Cell]:
    scores = (group.metrics.average_precision[subset.indices] @ subset.weights for subset in subsets)
    return [*format_series_cells(series), Cell(group.column), *(Cell(f"{score:.1f}") for score in scores)]


def _build_subset_table(
    title: str, subsets: Sequence[QuerySubset], rows: list[list[Cell]], note: str, extra_header: Sequence[str] = ()
) -> Table:
    return Table(
        title,
        [
            *SERIES_HEADER,
            "tested in",
            *(f"{subset.name} ({subset.query_count:,})" for subset in subsets),
            *extra_header,
        ],
        rows,
        len(SERIES_HEADER) + 1,
        note=f"{note} Query counts are in parentheses.",
        is_collapsed=len(rows) > MAX_EXPANDED_ROWS,
    )


@dataclass(frozen=True)
class AttributeBreakdown:
    """The scores of `test_set` on each of `subsets`, which partition its queries by the dataset column `attribute`."""

    test_set: TestSet
    attribute: str
    subsets: list[QuerySubset]

    @cached_property
    def samples(self) -> dict[SeedGroup, dict[str, list[ScoreSample]]]:
        """A sample for each subset, by finished group and metric."""
        return {group: group.build_subset_samples(self.subsets) for group in self.test_set.finished_groups}

    def build_tables(self, spread: Spread) -> Iterator[Table]:
        """Yield one table of mAP for each test weather."""
        count_rows = [
            [Cell(name), Cell(""), *(Cell(f"{count:,}") for count in counts)]
            for name, counts in (
                ("(queries)", [subset.query_count for subset in self.subsets]),
                ("(vehicles)", [subset.vehicle_count for subset in self.subsets]),
            )
        ]
        for index, column in enumerate(self.test_set.columns):
            formatter, rows = CellFormatter(spread), []
            for series in self.test_set.model_series:
                if group := series.finished_groups.get(column):
                    cells = (
                        formatter.format_score(sample, group.planned_seed_count)
                        for sample in self.samples[group]["mAP"]
                    )
                    rows.append([*format_series_cells(series), *cells])
            if rows:
                yield Table(
                    f"mAP by {self.attribute}, tested in {column}",
                    [*SERIES_HEADER, *(subset.name for subset in self.subsets)],
                    rows + count_rows,
                    len(SERIES_HEADER),
                    formatter.legend,
                    f"Queries are split by {self.attribute}; each is ranked against the whole gallery.",
                    is_collapsed=index >= MAX_EXPANDED_TABLES,
                )
