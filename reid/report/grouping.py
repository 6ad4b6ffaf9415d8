"""A sweep's stored results, grouped over seeds and arranged by test set, by model and by test weather.

A column is identified by its evaluation's fingerprint, not by the weather's name, so results share a column only if
they were measured on the same images under the same protocol.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from reid.evaluation.metrics import METRICS
from reid.report.queries import QueryResults, QuerySet, QuerySubset
from reid.report.statistics import ScoreSample
from reid.storage.paths import StoragePath
from reid.storage.workspace import Workspace
from reid.sweep_results.sweep_record import GridPointRecord, PlannedEvaluation, SweepRecord
from reid.sweep_results.table import Row, get_axis_columns, iterate_finished_evaluations
from reid.trial.store import EvaluationRecord, TrialRecord, TrialStore
from reid.utils.config import format_value
from reid.weather.names import CLEAN

PER_WEATHER = "each test weather"
NOT_TRAINED = "-"  # In place of the training weather of a model that the sweep only evaluates.
MAIN_AXES = ("dataset", "method", "train_weather")


class SeedResult(NamedTuple):
    seed: int
    trial_id: str
    evaluation: EvaluationRecord
    query_file: StoragePath


class GroupMetrics(NamedTuple):
    samples: dict[str, ScoreSample]  # By metric name.
    average_precision: np.ndarray  # Shape (queries,), in percent, averaged over seeds.
    cmc: np.ndarray


@dataclass(eq=False)
class SeedGroup:
    """All seeds of one model on one evaluation: one cell of a table."""

    axes: Row  # Without the seed, and without axes that belong to other variants.
    variant_label: str
    train_weather: str  # As tables show it.
    evaluation: PlannedEvaluation
    query_sets: dict[str, QuerySet]  # A cache by protocol, which all groups of a sweep share.
    column: str = ""  # The test weather, with its condition if the test set has several under that name.
    trial_ids: set[str] = field(default_factory=set)
    results: list[SeedResult] = field(default_factory=list)

    @property
    def test_weather(self) -> str:
        labels = self.evaluation.labels
        return " vs ".join(dict.fromkeys([labels["test_weather"], labels["gallery_weather"]]))

    @property
    def is_in_training_weather(self) -> bool:
        return self.test_weather == self.axes["train_weather"]

    @property
    def model_label(self) -> str:
        return format_model_label(self.variant_label, self.axes)

    @property
    def seeds(self) -> list[int]:
        return [result.seed for result in self.results]

    @property
    def planned_seed_count(self) -> int:
        return len(self.trial_ids)

    @property
    def queries(self) -> QuerySet:
        protocol = self.evaluation.protocol
        if protocol not in self.query_sets:
            self.query_sets[protocol] = QuerySet(self.results[0].query_file)
        return self.query_sets[protocol]

    def load_query_results(self) -> QueryResults:
        return QueryResults.load((result.query_file for result in self.results), self.queries)

    def build_subset_samples(
        self, subsets: Sequence[QuerySubset], metrics: Sequence[str] = METRICS
    ) -> dict[str, list[ScoreSample]]:
        """Return a sample for each of `subsets`, by metric."""
        results = self.load_query_results()
        values = {metric: results.get_values(metric) for metric in metrics}
        return {metric: [subset.build_sample(values[metric]) for subset in subsets] for metric in metrics}

    @cached_property
    def metrics(self) -> GroupMetrics:
        results = self.load_query_results()
        return GroupMetrics(
            {metric: self.queries.whole.build_sample(results.get_values(metric)) for metric in METRICS},
            100 * results.average_precision.mean(0, np.float32),
            results.compute_cmc(self.queries.weights),
        )

    def get_sample(self, metric: str = "mAP", seeds: Sequence[int] | None = None) -> ScoreSample:
        """Return the sample of `metric`, for `seeds` in that order or else for all finished seeds."""
        sample = self.metrics.samples[metric]
        if seeds is None:
            return sample
        return ScoreSample(sample.contributions[[self.seeds.index(seed) for seed in seeds]], sample.query_fractions)

    def get_stored_sample(self, name: str) -> ScoreSample | None:
        """Return the sample of a field of `RetrievalMetrics` without per-query values, from the seeds that have it."""
        scores = [score for result in self.results if (score := getattr(result.evaluation.scores, name)) is not None]
        return ScoreSample.from_seed_scores(scores) if scores else None

    @property
    def mean_ap(self) -> float:
        return self.get_sample().estimate.value if self.results else np.nan


@dataclass(frozen=True, eq=False)
class ResultSeries:
    """A table row or a curve: one model in every test weather, or each test weather's own model."""

    model_label: str
    train_weather: str  # PER_WEATHER if each test weather has the model that was trained in it.
    groups: dict[str, SeedGroup]  # By column.

    @property
    def finished_groups(self) -> dict[str, SeedGroup]:
        return {column: group for column, group in self.groups.items() if group.results}


@dataclass(frozen=True)
class TestSet:
    """The results of models from one training dataset under one protocol."""

    __test__ = False  # Not a pytest class.

    title: str
    groups: list[SeedGroup]

    @cached_property
    def columns(self) -> list[str]:
        return sorted(dict.fromkeys(group.column for group in self.groups), key=lambda column: column != CLEAN)

    @property
    def finished_groups(self) -> list[SeedGroup]:
        return [group for group in self.groups if group.results]

    @cached_property
    def model_series(self) -> list[ResultSeries]:
        """One series for each model and training weather."""
        groups: dict[tuple[str, str], dict[str, SeedGroup]] = defaultdict(dict)
        for group in self.groups:
            groups[group.model_label, group.train_weather][group.column] = group
        return [ResultSeries(*key, members) for key, members in groups.items()]

    @cached_property
    def primary_series(self) -> list[ResultSeries]:
        """The rows of the main tables.

        A method that was trained in each of its test weathers has one series for them, as in the weather paper. Every
        other model has its own series.
        """
        columns: dict[str, set[str]] = defaultdict(set)
        groups: dict[str, dict[str, SeedGroup]] = defaultdict(dict)
        for group in self.groups:
            columns[group.model_label].add(group.column)
            if group.test_weather == group.train_weather:
                groups[group.model_label][group.column] = group
        matched = [
            ResultSeries(label, PER_WEATHER, members)
            for label, members in groups.items()
            if len(members) == len(columns[label]) > 1
        ]
        covered = {group for series in matched for group in series.groups.values()}
        return matched + [series for series in self.model_series if covered.isdisjoint(series.groups.values())]

    @cached_property
    def all_series(self) -> list[ResultSeries]:
        """`primary_series`, then each other model that was tested in several weathers."""
        primary = set(self.primary_series)
        others = [series for series in self.model_series if series not in primary and len(series.groups) > 1]
        return self.primary_series + others

    @cached_property
    def _train_weathers(self) -> set[str]:
        return {series.train_weather for series in self.all_series} - {NOT_TRAINED}

    def format_series_label(self, series: ResultSeries) -> str:
        """Return the model's label, with its training weather if that differs between the series."""
        if self._train_weathers <= {series.train_weather} or series.train_weather == NOT_TRAINED:
            return series.model_label
        return f"{series.model_label}, trained in {series.train_weather}"


@dataclass(frozen=True)
class SweepResults:
    workspace: Workspace
    record: SweepRecord
    test_sets: list[TestSet]

    @classmethod
    def load(cls, workspace: Workspace, record: SweepRecord) -> Self:
        """Read the finished evaluations of `record`. Per-query files are read only when a group's metrics are used."""
        groups: dict[tuple[str, str, str], SeedGroup] = {}
        query_sets: dict[str, QuerySet] = {}
        variant_axes, labels = _get_variant_axes(record), get_variant_labels(record)

        def get_group(point: GridPointRecord, evaluation: PlannedEvaluation) -> SeedGroup:
            variant = point.axes["method"]
            axes = get_axis_columns({key: point.axes.get(key) for key in variant_axes[variant]})
            key = (format_value(axes), _format_test_set_title(axes, evaluation), evaluation.fingerprint)
            if key not in groups:
                train_weather = axes["train_weather"] if point.epochs else NOT_TRAINED
                groups[key] = SeedGroup(axes, labels[variant], train_weather, evaluation, query_sets)
            return groups[key]

        for point in record.cells:
            if point.pause_at is None:
                for evaluation in point.evaluations:
                    get_group(point, evaluation).trial_ids.add(point.trial)
        counted: set[tuple[SeedGroup, str]] = set()
        for point, evaluation, result, directory in iterate_finished_evaluations(workspace, record):
            group = get_group(point, evaluation)
            # A trial that does not depend on the seed, such as a ready-trained model's, counts once.
            if (group, point.trial) not in counted:
                counted.add((group, point.trial))
                query_file = directory / f"{evaluation.fingerprint}.parquet"
                group.results.append(SeedResult(point.axes["seed"], point.trial, result, query_file))

        groups_by_title: dict[str, dict[str, list[SeedGroup]]] = defaultdict(lambda: defaultdict(list))
        for (_, title, _), group in groups.items():
            groups_by_title[title][group.evaluation.protocol].append(group)
        test_sets = []
        for title, groups_by_protocol in groups_by_title.items():
            for version, members in enumerate(groups_by_protocol.values(), 1):
                _assign_columns(members)
                suffix = f", version {version}" if len(groups_by_protocol) > 1 else ""
                test_sets.append(TestSet(title + suffix, members))
        return cls(workspace, record, test_sets)

    @property
    def groups(self) -> list[SeedGroup]:
        return [group for test_set in self.test_sets for group in test_set.groups]

    @cached_property
    def trials(self) -> dict[str, TrialRecord]:
        """The records of the trials that have started, by trial id."""
        stores = {trial_id: TrialStore.from_id(self.workspace, trial_id) for trial_id in self.record.group_by_trial()}
        return {trial_id: trial for trial_id, store in stores.items() if (trial := TrialRecord.load(store.record_file))}


def _get_variant_axes(record: SweepRecord) -> dict[str, list[str]]:
    """Return the axes that apply to each variant, without `seed`. Another variant's axis has no value for it."""
    axes: dict[str, dict[str, None]] = defaultdict(dict)
    for point in record.cells:
        axes[point.axes["method"]] |= {key: None for key, value in point.axes.items() if value is not None}
    return {variant: [key for key in keys if key != "seed"] for variant, keys in axes.items()}


def get_variant_labels(record: SweepRecord) -> dict[str, str]:
    """Return a distinct display label for each variant name."""
    labels = {point.axes["method"]: record.get_label(point.axes["method"]) for point in record.cells}
    counts = Counter(labels.values())
    return {name: label if counts[label] == 1 else f"{label} ({name})" for name, label in labels.items()}


def format_model_label(variant_label: str, axes: Row) -> str:
    """Return `variant_label` followed by the `axes` that are settings, such as `adasp lr=0.001`."""
    settings = (f"{key}={format_value(value)}" for key, value in axes.items() if key not in MAIN_AXES)
    return " ".join([variant_label, *settings])


def select_series(candidates: Sequence[ResultSeries], max_count: int) -> tuple[list[ResultSeries], str]:
    """Return up to `max_count` of `candidates`, and a sentence that counts the rest.

    Every model label gets its first series before any gets a second.
    """
    counts: Counter[str] = Counter()
    priorities = []
    for series in candidates:
        priorities.append(counts[series.model_label])
        counts[series.model_label] += 1
    selected = [candidates[index] for index in sorted(np.argsort(priorities, kind="stable")[:max_count].tolist())]
    omitted_count = len(candidates) - len(selected)
    return selected, f" {omitted_count:,} more are in the tables." if omitted_count else ""


def _format_test_set_title(axes: Row, evaluation: PlannedEvaluation) -> str:
    labels = evaluation.labels
    title = " to ".join(dict.fromkeys([axes["dataset"], labels["test_dataset"]])) + f", {labels['split']} split"
    return f"{title}, re-ranked" if labels["rerank"] else title


def _assign_columns(groups: Sequence[SeedGroup]) -> None:
    """Set `column` so that two of `groups` have the same one exactly if their fingerprints are equal."""
    weathers: dict[str, str] = {}
    conditions: dict[str, str] = {}
    for group in groups:
        fingerprint = group.evaluation.fingerprint
        weathers.setdefault(fingerprint, group.test_weather)
        if keys := group.results[0].evaluation.conditions if group.results else group.evaluation.conditions:
            prefix = f"{group.test_weather.replace(':', '')}-"
            conditions[fingerprint] = " vs ".join(dict.fromkeys(keys)).removeprefix(prefix)
    counts = Counter(weathers.values())
    for group in groups:
        fingerprint = group.evaluation.fingerprint
        weather = weathers[fingerprint]
        group.column = weather if counts[weather] == 1 else f"{weather} ({conditions.get(fingerprint, fingerprint)})"
