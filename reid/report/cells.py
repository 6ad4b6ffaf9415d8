"""Formats scores as table cells, and collects the legend for the symbols that it used."""

import math
from dataclasses import dataclass, field
from typing import Literal

from reid.report.document import Cell, CellStyle
from reid.report.grouping import ResultSeries
from reid.report.statistics import PERCENT_BOUNDS, Bounds, ScoreSample

type Spread = Literal["interval", "std"]

METRIC_NAMES = {"mAP": "mAP", "rank1": "Rank-1", "rank5": "Rank-5", "rank10": "Rank-10", "mINP": "mINP"}
SERIES_HEADER = ["method", "trained in"]
_LEGEND = {
    "std": "± is the standard deviation over seeds.",
    "interval": "± is the 95% confidence interval, over {sources}.",
    "clipped": "+a/-b is a 95% interval that is cut off at the range of the score.",
    "style": "The best is bold and the second is underlined.",
    "one_seed": "† One seed, so the variance between seeds is unknown.",
    "worse": "↓ Clearly below the best, after Holm's correction over this table.",
    "published": "[ ] The result that Tran and Nguyen published, from one run.",
}


@dataclass
class CellFormatter:
    """Formats the cells of one table.

    Attributes:
        spread: What follows a mean: its 95% interval, or the standard deviation over seeds.
        sources: The sources of variance that an interval includes, for the legend.
    """

    spread: Spread
    sources: str = "seeds and test vehicles"
    _used_symbols: set[str] = field(default_factory=set)

    @property
    def legend(self) -> list[str]:
        return [line.format(sources=self.sources) for symbol, line in _LEGEND.items() if symbol in self._used_symbols]

    def format_score(
        self,
        sample: ScoreSample,
        planned_seed_count: int,
        style: CellStyle = "",
        is_clearly_worse: bool = False,
        published_score: float | None = None,
    ) -> Cell:
        """Format the mean of `sample` and its spread, and mark it if it has fewer than `planned_seed_count` seeds."""
        details = [self._format_spread(sample, PERCENT_BOUNDS, digits=1)]
        if style:
            self._used_symbols.add("style")
        if sample.seed_count == 1:
            self._used_symbols.add("one_seed")
            details.append("†")
        if is_clearly_worse:
            self._used_symbols.add("worse")
            details.append("↓")
        if sample.seed_count < planned_seed_count:
            details.append(f"({sample.seed_count} of {planned_seed_count} seeds)")
        if published_score is not None:
            self._used_symbols.add("published")
            details.append(f"[{published_score:.1f}]")
        return Cell(f"{sample.estimate.value:.1f}", " ".join(filter(None, details)), style)

    def format_ratio(self, sample: ScoreSample) -> Cell:
        return Cell(f"{sample.estimate.value:.2f}", self._format_spread(sample, (0, math.inf), digits=2))

    def _format_spread(self, sample: ScoreSample, bounds: Bounds, digits: int) -> str:
        value = sample.estimate.value
        width = sample.standard_deviation if self.spread == "std" else sample.estimate.margin
        if width is None:
            return ""
        self._used_symbols.add(self.spread)
        below, above = min(width, value - bounds[0]), min(width, bounds[1] - value)
        if self.spread == "std" or below == above == width:
            return f"± {width:.{digits}f}"
        self._used_symbols.add("clipped")
        return f"+{abs(above):.{digits}f}/-{abs(below):.{digits}f}"


def format_series_cells(series: ResultSeries) -> list[Cell]:
    """Return the cells under SERIES_HEADER."""
    return [Cell(series.model_label), Cell(series.train_weather)]


def format_seed_count(seed_count: int, planned_seed_count: int) -> str:
    return str(seed_count) if seed_count == planned_seed_count else f"{seed_count} of {planned_seed_count}"
