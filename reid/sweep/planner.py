"""Resolve the grid points of a sweep into trials and their evaluations."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from reid.data.dataset import SYNTHETIC, Dataset, DatasetNotFoundError
from reid.errors import UserError
from reid.evaluation.evaluator import Evaluation, validate_no_training_overlap
from reid.ingest.readers import BENCHMARKS
from reid.preprocessing.weather_shards import list_derived_directories
from reid.runtime.task import Task
from reid.storage.hashing import compute_fingerprint
from reid.sweep.config import GridPoint, Sweep
from reid.sweep.task_planner import TaskPlanner
from reid.sweep_results.sweep_record import GridPointRecord, PlannedEvaluation, SweepRecord
from reid.trial.config import Trial
from reid.trial.data_config import DataConfig, DatasetCache
from reid.trial.task import EvaluationConfig, TrialTask
from reid.weather.conditions import WeatherCondition


class _EvaluationSet(NamedTuple):
    evaluations: list[Evaluation]
    validations: list[Evaluation]
    records: list[PlannedEvaluation]


@dataclass
class SweepPlan:
    """The trials of a sweep. Several grid points may be one trial, and a search adds points as it runs."""

    name: str
    datasets: DatasetCache
    evaluate: EvaluationConfig
    validation_only: bool = False
    cells: dict[str, GridPointRecord] = field(default_factory=dict)  # By the fingerprint of their axes.
    trials: dict[str, TrialTask] = field(default_factory=dict)  # By trial id.
    blocked: dict[str, GridPoint] = field(default_factory=dict)  # Points whose dataset is not in the workspace.
    missing_datasets: dict[str, str] = field(default_factory=dict)  # How to get each of those datasets, by name.
    _evaluation_sets: dict[DataConfig, _EvaluationSet] = field(default_factory=dict)
    _used_images: set[tuple[Dataset, WeatherCondition]] = field(default_factory=set)
    _used_paths: set[str] = field(default_factory=set)

    @classmethod
    def from_sweep(cls, sweep: Sweep, datasets: DatasetCache) -> Self:
        plan = cls(sweep.config.name, datasets, sweep.config.evaluate)
        plan.add(list(sweep.expand_grid()))  # The list validates all settings before any data is generated.
        return plan

    def add(self, points: Iterable[GridPoint], pause_at: int | None = None) -> None:
        """Add `points`. Those whose dataset is missing go into `blocked`."""
        for point in points:
            try:
                self.add_point(point, pause_at)
            except DatasetNotFoundError as error:
                if error.name == point.config.data.dataset:  # A missing dataset has no imported copies.
                    point.config.data.validate_weathers([*self.evaluate.weather, *self.evaluate.gallery_weather])
                self.missing_datasets.setdefault(error.name, _describe_missing_dataset(error))
                self.blocked.setdefault(compute_fingerprint(point.axes), point)

    def add_point(self, point: GridPoint, pause_at: int | None = None) -> TrialTask:
        """Add `point`, replacing an earlier cell with the same axes, and return the work that it requests."""
        config = point.config
        trial = Trial(config, self.datasets.open(config.data.dataset, config.data))
        trial.validate()
        evaluations, validations, records = self._get_evaluation_set(config.data)
        request = TrialTask(trial, evaluations, self.evaluate.every, validations, pause_at)
        self.trials[trial.id] = _merge_requests(self.trials.get(trial.id), request)
        self.cells[compute_fingerprint(point.axes)] = GridPointRecord(
            trial=trial.id, axes=point.axes, epochs=config.total_epochs, evaluations=records, pause_at=pause_at
        )
        self._add_used_images(trial.dataset, trial.condition)
        if trial.parser:
            self._used_paths.add(self.datasets.workspace.get_relative_path(trial.parser.file))
        return request

    def require_data(self) -> None:
        if self.missing_datasets:
            raise UserError("\n".join(self.missing_datasets.values()))

    def get_pending_trials(self) -> list[TrialTask]:
        """Return the trials that lack a result, longest first, so that the sweep does not end on one long trial."""
        started_ids = {directory.name for directory in self.datasets.workspace.trials_directory.list_directory()}
        pending = [
            request
            for trial_id, request in self.trials.items()
            if trial_id not in started_ids or request.get_pending_evaluations()
        ]
        return sorted(pending, key=lambda request: -request.count_training_pixels())

    def list_pending_tasks(self) -> list[Task]:
        """Return every task that running this plan would take, each after its dependencies."""
        planner = TaskPlanner()
        for request in self.get_pending_trials():
            planner.plan_trial(request)
        return planner.pop_tasks()

    def build_record(self) -> SweepRecord:
        return SweepRecord(name=self.name, cells=list(self.cells.values()), uses=sorted(self._used_paths))

    def _get_evaluation_set(self, data: DataConfig) -> _EvaluationSet:
        key = data.model_copy(update={"seed": 0})
        if key not in self._evaluation_sets:
            build = self.evaluate.build_validations if self.validation_only else self.evaluate.build_evaluations
            evaluations = build(data, self.datasets)
            training_dataset = self.datasets.open(data.dataset, data)
            if transfers := [evaluation for evaluation in evaluations if evaluation.dataset is not training_dataset]:
                validate_no_training_overlap(transfers, training_dataset.compute_training_digests())
            validations = self.evaluate.build_validations(data, self.datasets) if self.evaluate.every else []
            records = [
                PlannedEvaluation(
                    fingerprint=item.fingerprint,
                    protocol=item.protocol,
                    labels=item.labels,
                    conditions=(item.query.key, item.gallery.key),
                )
                for item in evaluations
            ]
            for evaluation in evaluations + validations:
                self._add_used_images(evaluation.dataset, evaluation.query)
                self._add_used_images(evaluation.dataset, evaluation.gallery)
            self._evaluation_sets[key] = _EvaluationSet(evaluations, validations, records)
        return self._evaluation_sets[key]

    def _add_used_images(self, dataset: Dataset, condition: WeatherCondition) -> None:
        """Record the paths that hold these images, so that `reid clean` keeps them."""
        if (dataset, condition) in self._used_images:
            return
        self._used_images.add((dataset, condition))
        workspace = dataset.workspace
        paths = [workspace.datasets_directory / dataset.record.folder]
        if condition.copy:
            paths.append(workspace.datasets_directory / dataset.record.copies[condition.weather].folder)
        for directory in list_derived_directories(workspace, condition):
            paths += [directory / name for name in dataset.index["shard"].unique().to_pylist()]
        self._used_paths.update(map(workspace.get_relative_path, paths))


def _merge_requests(earlier: TrialTask | None, request: TrialTask) -> TrialTask:
    if earlier is None or earlier.pause_at != request.pause_at:
        return request
    evaluations = {evaluation.fingerprint: evaluation for evaluation in earlier.evaluations + request.evaluations}
    return replace(earlier, evaluations=list(evaluations.values()))


def _describe_missing_dataset(error: DatasetNotFoundError) -> str:
    if error.name == SYNTHETIC:
        return "The dataset 'synthetic' will be drawn on first use."
    benchmark = BENCHMARKS.get(error.name)
    return f"{error} {benchmark.availability}." if benchmark else str(error)
