"""Find what is missing from the workspace, as tasks with dependencies. No other module does that."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from reid.data.dataset import Dataset
from reid.evaluation.evaluator import Evaluation
from reid.models.view_parser import ViewParser
from reid.preprocessing.auxiliary_inputs import AuxiliarySource, MaskTask, ParserTask, find_auxiliary_source
from reid.preprocessing.weather_shards import DepthShardTask, ImageRequirement, ShardTask, WeatherShardTask
from reid.runtime.device import Device
from reid.runtime.task import Task
from reid.trial.config import Trial
from reid.trial.model_file import load_trial
from reid.trial.runner import EvaluationTask, TrainingTask, TrialStep
from reid.trial.task import TrialTask
from reid.view_parsing.source import ParserSource
from reid.weather.conditions import WeatherCondition

type TaskKeys = frozenset[str]


@dataclass(frozen=True)
class _TrainedAuxiliarySource:
    """The frozen network inside a trial's model. Training that network again need not give the same weights."""

    trial: Trial

    @property
    def key(self) -> str:
        return self.trial.id

    def load(self, device: Device) -> ViewParser:
        source = find_auxiliary_source(load_trial(self.trial.store, self.trial.config.code).method)
        assert source
        return source.load(device)


class TaskPlanner:
    """Each `plan_` method adds the tasks that no earlier call has added. `pop_tasks` returns them."""

    def __init__(self) -> None:
        self._new_tasks: list[Task] = []
        self._planned_keys: set[str] = set()
        self._input_keys: dict[Hashable, TaskKeys] = {}  # Most trials of a sweep read the same images.
        self._directory_listings: dict[str, set[str]] = {}
        self._last_step_keys: dict[str, str] = {}  # By trial id.

    def pop_tasks(self) -> list[Task]:
        """Return the tasks that were added since the last call. Each comes after its dependencies."""
        tasks, self._new_tasks = self._new_tasks, []
        return tasks

    def plan_trial(self, request: TrialTask) -> TrialStep:
        """Add the tasks of a trial that has pending evaluations, and return the one that completes it."""
        trial, evaluations = request.trial, request.get_pending_evaluations()
        # A search may request a later epoch while an earlier one is running. It then resumes from that checkpoint.
        earlier_keys = frozenset([self._last_step_keys[trial.id]] if trial.id in self._last_step_keys else [])
        step: TrialStep
        if request.pause_at is not None:
            keys = self.plan_training_inputs(request) | self.plan_evaluation_inputs(evaluations, trial.parser)
            step = TrainingTask(request, dependencies=keys | earlier_keys)
        elif request.needs_training():
            training = TrainingTask(request, dependencies=self.plan_training_inputs(request) | earlier_keys)
            self._add_task(training)
            keys = self.plan_evaluation_inputs(evaluations, trial.parser)
            step = EvaluationTask(request, dependencies=keys | {training.key})
        else:
            source = _TrainedAuxiliarySource(trial) if trial.parser else None
            step = EvaluationTask(request, dependencies=self.plan_evaluation_inputs(evaluations, source))
        self._add_task(step)
        self._last_step_keys[trial.id] = step.key
        return step

    def plan_training_inputs(self, request: TrialTask) -> TaskKeys:
        """Add the tasks that compute what training and its validations read, and return their keys."""
        trial, keys = request.trial, frozenset[str]()
        if trial.parser:
            keys = self._add_if_missing(ParserTask(trial.parser))
        if trial.config.total_epochs:
            # With online weather, each batch is parsed as it is made.
            source = None if trial.condition.mix else trial.parser
            cache_key = (trial.dataset, trial.condition, source.key if source else None)
            if cache_key not in self._input_keys:
                requirement = (trial.dataset, trial.condition, trial.dataset.train_rows)
                self._input_keys[cache_key] = self.plan_images(requirement, source)
            keys |= self._input_keys[cache_key]
        return keys | self.plan_evaluation_inputs(request.validations, trial.parser)

    def plan_evaluation_inputs(self, evaluations: Iterable[Evaluation], source: AuxiliarySource | None) -> TaskKeys:
        """Add the tasks that compute what `evaluations` read, and return their keys.

        Args:
            source: The network that computes the method's auxiliary input, if it has one.
        """
        key_sets = []
        for evaluation in evaluations:
            cache_key = (evaluation.dataset, evaluation.fingerprint, source.key if source else None)
            if cache_key not in self._input_keys:
                requirements = merge_requirements(evaluation.get_requirements())
                self._input_keys[cache_key] = _merge_keys(self.plan_images(item, source) for item in requirements)
            key_sets.append(self._input_keys[cache_key])
        return _merge_keys(key_sets)

    def plan_images(self, requirement: ImageRequirement, source: AuxiliarySource | None = None) -> TaskKeys:
        """Add the depth, weather and mask tasks that `requirement` is missing, and return their keys."""
        keys = _merge_keys(self._plan_shards(requirement))
        if source is None:
            return keys
        parser_keys = self._add_if_missing(ParserTask(source)) if isinstance(source, ParserSource) else frozenset()
        return keys | self._add_if_missing(MaskTask(source, *requirement, dependencies=keys | parser_keys))

    def _plan_shards(self, requirement: ImageRequirement) -> Iterable[TaskKeys]:
        dataset, condition, rows = requirement
        if not (condition.is_generated or condition.needs_dpt):
            return
        shards = dataset.open_images().list_shard_files(rows)
        if condition.is_generated:
            tasks = (WeatherShardTask(dataset.workspace, shard, condition) for shard in shards)
            shards = [task.source for task in tasks if not self._is_stored(task)]
        # All depth is added first, because alternating with a user's weather would restart the worker for each shard.
        depth_keys = [
            self._add_task(task) if condition.needs_dpt and not self._is_stored(task) else frozenset[str]()
            for task in (DepthShardTask(dataset.workspace, shard) for shard in shards)
        ]
        for shard, keys in zip(shards, depth_keys, strict=True):
            if condition.is_generated:
                keys = self._add_task(WeatherShardTask(dataset.workspace, shard, condition, dependencies=keys))
            yield keys

    def _is_stored(self, task: ShardTask) -> bool:
        """Equals `task.is_complete()`, with one request for a whole directory instead of one for each shard."""
        directory = task.output.get_sibling("")
        if directory.path not in self._directory_listings:
            self._directory_listings[directory.path] = {file.name for file in directory.list_directory()}
        return task.output.name in self._directory_listings[directory.path]

    def _add_if_missing(self, task: Task) -> TaskKeys:
        return self._add_task(task) if task.key in self._planned_keys or not task.is_complete() else frozenset()

    def _add_task(self, task: Task) -> TaskKeys:
        key = task.key
        # The queue decides about a repeated trial step, because the driver needs a result for each request.
        if key not in self._planned_keys or isinstance(task, TrialStep):
            self._planned_keys.add(key)
            self._new_tasks.append(task)
        return frozenset([key])


def merge_requirements(requirements: Iterable[ImageRequirement]) -> list[ImageRequirement]:
    """Return one requirement for each dataset and condition, with the union of the rows."""
    rows_by_images: dict[tuple[Dataset, WeatherCondition], np.ndarray] = {}
    for dataset, condition, rows in requirements:
        rows_by_images[dataset, condition] = np.union1d(rows_by_images.get((dataset, condition), rows), rows)
    return [(dataset, condition, rows) for (dataset, condition), rows in rows_by_images.items()]


def _merge_keys(key_sets: Iterable[TaskKeys]) -> TaskKeys:
    return frozenset[str]().union(*key_sets)
