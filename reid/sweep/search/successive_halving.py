"""Asynchronous successive halving (ASHA; Li et al., MLSys 2020): decide promotions as scores arrive."""

import bisect
import math
from dataclasses import dataclass, field
from itertools import islice


@dataclass
class _Rung:
    scores: dict[int, float | None] = field(default_factory=dict)  # By candidate index. None marks a failure.
    ranking: list[tuple[float, int]] = field(default_factory=list)  # Sorted (-score, index), without failures.
    entered: set[int] = field(default_factory=set)  # The candidates that have a score here, or are running.


class SuccessiveHalving:
    """Promotes a rung's best waiting candidate whenever fewer than `1 / reduction` of its scores have been promoted.

    That quota is rounded down while more scores can arrive, and up afterwards, so the best candidate of a rung is
    always promoted. ASHA as published has no quota: it promotes whatever is in the best `1 / reduction`. With a sampler
    whose proposals improve, that is most new candidates. With the quota, a search costs what synchronous halving does.

    Candidates are identified by index, and the lower index wins a tie.

    Args:
        candidate_count: The number of candidates that will enter the first rung.
        rung_count: The number of rungs.
        reduction: The inverse of the fraction that each rung promotes.
    """

    def __init__(self, candidate_count: int, rung_count: int, reduction: int) -> None:
        self._candidate_count, self._reduction = candidate_count, reduction
        self._rungs = [_Rung() for _ in range(rung_count)]

    def start(self, index: int, rung_index: int) -> None:
        """Record that candidate `index` has started to train for the rung."""
        self._rungs[rung_index].entered.add(index)

    def report(self, index: int, rung_index: int, score: float | None) -> None:
        """Record a score, where higher is better, or None for a failure. It replaces any earlier score."""
        rung = self._rungs[rung_index]
        if (previous_score := rung.scores.get(index)) is not None:
            rung.ranking.remove((-previous_score, index))
        rung.scores[index] = score
        if score is not None:
            bisect.insort(rung.ranking, (-score, index))

    def get_promotions(self) -> list[tuple[int, int]]:
        """Return `(index, next rung index)` for each candidate that is due for promotion, highest rung first."""
        closed_count = self.count_closed_rungs()
        return [
            (index, rung_index + 1)
            for rung_index in reversed(range(len(self._rungs) - 1))
            for index in self._get_promotable(rung_index, is_closed=rung_index < closed_count)
        ]

    def count_closed_rungs(self) -> int:
        """Return how many rungs, from the first, can receive no further score."""
        if len(self._rungs[0].entered) < self._candidate_count:
            return 0
        for rung_index, rung in enumerate(self._rungs):
            is_running = len(rung.scores) < len(rung.entered)
            if is_running or (rung_index and self._get_promotable(rung_index - 1, is_closed=True)):
                return rung_index
        return len(self._rungs)

    def _get_promotable(self, rung_index: int, is_closed: bool) -> list[int]:
        rung, promoted = self._rungs[rung_index], self._rungs[rung_index + 1].entered
        quota = (math.ceil if is_closed else math.floor)(len(rung.scores) / self._reduction)
        waiting = (index for _, index in rung.ranking if index not in promoted)
        return list(islice(waiting, max(0, quota - len(promoted))))
