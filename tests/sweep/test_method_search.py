import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reid.sweep.search.config import SearchSettings
from reid.sweep.search.method_search import MethodSearch, ProposalsRecord, select_next_candidates
from reid.sweep.search.successive_halving import SuccessiveHalving
from tests.sweep.search_simulation import Workload, simulate_asynchronous, simulate_barriers


def create_search(space, stored=None, name="method", **values):
    settings = SearchSettings.parse({"space": space, "budget": 9} | values, "search")
    return MethodSearch(name, settings.space, settings, stored or ProposalsRecord())


def run_serially(search, get_score, restarts=None):
    """Run `search` on one slot. `restarts(record)` rebuilds it from its stored state after every result."""
    while candidates := select_next_candidates([search]):
        for candidate in candidates:
            search.report(candidate, get_score(candidate.settings), 1.0)
        if restarts:
            search = restarts(ProposalsRecord.from_json(search.build_record().model_dump_json(), "record"))
    return search


def test_halving_promotes_before_the_rung_is_complete():
    halving = SuccessiveHalving(candidate_count=9, rung_count=2, reduction=3)
    for index in range(9):
        halving.start(index, 0)
    halving.report(0, 0, 10)
    halving.report(1, 0, 30)
    assert halving.get_promotions() == []
    halving.report(2, 0, 20)
    assert halving.get_promotions() == [(1, 1)]


@given(st.data(), st.integers(1, 30), st.integers(1, 4), st.integers(2, 4))
def test_halving_promotes_the_best_of_each_rung_in_any_order(data, candidate_count, rung_count, reduction):
    halving = SuccessiveHalving(candidate_count, rung_count, reduction)
    running, scores = [(index, 0) for index in range(candidate_count)], [{} for _ in range(rung_count)]
    for entry in running:
        halving.start(*entry)

    def rank(rung_index):
        ranked = sorted((-score, index) for index, score in scores[rung_index].items() if score is not None)
        return [index for _, index in ranked]

    def get_quota(rung_index):
        return math.ceil(len(scores[rung_index]) / reduction)

    while running:
        assert halving.count_closed_rungs() < rung_count
        index, rung_index = running.pop(data.draw(st.integers(0, len(running) - 1)))
        assert index not in scores[rung_index]
        scores[rung_index][index] = data.draw(st.integers(0, 20) | st.none())
        halving.report(index, rung_index, scores[rung_index][index])
        for index, rung_index in halving.get_promotions():
            assert index in rank(rung_index - 1)[: get_quota(rung_index - 1)]
            halving.start(index, rung_index)
            running.append((index, rung_index))
    assert halving.count_closed_rungs() == rung_count
    for rung_index in range(rung_count - 1):
        assert len(scores[rung_index + 1]) == min(get_quota(rung_index), len(rank(rung_index)))
        assert set(rank(rung_index)[:1]) <= scores[rung_index + 1].keys()


def test_search_is_unchanged_by_restarts():
    space = {"x": {"log_uniform": [1e-4, 1]}, "y": {"choice": [[1, 2], [3]]}}

    def create(stored=None):
        return create_search(space, stored, budget=12, batch=3)

    def summarize(search):
        return [(candidate.settings, candidate.scores, candidate.state) for candidate in search.copy_candidates()]

    expected = summarize(run_serially(create(), lambda settings: settings["x"]))
    assert summarize(run_serially(create(), lambda settings: settings["x"], restarts=create)) == expected
    assert {state for *_, state in expected} == {"pruned", "finished"}


def test_search_proposals_approach_the_optimum():
    search = create_search({"x": {"uniform": [0, 1]}}, budget=30, rungs=1)
    run_serially(search, lambda settings: 50 - abs(settings["x"] - 0.8))
    distances = sorted(abs(candidate.settings["x"] - 0.8) for candidate in search.candidates[-15:])
    assert distances[7] < 0.12  # The median for uniform proposals is 0.3.


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"int_uniform": [32, 96], "step": 16}, [32, 48, 64, 80, 96]),
        ({"int_log_uniform": [1, 12]}, list(range(1, 13))),
        ({"choice": [2, 1, 2]}, [1, 2]),
    ],
)
def test_search_tries_each_value_of_small_space_once(values, expected):
    search = run_serially(create_search({"x": values}, budget=20, batch=2), lambda settings: 1 / settings["x"])
    proposed = sorted(candidate.settings["x"] for candidate in search.candidates)
    assert (proposed, {type(value) for value in proposed}, search.is_finished) == (expected, {int}, True)


def test_search_keeps_stored_proposals_beyond_lowered_budget():
    space = {"x": {"uniform": [0, 1]}}
    stored = run_serially(create_search(space), lambda settings: settings["x"]).build_record()
    lowered = create_search(space, stored, budget=4)
    assert (len(lowered.candidates), lowered.build_record()) == (4, stored)


def test_select_next_candidates_alternates_between_methods():
    searches = [create_search({"x": {"uniform": [0, 1]}}, name=name, budget=2) for name in "ab"]
    methods = [candidate.method for _ in range(5) for candidate in select_next_candidates(searches)]
    assert methods == ["a", "b", "a", "b"]


def test_asynchronous_search_keeps_64_slots_busy():
    asynchronous, barriers = (run(256, 64, Workload(0)) for run in (simulate_asynchronous, simulate_barriers))
    assert asynchronous.get_utilization(asynchronous.last_proposal_time) == pytest.approx(1)
    assert barriers.get_utilization(barriers.last_proposal_time) < 0.5
    assert len(asynchronous.intervals) == len(barriers.intervals)
    assert asynchronous.duration < barriers.duration
