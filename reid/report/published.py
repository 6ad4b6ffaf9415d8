"""Tables II and III of Tran and Nguyen's weather paper: one run per cell, trained and tested in the same weather."""

import csv
from functools import cache
from importlib.resources import files

from reid.report.grouping import SeedGroup, SweepResults


@cache
def _load_published_rows() -> dict[tuple[str, ...], dict[str, str]]:
    rows = csv.DictReader(files("reid.report").joinpath("published.csv").read_text().splitlines())
    return {(row["dataset"], row["split"], row["condition"], row["method"]): row for row in rows}


def get_published_score(sweep: SweepResults, group: SeedGroup, metric: str) -> float | None:
    """Return the paper's `metric` for `group`, if the data, the split, the weather and the recipe all match it."""
    result, labels = group.results[0], group.evaluation.labels
    trial = sweep.trials[result.trial_id]
    if labels["test_dataset"] != group.axes["dataset"] or set(result.evaluation.conditions) != {trial.condition}:
        return None
    if labels["rerank"] or trial.own_method or trial.departures:
        return None
    key = (result.evaluation.benchmark or "", labels["split"], group.test_weather, trial.method)
    score = _load_published_rows().get(key, {}).get(metric)
    return float(score) if score else None
