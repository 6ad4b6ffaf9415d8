"""Simulate a search on a cluster, with asynchronous promotion and with barriers. No model is trained.

    python -m tests.sweep.search_simulation

Both schedules use the real TPE sampler. A candidate's score is a noisy function of its settings, and each epoch's
duration is log-normal per candidate.
"""

import heapq
import math
import random
from dataclasses import dataclass, field
from statistics import median

from reid.sweep.search.config import SearchSettings
from reid.sweep.search.method_search import MethodSearch, ProposalsRecord, select_next_candidates
from reid.sweep.search.sampler import ProposalSampler

SPACE = {key: {"uniform": [0, 1]} for key in "abcd"}
RUNG_EPOCHS = (1, 3, 9)
DURATION_SIGMA = 0.5  # 5% of the candidates are over 2.3 times as slow as the median.


class Workload:
    def __init__(self, seed):
        self.seed = seed
        generator = random.Random(seed)
        self.optimum = {key: generator.uniform(0.2, 0.8) for key in SPACE}

    def get_duration(self, index, rung_index):
        epochs = RUNG_EPOCHS[rung_index] - (RUNG_EPOCHS[rung_index - 1] if rung_index else 0)
        return epochs * random.Random(f"{self.seed} {index}").lognormvariate(0, DURATION_SIGMA)

    def get_score(self, settings, rung_index):
        """At most 80 at the last rung. Earlier rungs add noise, so they rank candidates imperfectly."""
        quality = 80 * math.exp(-4 * sum((settings[key] - self.optimum[key]) ** 2 for key in SPACE))
        noise = random.Random(f"{self.seed} {settings} {rung_index}").gauss(0, 1)
        return quality + noise * (len(RUNG_EPOCHS) - 1 - rung_index)


@dataclass
class Timeline:
    """Times are in median epochs."""

    slot_count: int
    intervals: list = field(default_factory=list)  # (start, end) of each rung of each candidate.
    final_scores: list = field(default_factory=list)  # (time, score) at the last rung.
    last_proposal_time: float = 0

    @property
    def duration(self):
        return max(end for _, end in self.intervals)

    @property
    def best_score(self):
        return max(score for _, score in self.final_scores)

    def get_utilization(self, end_time=None):
        end_time = end_time or self.duration
        busy_time = sum(max(0, min(end, end_time) - start) for start, end in self.intervals)
        return busy_time / (end_time * self.slot_count)

    def get_time_to_reach(self, target_score):
        return min(time for time, score in self.final_scores if score >= target_score)


def create_settings(budget, slot_count):
    """A batch fills the cluster, which is the best case for barriers."""
    return SearchSettings.parse({"space": SPACE, "budget": budget, "batch": slot_count}, "The simulation")


def simulate_asynchronous(budget, slot_count, workload):
    settings, timeline = create_settings(budget, slot_count), Timeline(slot_count)
    search = MethodSearch("method", settings.space, settings, ProposalsRecord())
    now, running, queued = 0.0, [], []
    while True:
        while len(running) < slot_count and (queued := queued or select_next_candidates([search])):
            candidate = queued.pop(0)
            end = now + workload.get_duration(candidate.index, len(candidate.rungs) - 1)
            heapq.heappush(running, (end, candidate.index))
            timeline.intervals.append((now, end))
            if len(candidate.rungs) == 1:
                timeline.last_proposal_time = now
        if not running:
            assert search.is_finished
            return timeline
        now, index = heapq.heappop(running)
        candidate = search.candidates[index]
        score = workload.get_score(candidate.settings, len(candidate.rungs) - 1)
        search.report(candidate, score, now)
        if len(candidate.rungs) == settings.rungs:
            timeline.final_scores.append((now, score))


def simulate_barriers(budget, slot_count, workload):
    """Synchronous successive halving, which waits for the slowest trial of each batch and of each rung."""
    settings, timeline = create_settings(budget, slot_count), Timeline(slot_count)
    sampler, proposals = ProposalSampler(settings.space, settings.batch), []

    def run_stage(indices, rung_index):
        free_times = [timeline.duration if timeline.intervals else 0.0] * slot_count
        scores = {}
        for index in indices:
            start = heapq.heappop(free_times)
            end = start + workload.get_duration(index, rung_index)
            heapq.heappush(free_times, end)
            timeline.intervals.append((start, end))
            scores[index] = workload.get_score(proposals[index], rung_index)
            if rung_index == 0:
                timeline.last_proposal_time = start
            if rung_index == settings.rungs - 1:
                timeline.final_scores.append((end, scores[index]))
        return scores

    scores = {}
    for start_index in range(0, budget, settings.batch):
        indices = range(start_index, min(budget, start_index + settings.batch))
        for _ in indices:
            proposals.append(sampler.sample())
            sampler.add(proposals[-1])
        scores |= run_stage(indices, 0)
        for index in indices:
            sampler.report(index, scores[index])
    for rung_index, size in list(enumerate(settings.get_rung_sizes(budget)))[1:]:
        scores = run_stage(sorted(scores, key=scores.get, reverse=True)[:size], rung_index)
    return timeline


def print_comparison(budget, seed_count, slot_count=64):
    rows = {"asynchronous": [], "barriers": []}
    for seed in range(seed_count):
        timelines = [run(budget, slot_count, Workload(seed)) for run in (simulate_asynchronous, simulate_barriers)]
        target_score = min(timeline.best_score for timeline in timelines)
        for values, timeline in zip(rows.values(), timelines, strict=True):
            values.append(
                {
                    "busy % until the last proposal": 100 * timeline.get_utilization(timeline.last_proposal_time),
                    "busy % overall": 100 * timeline.get_utilization(),
                    "time to 99% of the best": timeline.get_time_to_reach(0.99 * target_score),
                    "time to the best": timeline.get_time_to_reach(target_score),
                    "duration": timeline.duration,
                    "epochs": sum(end - start for start, end in timeline.intervals),
                    "best score": timeline.best_score,
                }
            )
    print(f"budget {budget}, {slot_count} slots, median of {seed_count} seeds")
    for name, values in rows.items():
        print(f"  {name}: " + ", ".join(f"{key} {median(row[key] for row in values):.1f}" for key in values[0]))


if __name__ == "__main__":
    for budget, seed_count in ((512, 5), (2048, 3), (4096, 1)):
        print_comparison(budget, seed_count)
