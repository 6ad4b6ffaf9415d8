"""What MLflow should show for a trial, computed from the trial's directory. This module does not import MLflow."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from reid import __version__
from reid.data.dataset import list_datasets
from reid.evaluation.metrics import format_metric_prefix
from reid.storage.hashing import compute_fingerprint
from reid.storage.workspace import Workspace
from reid.sweep_results.search_record import CandidateRecord
from reid.sweep_results.status import TrialStatus
from reid.sweep_results.sweep_record import GridPointRecord, PlannedEvaluation, SweepRecord
from reid.tracking import tags
from reid.tracking.artifacts import RunArtifacts, collect_trial_artifacts
from reid.tracking.names import EvaluationNames, escape_metric_name
from reid.trial.store import EvaluationRecord, TrialRecord, TrialStore
from reid.utils.config import format_value

MAIN_AXES = ("dataset", "method", "weather", "seed")
MAX_VALUE_LENGTH = 5000  # Of params and tags. MLflow's limit is 6000 and 8000.
MAX_RUN_NAME_LENGTH = 250
_ENDED_STATUSES = {"finished": "FINISHED", "paused": "FINISHED", "failed": "FAILED"}


class TrackedTrial(NamedTuple):
    point: GridPointRecord
    candidate: CandidateRecord | None


class MetricPoint(NamedTuple):
    key: str
    value: float
    timestamp: int  # Unix time in milliseconds.
    step: int


class DatasetUse(NamedTuple):
    """An MLflow dataset input. `source` and `profile` are JSON."""

    name: str
    digest: str
    source_type: str
    source: str
    profile: str
    context: str


@dataclass(frozen=True)
class RunSnapshot:
    trial_id: str
    name: str
    status: str
    start_time: int | None
    end_time: int | None
    params: dict[str, str]
    tags: dict[str, str]
    epoch_metrics: list[MetricPoint]  # `step` is the epoch, from 1.
    score_metrics: list[MetricPoint]
    datasets: list[DatasetUse]
    artifacts: RunArtifacts
    ambiguous_keys: list[str]  # Metrics that the run must not have, because they would stand for several tests.

    @cached_property
    def fingerprint(self) -> str:
        return compute_fingerprint(self.status, self.params, self.tags, self.score_metrics)


class SnapshotBuilder:
    """Builds the snapshots of the trials in `record`. Every run gets the `extra_tags`."""

    def __init__(
        self, workspace: Workspace, record: SweepRecord, names: EvaluationNames, extra_tags: dict[str, str]
    ) -> None:
        self._workspace, self._record, self._names, self._extra_tags = workspace, record, names, extra_tags
        self._has_several_datasets = len({point.axes["dataset"] for point in record.cells}) > 1
        self._dataset_uris = {
            fingerprint: str(workspace.datasets_directory / dataset.folder)
            for dataset in list_datasets(workspace)
            for fingerprint in (dataset.train_fingerprint, *(split.fingerprint for split in dataset.splits.values()))
        }

    def build_snapshot(
        self, point: GridPointRecord, candidate: CandidateRecord | None, is_running: bool
    ) -> RunSnapshot | None:
        """Return None if the trial has not started.

        Args:
            point: The trial's grid point, with the evaluations of all its grid points.
            candidate: The search candidate that the trial belongs to.
            is_running: Whether this driver is running the trial. An unfinished trial is KILLED otherwise.
        """
        store = TrialStore.from_id(self._workspace, point.trial)
        trial = TrialRecord.load(store.record_file)
        if trial is None:
            return None
        status = TrialStatus.load(self._workspace, point)
        axes = {key: value for key, value in point.axes.items() if value is not None}
        params = trial.recipe | axes | {"base_method": trial.method, "condition": trial.condition}
        finished = [evaluation for evaluation in point.evaluations if evaluation.fingerprint in status.results]
        end_times = [epoch.finished_at for epoch in status.history[-1:]]
        end_times += [result.finished_at for result in status.results.values()]
        run_status = _ENDED_STATUSES.get(status.state, "RUNNING" if is_running else "KILLED")
        prefixes = {
            format_metric_prefix(evaluation.labels): self._names.get_name(evaluation)
            for evaluation in point.evaluations
        }
        ranking_names = {evaluation.fingerprint: self._names.get_name(evaluation) for evaluation in finished}
        return RunSnapshot(
            trial_id=point.trial,
            name=self._format_run_name(axes),
            status=run_status,
            start_time=next((to_milliseconds(epoch.finished_at - epoch.seconds) for epoch in status.history), None),
            end_time=to_milliseconds(max(end_times)) if end_times and run_status != "RUNNING" else None,
            params={key: format_value(value)[:MAX_VALUE_LENGTH] for key, value in params.items()},
            tags=self._build_tags(point, trial, status, candidate),
            epoch_metrics=list(_iterate_epoch_metrics(status, prefixes)),
            score_metrics=list(self._iterate_score_metrics(point, store, status, candidate)),
            datasets=list(self._iterate_datasets(point, trial, status)),
            artifacts=collect_trial_artifacts(
                store, trial, status.trained if point.pause_at is None else None, ranking_names
            ),
            ambiguous_keys=[f"{prefix}/mAP" for prefix, name in prefixes.items() if name != prefix],
        )

    def _format_run_name(self, axes: dict[str, object]) -> str:
        words = [self._record.get_label(str(axes["method"])), str(axes["weather"])]
        if self._has_several_datasets:
            words.append(str(axes["dataset"]))
        words += [f"{key}={format_value(value)}" for key, value in axes.items() if key not in MAIN_AXES]
        return " ".join([*words, f"seed={axes['seed']}"])[:MAX_RUN_NAME_LENGTH]

    def _build_tags(
        self, point: GridPointRecord, trial: TrialRecord, status: TrialStatus, candidate: CandidateRecord | None
    ) -> dict[str, str]:
        run_tags = {
            tags.TRIAL: point.trial,
            tags.LOGGED_EPOCHS: str(len(status.history)),
            tags.STATE: status.state,
            "reid.label": self._record.get_label(point.axes["method"]),
            "reid.method_version": trial.method_version,
            "mlflow.source.name": self._record.source.name
            if self._record.source
            else f"reid sweep {self._record.name}",
            "mlflow.source.type": "LOCAL",
        }
        environment = status.trained.environment if status.trained else {}
        run_tags |= {f"reid.{key}": value for key, value in environment.items()}
        run_tags[tags.VERSION] = environment.get("reid", __version__)
        if status.trained:
            run_tags[tags.ATTEMPT] = status.trained.attempt
        if status.failure:
            run_tags[tags.FAILURE] = status.failure[:MAX_VALUE_LENGTH]
        if candidate:
            run_tags["reid.candidate"] = str(candidate.index)
            run_tags["reid.rung"] = str(len(candidate.rungs))
            run_tags[tags.PRUNED] = format_value(candidate.state == "pruned")
        return run_tags | self._extra_tags

    def _iterate_score_metrics(
        self, point: GridPointRecord, store: TrialStore, status: TrialStatus, candidate: CandidateRecord | None
    ) -> Iterator[MetricPoint]:
        """Yield every score at the epoch where it was measured, in the order of epochs, and a search's objective."""
        rungs = candidate.rungs if candidate else []
        fingerprints = [evaluation.fingerprint for evaluation in point.evaluations]
        earlier_epochs = sorted({rung.pause_epochs.get(point.trial) or 0 for rung in rungs} - {0, point.pause_at})
        results_by_epoch = {epoch: store.load_results(fingerprints, epoch) for epoch in earlier_epochs}
        results_by_epoch[point.pause_at or point.epochs] = status.results
        for epoch, results in results_by_epoch.items():
            for prefix, result in self._name_results(point, results).items():
                timestamp = to_milliseconds(result.finished_at)
                for name, value in result.scores.model_dump(exclude={"queries", "unmatched"}).items():
                    if value is not None:
                        yield MetricPoint(prefix + name, value, timestamp, epoch)
        for number, rung in enumerate(rungs, 1):
            if rung.score is not None and rung.finished_at is not None:
                for key in ("search/score", f"search/rung_{number}"):
                    yield MetricPoint(key, rung.score, to_milliseconds(rung.finished_at), number)

    def _name_results(
        self, point: GridPointRecord, results: dict[str, EvaluationRecord]
    ) -> dict[str, EvaluationRecord]:
        """Return `results` by metric prefix. The first test in the training weather also has the empty prefix."""
        named = {}
        for evaluation in point.evaluations:
            if result := results.get(evaluation.fingerprint):
                named[f"{self._names.get_name(evaluation)}/"] = result
                is_test = not result.protocol["validation"] and not self._names.is_ambiguous(evaluation)
                if is_test and is_in_training_condition(point, evaluation):
                    named.setdefault("", result)
        return named

    def _iterate_datasets(
        self, point: GridPointRecord, trial: TrialRecord, status: TrialStatus
    ) -> Iterator[DatasetUse]:
        profiles: dict[tuple[str, str, str], dict[str, int]] = {}
        if point.epochs:
            key = (point.axes["dataset"], trial.train_fingerprint, "training")
            profiles[key] = {"vehicles": trial.identities, "images": trial.images}
        for evaluation in point.evaluations:
            if result := status.results.get(evaluation.fingerprint):
                key = ("{test_dataset}/{split}".format_map(evaluation.labels), evaluation.protocol, "evaluation")
                profiles[key] = dict(
                    zip(("vehicles", "images", "queries", "gallery"), result.protocol["counts"], strict=True)
                )
        source_type = "s3" if self._workspace.is_remote else "local"
        for (name, digest, context), profile in profiles.items():
            source = {"uri": self._dataset_uris.get(digest, str(self._workspace.datasets_directory))}
            yield DatasetUse(name, digest, source_type, json.dumps(source), json.dumps(profile), context)


def is_in_training_condition(point: GridPointRecord, evaluation: PlannedEvaluation) -> bool:
    """Return whether `evaluation` is on the dataset and in the weather that `point` trains on, without re-ranking."""
    expected = {"test_dataset": point.axes["dataset"], "rerank": False}
    expected |= dict.fromkeys(("test_weather", "gallery_weather"), point.axes["weather"])
    return expected.items() <= evaluation.labels.items()


def to_milliseconds(seconds: float) -> int:
    return int(1000 * seconds)


def _iterate_epoch_metrics(status: TrialStatus, prefixes: dict[str, str]) -> Iterator[MetricPoint]:
    """`prefixes` maps the prefixes in the trial's validation history to the experiment's."""
    for number, epoch in enumerate(status.history, 1):
        values = {f"loss/{escape_metric_name(name)}": value for name, value in epoch.losses.items()}
        values |= {"lr": epoch.lr, "images_per_second": epoch.images_per_second}
        values |= {f"system/{name}": value for name, value in epoch.system.items()}
        for key, value in epoch.validation.items():
            prefix, _, metric = key.rpartition("/")
            values[f"by_epoch/{prefixes.get(prefix) or escape_metric_name(prefix)}/{metric}"] = value
        timestamp = to_milliseconds(epoch.finished_at)
        yield from (MetricPoint(key, value, timestamp, number) for key, value in values.items())
