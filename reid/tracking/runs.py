"""Writes snapshots to the runs that this workspace owns. Writing the same snapshot again changes nothing."""

import shutil
import sqlite3
import time
import uuid
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag

from reid.tracking import tags
from reid.tracking.artifacts import MODEL_DIRECTORY, RunArtifacts, link_artifacts, upload_artifacts
from reid.tracking.database import format_artifact_uri, insert_runs
from reid.tracking.experiment import Experiment
from reid.tracking.snapshot import DatasetUse, MetricPoint, RunSnapshot, to_milliseconds
from reid.tracking.store import get_run_artifact_directory
from reid.trial.store import TrialStore
from reid.utils.config import format_value


@dataclass
class RunState:
    """What the store holds for a run."""

    run_id: str
    artifact_uri: str
    tags: dict[str, str]
    params: dict[str, str] = field(default_factory=dict)
    latest_metrics: dict[str, float] = field(default_factory=dict)


class RunWriter:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._client = experiment, experiment.client
        self._runs: dict[str, RunState] = {}  # By trial id.
        for run in experiment.iterate_runs():
            data = run.data
            if tags.TRIAL in data.tags and self._is_owned(run):
                state = RunState(run.info.run_id, run.info.artifact_uri, data.tags, data.params, data.metrics)
                self._runs[data.tags[tags.TRIAL]] = state

    def get_state(self, trial_id: str) -> str | None:
        """Return the trial state that the run of `trial_id` shows, or None if there is no such run."""
        return self._runs[trial_id].tags.get(tags.STATE, "") if trial_id in self._runs else None

    def insert_runs(self, snapshots: Sequence[RunSnapshot]) -> None:
        """Create the runs of `snapshots` in the embedded store, in one transaction.

        If that fails, as it would with a future schema, nothing is inserted and `write_run` creates them instead.
        """
        experiment = self._experiment
        assert experiment.database_file and experiment.artifact_root
        rows, states = {}, {}
        for snapshot in snapshots:
            run_id, run_tags = uuid.uuid4().hex, self._get_final_tags(snapshot) | {tags.CURRENT: "true"}
            run = RunState(run_id, format_artifact_uri(experiment.artifact_root, run_id), run_tags)
            # Linking first saves a transaction per run. `write_artifacts` retries and reports a failure.
            with suppress(OSError):
                self._link_artifacts(run, snapshot.artifacts)
                run_tags[tags.ARTIFACT_FINGERPRINT] = snapshot.artifacts.compute_fingerprint(run.artifact_uri)
            _record_snapshot(run, snapshot)
            rows[run_id], states[snapshot.trial_id] = (snapshot, run_tags), run
        try:
            insert_runs(experiment.database_file, experiment.id, experiment.artifact_root, rows)
        except sqlite3.Error:
            for run_id in rows:
                shutil.rmtree(get_run_artifact_directory(experiment.workspace, run_id).parent, ignore_errors=True)
        else:
            self._runs |= states

    def write_run(self, snapshot: RunSnapshot, creation_tags: dict[str, str]) -> None:
        """Log what the trial's run lacks of `snapshot`, except artifacts. A new run also gets `creation_tags`."""
        run = self._runs.get(snapshot.trial_id)
        if run and run.tags.get(tags.SNAPSHOT_FINGERPRINT) == snapshot.fingerprint:
            return
        if run and _is_superseded(run, snapshot):
            self._client.delete_run(run.run_id)
            del self._runs[snapshot.trial_id]
            run = None
        if run is None:
            run_tags = (
                {tags.TRIAL: snapshot.trial_id, tags.CURRENT: "true"} | self._experiment.owner.run_tags | creation_tags
            )
            info = self._client.create_run(self._experiment.id, snapshot.start_time, run_tags, snapshot.name).info
            run = self._runs[snapshot.trial_id] = RunState(info.run_id, info.artifact_uri, run_tags)

        logged_epochs = int(run.tags.get(tags.LOGGED_EPOCHS, 0))
        points = [point for point in snapshot.epoch_metrics if point.step > logged_epochs]
        points += _select_changed_scores(snapshot.score_metrics, run.latest_metrics)
        params = [Param(key, value) for key, value in snapshot.params.items() if key not in run.params]
        self._client.log_batch(run.run_id, [Metric(*point) for point in points], params)
        if snapshot.datasets and (snapshot.score_metrics or not run.params):
            self._client.log_inputs(run.run_id, [_create_dataset_input(dataset) for dataset in snapshot.datasets])
        if snapshot.status == "RUNNING":
            self._client.update_run(run.run_id, snapshot.status)
        else:
            self._client.set_terminated(run.run_id, snapshot.status, snapshot.end_time)
        # The tags come last, because they say what has been logged.
        cleared = {tags.FAILURE: ""} if tags.FAILURE in run.tags else {}
        epoch_count = max(logged_epochs, int(snapshot.tags[tags.LOGGED_EPOCHS]))
        self._set_tags(run, cleared | self._get_final_tags(snapshot) | {tags.LOGGED_EPOCHS: str(epoch_count)})
        _record_snapshot(run, snapshot)

    def write_artifacts(self, trial_id: str, artifacts: RunArtifacts) -> None:
        run = self._runs[trial_id]
        fingerprint = artifacts.compute_fingerprint(run.artifact_uri)
        if run.tags.get(tags.ARTIFACT_FINGERPRINT) == fingerprint:
            return
        if self._experiment.database_file:
            self._link_artifacts(run, artifacts)
        else:
            stored = self._client.list_artifacts(run.run_id, MODEL_DIRECTORY) if artifacts.model else []
            # The MLmodel file is uploaded after the weights, and the weights of a run never change.
            has_weights = any(file.path.endswith("/MLmodel") for file in stored)
            upload_artifacts(artifacts, self._client, run.run_id, include_weights=not has_weights)
        self._set_tags(run, {tags.ARTIFACT_FINGERPRINT: fingerprint})

    def tag_current_runs(self, trial_ids: Collection[str]) -> None:
        """Mark which runs are among `trial_ids`. The others stay, since users compare with them."""
        for trial_id, run in self._runs.items():
            self._set_tags(run, {tags.CURRENT: format_value(trial_id in trial_ids)} | self._experiment.owner.run_tags)

    def _link_artifacts(self, run: RunState, artifacts: RunArtifacts) -> None:
        workspace = self._experiment.workspace
        link_artifacts(artifacts, workspace, get_run_artifact_directory(workspace, run.run_id))

    def _get_final_tags(self, snapshot: RunSnapshot) -> dict[str, str]:
        return snapshot.tags | {tags.SNAPSHOT_FINGERPRINT: snapshot.fingerprint}

    def _set_tags(self, run: RunState, values: dict[str, str]) -> None:
        changed = {key: value for key, value in values.items() if run.tags.get(key) != value}
        if len(changed) == 1:
            self._client.set_tag(run.run_id, *next(iter(changed.items())))
        elif changed:
            self._client.log_batch(run.run_id, tags=[RunTag(*item) for item in changed.items()])
        run.tags |= changed

    def _is_owned(self, run: Any) -> bool:
        run_tags, owner = run.data.tags, self._experiment.owner
        if owner.token is None or tags.OWNER in run_tags:
            return owner.matches_tags(run_tags)
        # A run without an owner tag is identified by values that only one workspace's trial can have: the random id
        # of the attempt, or else the millisecond at which the first epoch ended.
        store = TrialStore.from_id(owner.workspace, Path(run_tags[tags.TRIAL]).name)
        if tags.ATTEMPT in run_tags:
            return any(attempt.name == run_tags[tags.ATTEMPT] for attempt in store.list_attempts())
        records = store.load_attempts().values()
        timestamps = {to_milliseconds(epoch.finished_at) for record in records for epoch in record.history[:1]}
        history = self._client.get_metric_history(run.info.run_id, "lr") if timestamps else []
        return any(metric.timestamp in timestamps for metric in history)


def _is_superseded(run: RunState, snapshot: RunSnapshot) -> bool:
    """Return whether `run` holds something wrong that MLflow cannot change, so that it must be replaced."""
    has_other_params = any(snapshot.params.get(key, value) != value for key, value in run.params.items())
    has_other_weights = tags.ATTEMPT in run.tags and run.tags[tags.ATTEMPT] != snapshot.tags.get(tags.ATTEMPT)
    # A run without this tag may have been logged before its experiment reserved metric names.
    has_ambiguous_metric = tags.VERSION not in run.tags and any(
        key in run.latest_metrics for key in snapshot.ambiguous_keys
    )
    return has_other_params or has_other_weights or has_ambiguous_metric


def _select_changed_scores(points: list[MetricPoint], latest_metrics: dict[str, float]) -> list[MetricPoint]:
    """Return the `points` to log. MLflow ignores a point that it already has, so those of a search are all resent."""
    step_counts, now = Counter(point.key for point in points), to_milliseconds(time.time())
    selected = []
    for point in points:
        if point.key not in latest_metrics or step_counts[point.key] > 1:
            selected.append(point)
        elif latest_metrics[point.key] != point.value:
            # A bare name such as `mAP` now refers to another evaluation, and MLflow shows a step's newest value.
            selected.append(point._replace(timestamp=now))
    return selected


def _record_snapshot(run: RunState, snapshot: RunSnapshot) -> None:
    run.params |= snapshot.params
    run.latest_metrics |= {point.key: point.value for point in snapshot.score_metrics}


def _create_dataset_input(dataset: DatasetUse) -> DatasetInput:
    entity = Dataset(dataset.name, dataset.digest, dataset.source_type, dataset.source, profile=dataset.profile)
    return DatasetInput(entity, [InputTag("mlflow.data.context", dataset.context)])
