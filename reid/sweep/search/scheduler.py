"""Hyperparameter search as a `TrialScheduler`: turn candidates into trial requests, and results into scores."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import Any, NamedTuple

from reid.errors import UserError, format_truncated_list
from reid.storage.hashing import compute_fingerprint
from reid.sweep.config import MAIN_AXES, GridPoint, Sweep
from reid.sweep.planner import SweepPlan
from reid.sweep.scheduler import TrialRequest
from reid.sweep.search.config import SearchSettings, SearchSpace
from reid.sweep.search.method_search import MethodSearch, ProposalsRecord, select_next_candidates
from reid.sweep.search.sampler import Proposal
from reid.sweep_results.search_record import CandidateRecord, MethodSearchRecord, SearchRecord
from reid.sweep_results.sweep_record import GridPointRecord, SweepRecord
from reid.trial.data_config import DatasetCache
from reid.trial.identity import compute_literal_id, list_method_versions
from reid.trial.store import EvaluationRecord
from reid.utils.logging import get_logger

logger = get_logger(__name__)

UNSEARCHABLE_SETTINGS = (*MAIN_AXES, "epochs", "prompt_epochs", "validation")
_HASHED_CELL_FIELDS: dict[str, Any] = dict.fromkeys(("epochs", "pause_at"), True) | {
    "evaluations": {"__all__": {"fingerprint", "protocol", "labels"}}
}


def create_search_plan(sweep: Sweep, datasets: DatasetCache) -> SweepPlan:
    """Return an empty plan whose trials are scored on validation identities only."""
    return SweepPlan(sweep.config.name, datasets, sweep.config.evaluate, validation_only=True)


def plan_first_candidates(sweep: Sweep, datasets: DatasetCache) -> SweepPlan:
    """Validate each method's space, and return the plan of one fully trained candidate per method."""
    plan = create_search_plan(sweep, datasets)
    for name, (variant, _) in sweep.variants.items():
        create_search_plan(sweep, datasets).add(_validate_space(sweep, name))
        plan.add(sweep.expand_variant(name, _get_corner(sweep.get_search_space(variant), 0)))
    return plan


def _get_corner(space: SearchSpace, index: int) -> Proposal:
    """Return the settings that take each range's bound or choice at `index`, or else its last one."""
    options = {key: values.choice or values.bounds for key, values in space.items()}
    return {key: values[min(index, len(values) - 1)] for key, values in options.items()}


def _validate_space(sweep: Sweep, name: str) -> list[GridPoint]:
    """Check the variant's space, and return grid points that cover each bound and each choice."""
    variant, _ = sweep.variants[name]
    space = sweep.get_search_space(variant)
    if not space:
        raise UserError(f"The search has no settings to try for {name}. Add search.space, or a `space` to its variant.")
    fixed = {*UNSEARCHABLE_SETTINGS, *sweep.get_grid(variant), *variant.set, *(sweep.config.set.keys() - variant.space)}
    if clashing := sorted(space.keys() & fixed):
        raise UserError(
            f"{format_truncated_list(clashing)} cannot be searched for {name}: the sweep or the variant fixes it, or "
            "the search depends on it."
        )
    corners = [_get_corner(space, index) for index in range(max(len(r.choice or r.bounds) for r in space.values()))]
    points = [point for corner in corners for point in sweep.expand_variant(name, corner)]
    for key, values in space.items():
        if values.is_continuous:
            low, high = values.bounds
            try:  # An integer setting accepts whole bounds, but not this value between them.
                sweep.expand_variant(name, corners[0] | {key: low + (high - low) / math.pi})
            except UserError as error:
                raise UserError(f"{error} For integers, search {key} with int_uniform or int_log_uniform.") from None
    return points


def get_pause_epoch(point: GridPoint, settings: SearchSettings, rung_index: int) -> int | None:
    """Return the epoch at which the rung scores the trial, or None if that is its last epoch.

    Rungs divide only the last stage. Pausing CLIP-ReID in its prompt stage would score an untrained image encoder.
    """
    stage_epochs, total_epochs = point.config.settings["epochs"], point.config.total_epochs
    rung_epochs = math.ceil(stage_epochs / settings.reduction ** (settings.rungs - 1 - rung_index))
    return total_epochs - stage_epochs + rung_epochs if rung_epochs < stage_epochs else None


class _CandidatePoint(NamedTuple):
    candidate_index: int
    pause_epochs: list[int | None]  # At each rung that the candidate has reached.


@dataclass
class _PendingRung:
    """Collects the results of one candidate's trials at one rung."""

    candidate: CandidateRecord
    trial_count: int
    scores: list[float | None] = field(default_factory=list)
    finished_at: float = 0


class SearchScheduler:
    """Tries each candidate on every point of its method's grid. Its score is the mean objective of those trials.

    Each method has its own sampler, rungs and budget. Proposals and promotions are stored before their trials are
    requested, so a killed search continues with the same candidates. Create it while holding the sweep's lock.
    """

    def __init__(self, sweep: Sweep, datasets: DatasetCache) -> None:
        assert sweep.config.search
        self._sweep, self._datasets, self._settings = sweep, datasets, sweep.config.search
        plan_first_candidates(sweep, datasets).require_data()
        self._searches: dict[str, MethodSearch] = {}
        self._methods: dict[str, MethodSearchRecord] = {}
        for name in sweep.variants:
            self._load_method(name)
        # The driver reports stored results without running anything, which rebuilds the sweep record.
        self._resumed = [candidate for search in self._searches.values() for candidate in search.candidates]
        self._pending: dict[TrialRequest, _PendingRung] = {}
        self._changed_methods: set[str] = set()
        self._points: dict[str, _CandidatePoint] = {}  # By the fingerprint of their axes.

    def suggest_trials(self) -> Sequence[TrialRequest]:
        requests: list[TrialRequest] = []
        while not requests:
            candidates, self._resumed = self._resumed or select_next_candidates([*self._searches.values()]), []
            if not candidates:
                break
            self._changed_methods.update(candidate.method for candidate in candidates)
            requests = [request for candidate in candidates for request in self._request_rung(candidate)]
        # Scores are saved here too. One that a kill loses is recomputed from the trial's stored results.
        while self._changed_methods:
            name = self._changed_methods.pop()
            file = self._datasets.workspace.get_proposals_file(self._sweep.config.name, self._methods[name].key)
            self._searches[name].build_record().save(file)
        return requests

    def report_trial(self, request: TrialRequest, results: list[EvaluationRecord], failure: str | None) -> None:
        pending = self._pending.pop(request)
        reduce = mean if self._settings.objective == "mean" else min
        pending.scores.append(None if failure else reduce([result.scores.mAP for result in results]))
        pending.finished_at = max(pending.finished_at, *[result.finished_at for result in results] or [time.time()])
        if len(pending.scores) == pending.trial_count:
            scores = [score for score in pending.scores if score is not None]
            score = mean(scores) if len(scores) == pending.trial_count else None
            self._searches[pending.candidate.method].report(pending.candidate, score, pending.finished_at)
            self._changed_methods.add(pending.candidate.method)

    def annotate_record(self, record: SweepRecord) -> SweepRecord:
        candidates = {name: search.copy_candidates() for name, search in self._searches.items()}
        cells = []
        for cell in record.cells:
            index, pause_epochs = self._points[compute_fingerprint(cell.axes)]
            rungs = candidates[cell.axes["method"]][index].rungs
            for rung_index, rung in enumerate(rungs):
                epochs_by_trial = rung.pause_epochs | {cell.trial: pause_epochs[rung_index]}
                rungs[rung_index] = rung.model_copy(update={"pause_epochs": epochs_by_trial})
            cells.append(cell.model_copy(update={"candidate": index}))
        search = SearchRecord(
            objective=self._settings.objective,
            rung_count=self._settings.rungs,
            budget=self._settings.budget,
            is_finished=not self._pending and all(search.is_finished for search in self._searches.values()),
            methods=self._methods,
            candidates=[candidate for method_candidates in candidates.values() for candidate in method_candidates],
        )
        return record.model_copy(update={"cells": cells, "search": search})

    def _load_method(self, name: str) -> None:
        variant, _ = self._sweep.variants[name]
        space = self._sweep.get_search_space(variant)
        points = self._sweep.expand_variant(name, _get_corner(space, 0))
        keys = self._list_proposals_keys(space, points, [*MAIN_AXES, *self._sweep.get_extra_axes(variant)])
        files = {key: self._datasets.workspace.get_proposals_file(self._sweep.config.name, key) for key in keys}
        key = next((key for key in keys if files[key].exists()), keys[0])
        stored = ProposalsRecord.load(files[key])
        self._searches[name] = search = MethodSearch(name, space, self._settings, stored or ProposalsRecord())
        self._methods[name] = MethodSearchRecord(
            key=key,
            space={key: values.model_dump(mode="json", exclude_defaults=True) for key, values in space.items()},
            expected_epochs=sum(self._count_expected_epochs(point, search.candidate_count) for point in points),
        )

    def _list_proposals_keys(self, space: SearchSpace, points: list[GridPoint], axis_names: list[str]) -> list[str]:
        """Fingerprint all that a method's scores depend on. The budget and other methods can change without loss.

        A new search uses the first key. The first release hashed a user's exact source text, which gives the others.
        """
        plan = create_search_plan(self._sweep, self._datasets)
        plan.add(points)
        settings = self._settings.model_dump(mode="json", include={"objective", "reduction", "rungs", "batch"})
        ranges = {key: values.dump_for_fingerprint() for key, values in space.items()}

        def dump_cell(cell: GridPointRecord, method_version: str) -> dict[str, Any]:
            return cell.model_dump(include=_HASHED_CELL_FIELDS) | {
                "trial": compute_literal_id(plan.trials[cell.trial].trial, cell.axes["weather"], method_version),
                "axes": {key: cell.axes[key] for key in axis_names},
            }

        versions = (version for request in plan.trials.values() for version in list_method_versions(request.trial))
        return [
            compute_fingerprint(
                settings | {"space": ranges}, [dump_cell(cell, version) for cell in plan.cells.values()]
            )
            for version in dict.fromkeys(versions)
        ]

    def _count_expected_epochs(self, point: GridPoint, candidate_count: int) -> int:
        total, previous_epoch = 0, 0
        for rung_index, count in enumerate(self._settings.get_rung_sizes(candidate_count)):
            epoch = get_pause_epoch(point, self._settings, rung_index) or point.config.total_epochs
            total, previous_epoch = total + count * (epoch - previous_epoch), epoch
        return total

    def _request_rung(self, candidate: CandidateRecord) -> list[TrialRequest]:
        """Return the requests for the candidate's last rung. A candidate with invalid settings fails without any."""
        try:
            points = self._sweep.expand_variant(candidate.method, candidate.settings)
        except UserError as error:  # Settings that are each within their range can still be invalid together.
            logger.warning(f"Candidate {candidate.index} of {candidate.method} fails without training. {error}")
            self._searches[candidate.method].report(candidate, None, time.time())
            return []
        requests = []
        for point in points:
            pause_epochs = [get_pause_epoch(point, self._settings, index) for index in range(len(candidate.rungs))]
            self._points[compute_fingerprint(point.axes)] = _CandidatePoint(candidate.index, pause_epochs)
            requests.append(TrialRequest(point, pause_epochs[-1]))
        self._pending |= dict.fromkeys(requests, _PendingRung(candidate, len(requests)))
        return requests
