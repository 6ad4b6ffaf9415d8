"""Confidence intervals and tests that include two sources of variance: training seeds and test vehicles.

SciPy is imported on first use, because the summary that ends every sweep imports this module and needs none of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

SIGNIFICANCE_LEVEL = 0.05
MIN_P_VALUE = 1e-12
PERCENT_BOUNDS = (0.0, 100.0)

type Bounds = tuple[float, float]


class VarianceComponent(NamedTuple):
    variance: float
    degrees_of_freedom: float


@dataclass(frozen=True)
class Estimate:
    """A point estimate and the independent components of its variance."""

    value: float
    components: tuple[VarianceComponent, ...]
    includes_seed_variance: bool

    def compute_margin(self, level: float) -> float:
        """Return the half-width of Banerjee's interval at the significance `level`.

        Each component gets the t quantile of its own degrees of freedom. Welch's interval undercovers with 3 seeds.
        """
        from scipy.special import stdtrit

        return math.sqrt(sum(variance * stdtrit(degrees, level / 2) ** 2 for variance, degrees in self.components))

    @cached_property
    def margin(self) -> float | None:
        """The half-width of the 95% interval, or None with one seed and one vehicle."""
        return self.compute_margin(SIGNIFICANCE_LEVEL) if self.components or self.includes_seed_variance else None

    def get_interval(self, bounds: Bounds = PERCENT_BOUNDS) -> Bounds | None:
        """Return the 95% interval clipped to `bounds`, the range of possible values, which leaves coverage as it is."""
        if self.margin is None:
            return None
        return max(bounds[0], self.value - self.margin), min(bounds[1], self.value + self.margin)

    @cached_property
    def p_value(self) -> float:
        """The significance level at which the interval touches zero."""
        from scipy.optimize import brentq

        def compute_excess(log_level: float) -> float:
            return self.compute_margin(math.exp(log_level)) - abs(self.value)

        if not self.components or abs(self.value) < 1e-9:
            return 1
        if compute_excess(math.log(MIN_P_VALUE)) <= 0:
            return MIN_P_VALUE
        return math.exp(brentq(compute_excess, math.log(MIN_P_VALUE), 0))


@dataclass(frozen=True)
class ScoreSample:
    """A score in percent, split by seed and test vehicle. A vehicle's queries are correlated, so they form one cluster.

    Attributes:
        contributions: Shape (seeds, vehicles). Each row sums to that seed's score.
        query_fractions: Shape (vehicles,). Each vehicle's fraction of the queries; they sum to 1.
    """

    contributions: np.ndarray
    query_fractions: np.ndarray

    @classmethod
    def from_seed_scores(cls, scores: Sequence[float]) -> Self:
        """Build the sample of a score that has no per-vehicle values. Its interval includes seed variance only."""
        return cls(np.array(scores, float)[:, None], np.ones(1))

    @classmethod
    def average_samples(cls, samples: Sequence[Self]) -> Self:
        """Average `samples` that have the same seeds and the same queries."""
        return cls(np.mean([sample.contributions for sample in samples], axis=0), samples[0].query_fractions)

    @property
    def seed_count(self) -> int:
        return len(self.contributions)

    @property
    def standard_deviation(self) -> float | None:
        """The sample standard deviation of the seeds' scores, or None with one seed."""
        return float(self.contributions.sum(1).std(ddof=1)) if self.seed_count > 1 else None

    @cached_property
    def estimate(self) -> Estimate:
        return _estimate_sum(self.contributions.mean(0), self.query_fractions, [self])

    def estimate_difference(self, other: Self) -> Estimate:
        """Estimate `self - other`, paired on the queries, which must be the same. The seeds are independent."""
        differences = self.contributions.mean(0) - other.contributions.mean(0)
        return _estimate_sum(differences, self.query_fractions, [self, other])

    def divide_by(self, denominator: Self) -> Self:
        """Linearize `self / denominator` by the delta method. Both must have the same seeds and the same queries."""
        scale = denominator.estimate.value
        ratio = self.estimate.value / scale
        residuals = (self.contributions - ratio * denominator.contributions) / scale
        return type(self)(residuals + ratio * self.query_fractions, self.query_fractions)


def _estimate_sum(contributions: np.ndarray, query_fractions: np.ndarray, samples: Sequence[ScoreSample]) -> Estimate:
    value, vehicle_count, components = float(contributions.sum()), len(contributions), []
    if vehicle_count > 1:
        squared_residuals = float(np.square(contributions - value * query_fractions).sum())
        components.append(VarianceComponent(squared_residuals * vehicle_count / (vehicle_count - 1), vehicle_count - 1))
    seed_components = [
        VarianceComponent(sample.standard_deviation**2 / sample.seed_count, sample.seed_count - 1)
        for sample in samples
        if sample.standard_deviation is not None
    ]
    if (total := sum(component.variance for component in seed_components)) > 0:
        # The Welch-Satterthwaite equation.
        degrees = 1 / sum((variance / total) ** 2 / degrees for variance, degrees in seed_components)
        components.append(VarianceComponent(total, degrees))
    return Estimate(value, tuple(components), len(seed_components) == len(samples))


def apply_holm_correction(p_values: Sequence[float], family_size: int = 0) -> list[float]:
    """Return Holm's adjusted `p_values`. If `family_size` is larger, the remaining tests count as p = 1."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    remaining_counts = max(family_size, len(order)) - np.arange(len(order))
    adjusted[order] = np.minimum(1, np.maximum.accumulate(remaining_counts * np.asarray(p_values)[order]))
    return adjusted.tolist()
