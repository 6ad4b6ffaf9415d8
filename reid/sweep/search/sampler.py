"""Propose settings with Optuna's tree-structured Parzen estimator (TPE)."""

import json
import math
import random
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from reid.sweep.search.config import SearchRange, SearchSpace

MAX_TPE_ATTEMPTS = 5  # After this many duplicates, a proposal is sampled uniformly from the untried settings.
SIGNIFICANT_DIGITS = 4
FAILURE_SCORE = 0.0  # The lowest possible mAP, which steers TPE away from settings that fail.

type Proposal = dict[str, Any]


def count_proposals(space: SearchSpace) -> float:
    """Return the number of distinct settings in `space`, which is infinite if any range is continuous."""
    return math.prod(math.inf if values.is_continuous else len(_list_values(values)) for values in space.values())


class ProposalSampler:
    """Proposes distinct settings. Each depends only on the earlier ones and their scores, also after a restart.

    Args:
        space: The values of each searched setting.
        random_count: Proposals are random until this many scores have been reported.
    """

    def __init__(self, space: SearchSpace, random_count: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space, self._random_count = space, random_count
        self._distributions = {key: _create_distribution(values) for key, values in space.items()}
        self._study = optuna.create_study(direction="maximize")
        self._trial_numbers: list[int] = []  # Optuna's number of each added proposal.
        self._serialized_proposals: set[str] = set()

    def add(self, proposal: Proposal) -> None:
        """Register `proposal` as running, under the next index. TPE avoids the neighborhood of running proposals."""
        parameters = {key: _encode_value(proposal[key], values) for key, values in self._space.items()}
        trial = optuna.create_trial(state=TrialState.RUNNING, params=parameters, distributions=self._distributions)
        self._study.add_trial(trial)
        self._trial_numbers.append(len(self._study.get_trials(deepcopy=False)) - 1)
        self._serialized_proposals.add(_serialize_value(proposal))

    def report(self, index: int, score: float | None) -> None:
        """Record the first score of the proposal at `index`, or None if it failed."""
        value = FAILURE_SCORE if score is None else score
        self._study.tell(self._trial_numbers[index], value, skip_if_finished=True)

    def sample(self) -> Proposal:
        """Return settings that have not been added. The caller ensures that the space has some left."""
        seed = len(self._trial_numbers)
        self._study.sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=self._random_count, constant_liar=True
        )
        for _ in range(MAX_TPE_ATTEMPTS):
            trial = self._study.ask(self._distributions)
            proposal = {key: _decode_value(trial.params[key], values) for key, values in self._space.items()}
            self._study.tell(trial, state=TrialState.FAIL)  # TPE ignores it. `add` registers the rounded values.
            if _serialize_value(proposal) not in self._serialized_proposals:
                return proposal
        generator = random.Random(seed)
        while _serialize_value(proposal) in self._serialized_proposals:
            proposal = {
                key: generator.uniform(*values.bounds)
                if values.is_continuous
                else generator.choice(_list_values(values))
                for key, values in self._space.items()
            }
        return proposal


def _serialize_value(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _list_values(values: SearchRange) -> Sequence[Any]:
    """Return the distinct values of a discrete range."""
    if values.choice:
        return list({_serialize_value(value): value for value in values.choice}.values())
    low, high = values.bounds
    return range(low, high + 1, values.step)


def _create_distribution(values: SearchRange) -> BaseDistribution:
    if values.choice:  # Sampled by index, since Optuna's categories cannot be lists.
        return CategoricalDistribution(range(len(values.choice)))
    low, high = values.bounds
    if values.is_continuous:
        return FloatDistribution(low, high, log=values.is_logarithmic)
    return IntDistribution(low, high, log=values.is_logarithmic, step=values.step)


def _encode_value(value: Any, values: SearchRange) -> Any:
    return values.choice.index(value) if values.choice else value


def _decode_value(parameter: Any, values: SearchRange) -> Any:
    if values.choice:
        return values.choice[parameter]
    if not values.is_continuous:
        return parameter
    low, high = values.bounds
    return min(max(float(f"{parameter:.{SIGNIFICANT_DIGITS}g}"), low), high)
