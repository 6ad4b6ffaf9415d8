"""The report's CSV files: every mean with its interval and standard deviation."""

import re
from collections.abc import Mapping, Sequence

from reid.evaluation.metrics import METRICS, OPERATING_POINT_FIELDS
from reid.report.breakdowns import AttributeBreakdown
from reid.report.grouping import SeedGroup
from reid.report.statistics import ScoreSample
from reid.sweep_results.table import Row, format_csv

ATTRIBUTE_FILE_PREFIX = "scores_by_"
_STATISTIC_SUFFIXES = ("", "_margin", "_low", "_high", "_std")


def format_scores_csv(groups: Sequence[SeedGroup]) -> bytes:
    """Return scores.csv, with a row for each of `groups`."""
    rows = []
    for group in groups:
        samples = {metric: group.get_sample(metric) if group.results else None for metric in METRICS}
        for fields in OPERATING_POINT_FIELDS.values():
            samples[fields.true_accept_rate] = group.get_stored_sample(fields.true_accept_rate)
        rows.append((group, _describe_samples(samples)))
    return _format_rows(rows)


def format_attribute_csv(breakdowns: Sequence[AttributeBreakdown]) -> bytes:
    """Return scores_by_COLUMN.csv, with a row for each finished group and each value of the column."""
    rows = []
    for breakdown in breakdowns:
        for group, samples in breakdown.samples.items():
            for index, subset in enumerate(breakdown.subsets):
                counts = {"queries": subset.query_count, "vehicles": subset.vehicle_count}
                statistics = _describe_samples({metric: samples[metric][index] for metric in METRICS})
                rows.append((group, {f"by_{breakdown.attribute}": subset.name} | counts | statistics))
    return _format_rows(rows)


def get_attribute_file_name(attribute: str) -> str:
    return ATTRIBUTE_FILE_PREFIX + re.sub(r"[^\w-]", "_", attribute)[:50] + ".csv"


def _describe_samples(samples: Mapping[str, ScoreSample | None]) -> Row:
    row: Row = {}
    for name, sample in samples.items():
        values: list[float | None] = [None] * len(_STATISTIC_SUFFIXES)
        if sample:
            low, high = sample.estimate.get_interval() or (None, None)
            values = [sample.estimate.value, sample.estimate.margin, low, high, sample.standard_deviation]
        row |= {name + suffix: value for suffix, value in zip(_STATISTIC_SUFFIXES, values, strict=True)}
    return row


def _format_rows(entries: Sequence[tuple[SeedGroup, Row]]) -> bytes:
    axes = dict.fromkeys(key for group, _ in entries for key in group.axes)
    rows = [
        axes
        | group.axes
        | group.evaluation.labels
        | {"label": group.variant_label, "test_condition": group.column}
        | {"seeds": len(group.results), "planned_seeds": group.planned_seed_count}
        | values
        for group, values in entries
    ]
    return format_csv(list(rows[0]) if rows else [], rows).encode()
