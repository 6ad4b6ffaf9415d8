"""Partitions a test set's queries by a column of its dataset."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reid.data.dataset import Dataset, list_datasets
from reid.data.images import BRIGHTNESS_CLASSES
from reid.errors import UserError, format_unknown_name
from reid.report.grouping import SeedGroup, SweepResults
from reid.report.queries import QuerySet, QuerySubset
from reid.storage.workspace import Workspace

MAX_CATEGORIES = 100
MAX_DISTINCT_NUMBERS = 8  # A numeric column with more distinct values is split at its quantiles.
QUANTILE_CLASS_COUNT = 4
SIZE_CLASS_COUNT = 3
MISSING_VALUE = "(no value)"


def partition_test_sets(sweep: SweepResults, column: str) -> dict[str, list[QuerySubset]]:
    """Return the query subsets by test set title. Test sets whose dataset lacks `column` are omitted.

    Raises:
        UserError: No test set has `column`, or it has more than MAX_CATEGORIES values.
    """
    partitions, known_columns = {}, dict.fromkeys(_BUILT_IN_PARTITIONS)
    for test_set in sweep.test_sets:
        if not test_set.finished_groups:
            continue
        group = test_set.finished_groups[0]
        attributes = _load_query_attributes(sweep.workspace, group)
        known_columns |= dict.fromkeys(attributes)
        if column in attributes:
            partitions[test_set.title] = _partition_by_values(group.queries, attributes[column], column)
        elif column in _BUILT_IN_PARTITIONS:
            partitions[test_set.title] = _BUILT_IN_PARTITIONS[column](group.queries)
    if not any(test_set.finished_groups for test_set in sweep.test_sets):
        raise UserError(f"--by needs a finished evaluation, and '{sweep.record.name}' has none. See `reid status`.")
    if not partitions:
        raise UserError(f"--by: {format_unknown_name('column', column, known_columns)}")
    return partitions


def partition_by_brightness(queries: QuerySet) -> list[QuerySubset]:
    return queries.partition(queries.brightness, BRIGHTNESS_CLASSES)


def partition_by_size(queries: QuerySet) -> list[QuerySubset]:
    class_indices, names = _split_at_quantiles(queries.sizes, SIZE_CLASS_COUNT)
    return queries.partition(class_indices, [f"{name} px" for name in names])


_BUILT_IN_PARTITIONS = {"brightness": partition_by_brightness, "size": partition_by_size}


def _load_query_attributes(workspace: Workspace, group: SeedGroup) -> dict[str, pa.ChunkedArray]:
    """Return the camera and the attributes of each of `group.queries`.

    The current import of the dataset takes precedence over the one that was evaluated. Importing it again with more
    columns changes no fingerprint, so the stored results stay valid and can be split by the new columns.
    """
    from reid.ingest.stored_attributes import load_attributes

    labels, queries = group.evaluation.labels, group.queries
    index_file, rows = workspace / group.results[0].evaluation.index, queries.dataset_rows
    for record in list_datasets(workspace):
        dataset, split = Dataset(workspace, record), record.splits.get(labels["split"])
        if dataset.label == labels["test_dataset"] and split and split.fingerprint == group.evaluation.protocol:
            draws = dataset.get_protocol(labels["split"]).draws
            index_file = dataset.directory / index_file.name
            rows = np.concatenate([draw.query for draw in draws])[queries.indices]
            break
    if not index_file.exists():
        return {}
    attributes = load_attributes(workspace, workspace.get_relative_path(index_file))
    return {name: attributes[name].take(rows) for name in attributes.column_names}


def _partition_by_values(queries: QuerySet, values: pa.ChunkedArray, column: str) -> list[QuerySubset]:
    is_present = pc.invert(pc.is_null(values, nan_is_null=True))
    present = values.filter(is_present)
    distinct = present.unique().sort()
    if pa.types.is_floating(values.type) and len(distinct) > MAX_DISTINCT_NUMBERS:
        present_indices, names = _split_at_quantiles(present.to_numpy(), QUANTILE_CLASS_COUNT)
    elif len(distinct) > MAX_CATEGORIES:
        raise UserError(f"--by: '{column}' has {len(distinct):,} values, which exceeds the limit of {MAX_CATEGORIES}.")
    else:
        present_indices = pc.index_in(present, distinct).to_numpy()
        names = [value if isinstance(value, str) else _format_number(value) for value in distinct.to_pylist()]
    class_indices = np.full(len(values), len(names))
    class_indices[is_present.to_numpy()] = present_indices
    return queries.partition(class_indices, [*names, MISSING_VALUE])


def _split_at_quantiles(values: np.ndarray, class_count: int) -> tuple[np.ndarray, list[str]]:
    """Return each value's class index and the classes' ranges. Equal values share a class, so there may be fewer."""
    edges = np.quantile(values, np.arange(1, class_count) / class_count, method="lower")
    class_indices = np.unique(np.searchsorted(edges, values), return_inverse=True)[1]
    classes = (values[class_indices == index] for index in range(class_indices.max() + 1))
    bounds = [(members.min(), members.max()) for members in classes]
    # Print as many digits as it takes to tell the bounds apart.
    distinct = {bound for pair in bounds for bound in pair}
    digits = next(
        count for count in range(3, 18) if len({_format_number(bound, count) for bound in distinct}) == len(distinct)
    )
    return class_indices, [
        " to ".join(dict.fromkeys(_format_number(bound, digits) for bound in pair)) for pair in bounds
    ]


def _format_number(value: float, significant_digits: int | None = None) -> str:
    digits = significant_digits and max(significant_digits, len(f"{abs(value):.0f}"))
    return np.format_float_positional(value, digits, fractional=False, trim="-")
