"""The true-accept rate at a fixed false-accept rate, computed exactly from chunks of a distance matrix."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A matrix product gives equal vectors distances that differ by rounding. Distances this close count as tied.
TIE_TOLERANCE = 2e-6


class OperatingPoint(NamedTuple):
    threshold: float  # A pair is accepted if its distance is strictly less than this.
    true_accept_rate: float  # Percent of same-identity pairs that are accepted.


class VerificationAccumulator:
    """Collects pair distances, keeping only the smallest negative (different-identity) ones that a threshold needs.

    Args:
        negative_count: The number of negative pairs in all chunks together.
        false_accept_rates: Fractions in (0, 1). A rate that allows less than one false accept cannot be measured, and
            gets no operating point.
    """

    def __init__(self, negative_count: int, false_accept_rates: Sequence[float]) -> None:
        # The epsilon keeps a product such as 0.29 * 100 from rounding down to 28.
        allowed_counts = {rate: math.floor(rate * negative_count + 1e-9) for rate in false_accept_rates}
        self._allowed_counts = {rate: min(count, negative_count - 1) for rate, count in allowed_counts.items() if count}
        self._capacity = max(self._allowed_counts.values(), default=0) + 1
        self._upper_bound = math.inf  # On the CPU, no negative distance at or above this can affect a threshold.
        self._negatives: list[Tensor] = []
        self._positives: list[np.ndarray] = []

    def update(self, negatives: Tensor, positives: np.ndarray) -> None:
        """Add a chunk. `negatives` has any shape, with infinity for entries that are not negative pairs."""
        if not self._allowed_counts:
            return
        self._positives.append(positives)
        if negatives.is_cuda:
            self._negatives.append(negatives.flatten())  # A boolean index would synchronize with the GPU.
        else:
            values = negatives.numpy()
            self._negatives.append(torch.from_numpy(values[values < self._upper_bound]))
        if sum(map(len, self._negatives)) >= 2 * self._capacity:
            self._negatives = [self._select_smallest(self._capacity)]
            if not negatives.is_cuda:
                self._upper_bound = self._negatives[0].max().item()

    def compute_operating_points(self) -> dict[float, OperatingPoint]:
        """Return the largest threshold within each false-accept rate. A positive tied with it is rejected."""
        points = {}
        for rate, allowed_count in self._allowed_counts.items():
            threshold = self._select_smallest(allowed_count + 1).max().item() - TIE_TOLERANCE
            accepted_count = sum(int((positives < threshold).sum()) for positives in self._positives)
            points[rate] = OperatingPoint(threshold, 100 * accepted_count / max(1, sum(map(len, self._positives))))
        return points

    def _select_smallest(self, count: int) -> Tensor:
        negatives = torch.cat(self._negatives)
        if negatives.is_cuda:
            return negatives.topk(count, largest=False, sorted=False).values
        negatives.numpy().partition(count - 1)  # In place, and without the index array that topk builds.
        return negatives[:count].clone()
