"""The metrics that every evaluation reports."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

METRICS = ("mAP", "rank1", "rank5", "rank10", "mINP")


class OperatingPointFields(NamedTuple):
    """The names of the fields of `RetrievalMetrics` that belong to one false-accept rate."""

    true_accept_rate: str
    threshold: str


# By false-accept rate, as a fraction.
OPERATING_POINT_FIELDS = {
    0.01: OperatingPointFields("tar_1pct", "threshold_1pct"),
    0.001: OperatingPointFields("tar_0p1pct", "threshold_0p1pct"),
}


class RetrievalMetrics(BaseModel):
    """The scores of one evaluation, in percent.

    The retrieval metrics are averaged over the `queries` queries that have a true match; `unmatched` counts the others.
    `tar_*` is the true-accept rate at 1% or 0.1% false accepts, and `threshold_*` the distance below which a pair is
    accepted. Both are None if the split has too few pairs to measure that rate, or the stored result predates them.
    """

    mAP: float
    rank1: float
    rank5: float
    rank10: float
    mINP: float
    queries: int
    unmatched: int
    tar_1pct: float | None = None
    tar_0p1pct: float | None = None
    threshold_1pct: float | None = None
    threshold_0p1pct: float | None = None


def format_metric_prefix(labels: Mapping[str, Any]) -> str:
    """Format an evaluation's `labels` as a valid MLflow metric prefix, such as `vru/small/fog`."""
    weathers = "_vs_".join(dict.fromkeys([labels["test_weather"], labels["gallery_weather"]])).replace(":", "")
    suffix = "/reranked" if labels["rerank"] else ""
    return f"{labels['test_dataset']}/{labels['split']}/{weathers}{suffix}"
