"""The best model in each column of a table, and the models that are clearly below it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from reid.report.document import CellStyle
from reid.report.grouping import ResultSeries, SeedGroup
from reid.report.statistics import SIGNIFICANCE_LEVEL, apply_holm_correction


@dataclass(frozen=True)
class Leaderboard:
    rankings: dict[str, list[SeedGroup]]  # The finished groups of each column, best first.
    styles: dict[SeedGroup, CellStyle]
    clearly_worse: set[SeedGroup]

    @classmethod
    def from_series(cls, rows: Sequence[ResultSeries], columns: Sequence[str], metric: str) -> Self:
        """Rank `rows` by `metric` in each of `columns`, and test each against the best."""
        rankings: dict[str, list[SeedGroup]] = {}
        styles: dict[SeedGroup, CellStyle] = {}
        p_values: dict[SeedGroup, float] = {}
        family_size = 0
        for column in columns:
            groups = [group for series in rows if (group := series.groups.get(column)) and group.results]
            if not groups:
                continue
            scores = {group: group.get_sample(metric).estimate.value for group in groups}
            best, *others = rankings[column] = sorted(groups, key=scores.__getitem__, reverse=True)
            if others:
                # Scores that print alike get the same style.
                first, *lower = sorted({round(score, 1) for score in scores.values()}, reverse=True)
                styles |= {group: "best" for group in groups if round(scores[group], 1) == first}
                styles |= {group: "second" for group in groups if round(scores[group], 1) in lower[:1]}
            # The best is selected from the results, so the family is every pair that could have been tested.
            family_size += math.comb(len(groups), 2)
            for group in others:
                difference = best.get_sample(metric).estimate_difference(group.get_sample(metric))
                if difference.includes_seed_variance:
                    p_values[group] = difference.p_value
        adjusted = zip(p_values, apply_holm_correction(list(p_values.values()), family_size), strict=True)
        return cls(rankings, styles, {group for group, p_value in adjusted if p_value < SIGNIFICANCE_LEVEL})
