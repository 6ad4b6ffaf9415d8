"""The history of a search, which is stored in its sweep record."""

from typing import Any, Literal

from pydantic import BaseModel

# paused: scored below the last rung, and may still be promoted. pruned: no further result can promote it.
CandidateState = Literal["running", "paused", "pruned", "failed", "finished"]


class RungRecord(BaseModel):
    """One candidate's evaluation at one rung."""

    pause_epochs: dict[str, int | None] = {}  # By trial id. None if the trial trains to its last epoch.
    started_at: float  # Unix time of the proposal or promotion.
    finished_at: float | None = None  # None until all of the candidate's trials have ended.
    score: float | None = None  # The objective. None while the rung runs, and if it failed.


class CandidateRecord(BaseModel):
    """One proposal of settings. It trains one trial for each point of its method's grid."""

    method: str  # The variant's name.
    index: int  # In the order of proposal, per method.
    settings: dict[str, Any]
    state: CandidateState = "running"
    rungs: list[RungRecord] = []  # The rungs that it has reached, from the first.

    @property
    def scores(self) -> list[float | None]:
        """The objective at each rung that has ended. None marks a failure."""
        return [rung.score for rung in self.rungs if rung.finished_at is not None]


class MethodSearchRecord(BaseModel):
    key: str  # The fingerprint in the name of the method's proposals file.
    space: dict[str, dict[str, Any]]  # As in the sweep file, such as {"lr": {"log_uniform": [0.0001, 0.01]}}.
    expected_epochs: int  # The total over all candidates, if each rung promotes 1 / `reduction` of its candidates.


class SearchRecord(BaseModel):
    objective: str
    rung_count: int
    budget: int
    is_finished: bool
    methods: dict[str, MethodSearchRecord]  # By the variant's name.
    candidates: list[CandidateRecord]

    def rank_candidates(self, method: str) -> list[CandidateRecord]:
        """Return the candidates of `method`, best first: by the highest rung, then by its score. Failures are last."""

        def get_sort_key(candidate: CandidateRecord) -> tuple[bool, int, float]:
            last_score = candidate.scores[-1] if candidate.scores else None
            return last_score is None, -len(candidate.scores), -(last_score or 0)

        return sorted((candidate for candidate in self.candidates if candidate.method == method), key=get_sort_key)
