"""The state of one method's search: its candidates, their rungs and their scores. It runs and reads nothing."""

import time

from reid.storage.records import Record
from reid.sweep.search.config import SearchSettings, SearchSpace
from reid.sweep.search.sampler import Proposal, ProposalSampler, count_proposals
from reid.sweep.search.successive_halving import SuccessiveHalving
from reid.sweep_results.search_record import CandidateRecord, CandidateState, RungRecord


class ProposalsRecord(Record):
    """The stored state of a `MethodSearch`."""

    proposals: list[Proposal] = []
    rungs: list[list[RungRecord]] = []  # For each proposal. Files of the first release have none.


class MethodSearch:
    """Combines the sampler with successive halving. A candidate always trains for the last of its `rungs`.

    Args:
        name: The variant's name.
        space: The values of each searched setting.
        settings: The sweep's `search:` section.
        stored: The state of an earlier launch. Its failed rungs become pending again.
    """

    def __init__(self, name: str, space: SearchSpace, settings: SearchSettings, stored: ProposalsRecord) -> None:
        self.name, self.candidates = name, list[CandidateRecord]()
        self.candidate_count = int(min(settings.budget, count_proposals(space)))
        self._stored, self._rung_count = stored, settings.rungs
        self._sampler = ProposalSampler(space, settings.batch)
        self._halving = SuccessiveHalving(self.candidate_count, settings.rungs, settings.reduction)
        for index, proposal in enumerate(stored.proposals[: self.candidate_count]):
            candidate = self._add_candidate(proposal)
            rungs = stored.rungs[index] if index < len(stored.rungs) else []
            for rung in rungs or [RungRecord(started_at=time.time())]:
                self._start_rung(candidate, rung.started_at)
                if rung.score is not None:
                    self.report(candidate, rung.score, rung.finished_at)

    @property
    def can_propose(self) -> bool:
        return len(self.candidates) < self.candidate_count

    @property
    def is_finished(self) -> bool:
        return self._halving.count_closed_rungs() == self._rung_count

    def propose(self) -> CandidateRecord:
        """Create a candidate at the first rung. Requires `can_propose`."""
        candidate = self._add_candidate(self._sampler.sample())
        self._start_rung(candidate, time.time())
        return candidate

    def promote(self) -> list[CandidateRecord]:
        """Move every candidate that is due for promotion to its next rung, and return those."""
        promoted = [self.candidates[index] for index, _ in self._halving.get_promotions()]
        for candidate in promoted:
            self._start_rung(candidate, time.time())
        return promoted

    def report(self, candidate: CandidateRecord, score: float | None, finished_at: float | None) -> None:
        """Record the objective at the candidate's last rung, or None for a failure, with its Unix time."""
        rung_index = len(candidate.rungs) - 1
        candidate.rungs[-1] = candidate.rungs[-1].model_copy(update={"score": score, "finished_at": finished_at})
        self._halving.report(candidate.index, rung_index, score)
        if rung_index == 0:
            self._sampler.report(candidate.index, score)

    def copy_candidates(self) -> list[CandidateRecord]:
        """Return a snapshot of the candidates, with their current `state`."""
        closed_count = self._halving.count_closed_rungs()
        return [
            candidate.model_copy(
                update={"state": self._get_state(candidate, closed_count), "rungs": [*candidate.rungs]}
            )
            for candidate in self.candidates
        ]

    def build_record(self) -> ProposalsRecord:
        """Return the state to store. It retains the proposals that a lowered budget has left out."""
        return ProposalsRecord(
            proposals=[*(item.settings for item in self.candidates), *self._stored.proposals[self.candidate_count :]],
            rungs=[*(item.rungs for item in self.candidates), *self._stored.rungs[self.candidate_count :]],
        )

    def _add_candidate(self, proposal: Proposal) -> CandidateRecord:
        self._sampler.add(proposal)
        self.candidates.append(CandidateRecord(method=self.name, index=len(self.candidates), settings=proposal))
        return self.candidates[-1]

    def _start_rung(self, candidate: CandidateRecord, started_at: float) -> None:
        self._halving.start(candidate.index, len(candidate.rungs))
        candidate.rungs.append(RungRecord(started_at=started_at))

    def _get_state(self, candidate: CandidateRecord, closed_count: int) -> CandidateState:
        rung = candidate.rungs[-1]
        if rung.finished_at is None:
            return "running"
        if rung.score is None:
            return "failed"
        if len(candidate.rungs) == self._rung_count:
            return "finished"
        return "pruned" if len(candidate.rungs) <= closed_count else "paused"


def select_next_candidates(searches: list[MethodSearch]) -> list[CandidateRecord]:
    """Return the work for a free slot: all due promotions, or else a proposal for the method that has had fewest."""
    if promoted := [candidate for search in searches for candidate in search.promote()]:
        return promoted
    open_searches = [search for search in searches if search.can_propose]
    return [min(open_searches, key=lambda search: len(search.candidates)).propose()] if open_searches else []
