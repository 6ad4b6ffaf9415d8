"""The figures of one test set."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from reid.data.masks import VIEW_COLORS, VIEWS
from reid.report.document import Picture
from reid.report.grouping import ResultSeries, TestSet, select_series
from reid.report.plotting import (
    COLORS,
    Legend,
    create_panels,
    export_figure,
    get_line_style,
    set_category_ticks,
    use_report_style,
)
from reid.report.queries import CMC_RANK_COUNT
from reid.weather.names import CLEAN, split_weather

MAX_PANELS = 6
MIN_TSNE_POINTS = 4


def build_figures(test_set: TestSet) -> list[Picture]:
    """Return each figure for which `test_set` has enough results."""
    plotters = (_plot_weathers, _plot_severities, _plot_cmc, _plot_transfer_matrices, _plot_view_features)
    with use_report_style():
        return [picture for plot in plotters for picture in plot(test_set)]


def _plot_weathers(test_set: TestSet) -> Iterator[Picture]:
    columns = _list_ungraded_columns(test_set)
    rows, omission_note = _select_rows(test_set, columns, min_points=2)
    if rows:
        figure, (panel,) = create_panels([""], _build_legend(test_set, rows), panel_height=3)
        _draw_scores(panel, rows, columns)
        set_category_ticks(panel, columns, width_characters=90)
        panel.set_ylabel("mAP")
        yield export_figure("mAP from weather to weather", figure, f"Bars are 95% intervals.{omission_note}")


def _plot_severities(test_set: TestSet) -> Iterator[Picture]:
    scales = dict(list(_find_severity_scales(test_set).items())[:MAX_PANELS])
    rows, omission_note = _select_rows(test_set, (column for scale in scales.values() for column in scale), 2)
    if not rows:
        return
    figure, panels = create_panels(list(scales), _build_legend(test_set, rows), sharey=True)
    for panel, severities in zip(panels, scales.values(), strict=True):
        columns = sorted(severities, key=severities.__getitem__)
        if CLEAN in test_set.columns:
            columns.insert(0, CLEAN)
        _draw_scores(panel, rows, columns)
        panel.set_xticks(range(len(columns)), [str(severities.get(column, column)) for column in columns])
        panel.set(xlabel="severity", ylim=(0, 100))
    panels[0].set_ylabel("mAP")
    yield export_figure("mAP by severity", figure, f"Bars are 95% intervals.{omission_note}")


def _plot_cmc(test_set: TestSet) -> Iterator[Picture]:
    columns = _list_ungraded_columns(test_set)[:MAX_PANELS]
    rows, omission_note = _select_rows(test_set, columns, min_points=1)
    if not rows:
        return
    figure, panels = create_panels(columns, _build_legend(test_set, rows), sharey=True)
    ticks = [1, *range(5, CMC_RANK_COUNT + 1, 5)]
    for panel, column in zip(panels, columns, strict=True):
        for index, series in enumerate(rows):
            if group := series.finished_groups.get(column):
                ranks, marked_indices = range(1, CMC_RANK_COUNT + 1), [tick - 1 for tick in ticks]
                panel.plot(ranks, group.metrics.cmc, markevery=marked_indices, **get_line_style(index))
        panel.set(xlabel="rank", xticks=ticks)
        panel.grid(axis="y", alpha=0.25)
    panels[0].set_ylabel("queries matched, %")
    yield export_figure("Cumulative matching curves", figure, f"The mean over seeds.{omission_note}")


def _plot_transfer_matrices(test_set: TestSet) -> Iterator[Picture]:
    rows_by_model: dict[str, list[ResultSeries]] = defaultdict(list)
    for series in test_set.model_series:
        if len(series.groups) > 1:
            rows_by_model[series.model_label].append(series)
    matrices = [rows for rows in rows_by_model.values() if len(rows) > 1 and any(row.finished_groups for row in rows)]
    if not matrices:
        return
    note = f"mAP. The tables have {len(matrices) - MAX_PANELS} more methods." if len(matrices) > MAX_PANELS else "mAP."
    matrices, columns = matrices[:MAX_PANELS], _list_ungraded_columns(test_set)
    max_columns = min(len(matrices), 3 if len(columns) <= 4 else 2 if len(columns) <= 8 else 1)
    figure, panels = create_panels(
        [rows[0].model_label for rows in matrices],
        max_columns=max_columns,
        panel_height=1.2 + 0.25 * max(map(len, matrices)),
    )
    for panel, rows in zip(panels, matrices, strict=True):
        scores = np.array([[_get_mean_ap(series, column) for column in columns] for series in rows])
        panel.pcolormesh(scores, cmap="Blues", vmin=0, vmax=100)
        for (y, x), score in np.ndenumerate(scores):
            text, color = "-" if np.isnan(score) else f"{score:.0f}", "white" if score > 60 else "black"
            panel.text(x + 0.5, y + 0.5, text, ha="center", va="center", color=color, in_layout=False)
        set_category_ticks(panel, columns, width_characters=80 // max_columns, offset=0.5)
        panel.set_yticks(np.arange(len(rows)) + 0.5, [series.train_weather for series in rows])
        panel.set_ylim(len(rows), 0)
    figure.supxlabel("tested in", size="medium")
    figure.supylabel("trained in", size="medium")
    yield export_figure("Training weather against test weather", figure, note)


def _plot_view_features(test_set: TestSet) -> Iterator[Picture]:
    tables: dict[str, pa.Table] = {}
    for series in test_set.primary_series:
        if len(tables) < MAX_PANELS and (group := next(iter(series.finished_groups.values()), None)):
            file = group.results[0].query_file.get_sibling(f"{group.evaluation.fingerprint}.views.parquet")
            if file.exists() and len(table := file.read_table()) >= MIN_TSNE_POINTS:
                tables[series.model_label] = table
    if not tables:
        return
    from sklearn.manifold import TSNE

    colors = np.array(VIEW_COLORS) / 255
    legend = [(view, Line2D([], [], color=colors[index], marker="o", ls="")) for index, view in enumerate(VIEWS, 1)]
    figure, panels = create_panels(list(tables), legend)
    for panel, table in zip(panels, tables.values(), strict=True):
        features = table["feature"].combine_chunks().values.to_numpy().reshape(len(table), -1).astype(np.float32)
        tsne = TSNE(perplexity=min(30, (len(table) - 1) / 3), max_iter=400, init="random", random_state=0)
        points = tsne.fit_transform(features)
        panel.scatter(points[:, 0], points[:, 1], s=6, c=colors[table["view"].to_numpy()])
        panel.set(xticks=[], yticks=[])
        panel.spines[:].set(visible=True, color="0.8")
    note = "Up to 100 queries, for the first seed and the first test weather."
    yield export_figure("t-SNE of view features", figure, note)


def _draw_scores(panel: Axes, rows: Sequence[ResultSeries], columns: Sequence[str]) -> None:
    for index, series in enumerate(rows):
        scores = np.array([_get_mean_ap(series, column) for column in columns])
        errors = np.zeros((2, len(columns)))
        for position, group in enumerate(map(series.finished_groups.get, columns)):
            if group and (interval := group.get_sample().estimate.get_interval()):
                errors[:, position] = np.abs(np.array(interval) - scores[position])
        positions = np.arange(len(columns)) + 0.03 * (index - (len(rows) - 1) / 2)  # So that error bars do not overlap.
        panel.errorbar(positions, scores, errors, elinewidth=0.7, **get_line_style(index))
    low, high = panel.get_ylim()
    panel.set_ylim(max(0, low), min(100.5, high))
    panel.grid(axis="y", alpha=0.25)


def _get_mean_ap(series: ResultSeries, column: str) -> float:
    return series.groups[column].mean_ap if column in series.groups else np.nan


def _build_legend(test_set: TestSet, rows: Sequence[ResultSeries]) -> Legend:
    return [
        (test_set.format_series_label(series), Line2D([], [], **get_line_style(index)))
        for index, series in enumerate(rows)
    ]


def _select_rows(test_set: TestSet, columns: Iterable[str], min_points: int) -> tuple[list[ResultSeries], str]:
    """Select as many series as there are colors, among those that finished at least `min_points` of `columns`."""
    requested = set(columns)
    rows = [series for series in test_set.all_series if len(requested & series.finished_groups.keys()) >= min_points]
    return select_series(rows, len(COLORS))


def _find_severity_scales(test_set: TestSet) -> dict[str, dict[str, int]]:
    """Return the severity of each column, for each kind of weather that was tested at several severities."""
    scales: dict[str, dict[str, int]] = defaultdict(dict)
    for group in test_set.groups:
        query_weather = group.evaluation.labels["test_weather"]
        kind, severity = split_weather(query_weather)
        if severity:
            scales[group.test_weather.replace(query_weather, kind, 1)][group.column] = severity
    return {name: severities for name, severities in scales.items() if len(set(severities.values())) > 1}


def _list_ungraded_columns(test_set: TestSet) -> list[str]:
    """Return the columns that the severity figure does not cover, or all if it covers every one."""
    scales = list(_find_severity_scales(test_set).values())[:MAX_PANELS]
    graded = {column for severities in scales for column in severities if ":" in column}
    return [column for column in test_set.columns if column not in graded] or test_set.columns
