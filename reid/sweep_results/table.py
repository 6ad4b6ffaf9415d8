"""A sweep's results as rows, as an Arrow table and as results.csv."""

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from reid.evaluation.metrics import RetrievalMetrics
from reid.storage.paths import StoragePath
from reid.storage.workspace import Workspace
from reid.sweep_results.columns import EVALUATION_COLUMNS, SEARCH_COLUMNS
from reid.sweep_results.search_record import SearchRecord
from reid.sweep_results.sweep_record import GridPointRecord, PlannedEvaluation, SweepRecord
from reid.trial.store import EvaluationRecord, TrialStore
from reid.utils.concurrency import map_in_threads
from reid.utils.config import format_value

REMOTE_READ_THREADS = 16

type Row = dict[str, Any]
type FinishedEvaluation = tuple[GridPointRecord, PlannedEvaluation, EvaluationRecord, StoragePath]


def get_axis_columns(axes: Mapping[str, Any]) -> Row:
    return {"train_weather" if key == "weather" else key: value for key, value in axes.items()}


def iterate_finished_evaluations(workspace: Workspace, record: SweepRecord) -> Iterator[FinishedEvaluation]:
    """Yield each stored evaluation of a trial's final weights, with the directory of its files."""
    for evaluations in _load_evaluations(workspace, [cell for cell in record.cells if cell.pause_at is None]):
        yield from evaluations


def _load_evaluations(workspace: Workspace, cells: list[GridPointRecord]) -> Iterator[list[FinishedEvaluation]]:
    """Yield each cell's stored evaluations, of the weights at its `pause_at` or else of the final weights."""
    started_ids = {directory.name for directory in workspace.trials_directory.list_directory()}
    load = partial(_load_cell_evaluations, workspace, started_ids)
    return map_in_threads(load, cells, REMOTE_READ_THREADS) if workspace.is_remote else map(load, cells)


def _load_cell_evaluations(
    workspace: Workspace, started_ids: set[str], cell: GridPointRecord
) -> list[FinishedEvaluation]:
    if cell.trial not in started_ids:
        return []
    directory = TrialStore.from_id(workspace, cell.trial).find_results_directory(cell.pause_at)
    if directory is None:
        return []
    return [
        (cell, evaluation, result, directory)
        for evaluation in cell.evaluations
        if (result := EvaluationRecord.load(directory / f"{evaluation.fingerprint}.json"))
    ]


def _expand_rungs(cells: list[GridPointRecord], search: SearchRecord) -> Iterator[tuple[GridPointRecord, Row]]:
    """Yield each cell once per rung that its candidate has reached, with the values of `SEARCH_COLUMNS`."""
    candidates = {(candidate.method, candidate.index): candidate for candidate in search.candidates}
    for cell in cells:
        if cell.candidate is None:
            continue
        candidate = candidates[cell.axes["method"], cell.candidate]
        for rung_number, rung in enumerate(candidate.rungs, 1):
            pause_at = rung.pause_epochs.get(cell.trial)
            values = (candidate.index, rung_number, pause_at or cell.epochs, rung.score, candidate.state == "pruned")
            yield cell.model_copy(update={"pause_at": pause_at}), dict(zip(SEARCH_COLUMNS, values, strict=True))


def load_result_rows(workspace: Workspace, record: SweepRecord) -> list[Row]:
    """Return one row per finished evaluation. A search has one at each rung."""
    if record.search:
        entries = list(_expand_rungs(record.cells, record.search))
    else:
        entries = [(cell, {}) for cell in record.cells if cell.pause_at is None]
    loaded = _load_evaluations(workspace, [cell for cell, _ in entries])
    return [
        {"trial": cell.trial, **get_axis_columns(cell.axes), **evaluation.labels, **result.scores.model_dump(), **extra}
        for (cell, extra), evaluations in zip(entries, loaded, strict=True)
        for _, evaluation, result, _ in evaluations
    ]


def _get_column_names(record: SweepRecord) -> list[str]:
    axes = get_axis_columns(record.cells[0].axes) if record.cells else {}
    search_columns = SEARCH_COLUMNS if record.search else ()
    return ["trial", *axes, *EVALUATION_COLUMNS, *RetrievalMetrics.model_fields, *search_columns]


def write_results(workspace: Workspace, record: SweepRecord) -> list[Row]:
    """Write the sweep's results.csv, and return its rows."""
    rows = load_result_rows(workspace, record)
    workspace.get_results_file(record.name).write_bytes(format_csv(_get_column_names(record), rows).encode())
    return rows


def load_results_table(workspace: Workspace, record: SweepRecord) -> pa.Table:
    """Return the rows as a table. A column of mixed types, as `pretrained` can be, is converted to strings."""
    rows = load_result_rows(workspace, record)
    columns = {name: [row[name] for row in rows] for name in _get_column_names(record)}
    for name, values in columns.items():
        if len({type(value) for value in values if value is not None}) > 1:
            columns[name] = [None if value is None else format_value(value) for value in values]
    return pa.table(columns)


def format_csv(columns: Sequence[str], rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_format_csv_cell, columns))
    writer.writerows([_format_csv_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _format_csv_cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value)
    # A spreadsheet evaluates a cell that starts with one of these characters as a formula.
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
