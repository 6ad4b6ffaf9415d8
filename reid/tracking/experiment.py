"""A sweep's MLflow experiment: its tags, its saved view, and the run that holds its table and report."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from reid.storage.hashing import compute_fingerprint
from reid.storage.paths import get_node_cache_directory
from reid.storage.workspace import Workspace
from reid.sweep_results.sweep_record import SweepRecord
from reid.tracking import tags
from reid.tracking.artifacts import write_files
from reid.tracking.database import relocate_artifacts
from reid.tracking.names import EvaluationNames
from reid.tracking.ownership import RunOwner
from reid.tracking.saved_view import build_saved_view
from reid.tracking.store import (
    format_mlflow_error,
    get_artifact_directory,
    get_database_file,
    get_server_uri,
    get_tracking_uri,
)

SUMMARY_RUN_NAME = "table and report"


class Experiment:
    """Opens the experiment `name`, and creates it and the embedded store if they do not exist."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.workspace, self.owner = workspace, RunOwner.load(workspace)
        self.database_file = None if get_server_uri() else get_database_file(workspace)
        self.artifact_root = get_artifact_directory(workspace).as_uri() if self.database_file else None
        if self.database_file:
            self.database_file.parent.mkdir(parents=True, exist_ok=True)
        # Two processes that create one SQLite store at the same time corrupt each other's migrations.
        with FileLock(get_node_cache_directory() / f"{compute_fingerprint(get_tracking_uri(workspace))}.lock"):
            self.client: Any = MlflowClient(get_tracking_uri(workspace))
            experiment = self.client.get_experiment_by_name(name)
            if self.database_file and self.artifact_root:
                relocate_artifacts(self.database_file, self.artifact_root)
            if experiment is None:
                kind = {"mlflow.experimentKind": "custom_model_development"}
                experiment = self.client.get_experiment(self.client.create_experiment(name, self.artifact_root, kind))
            elif experiment.lifecycle_stage == "deleted":  # A deleted experiment keeps its name.
                self.client.restore_experiment(experiment.experiment_id)
        self.id: str = experiment.experiment_id
        self._tags: dict[str, str] = dict(experiment.tags)

    @property
    def view_key(self) -> str:
        """Each workspace has its own saved view on a shared server."""
        return f"reid-{self.owner.token}" if self.owner.token else "reid"

    def set_tag(self, key: str, value: str) -> None:
        if self._tags.get(key, "") != value:
            self.client.set_experiment_tag(self.id, key, value)
            self._tags[key] = value

    def register_sweep(self, record: SweepRecord) -> EvaluationNames:
        """Reserve the metric names of the evaluations in `record`, and save the view that compares its runs."""
        names = EvaluationNames(record, self._tags)
        for key, value in names.new_tags.items():
            self.set_tag(key, value)
        self.set_tag(tags.SAVED_VIEW_PREFIX + self.view_key, build_saved_view(record, names, self.owner.token))
        return names

    def iterate_runs(self, filter_string: str = "") -> Iterator[Any]:
        """Yield the active runs of every workspace, oldest first."""
        page_token = None
        while True:
            page = self.client.search_runs(
                [self.id], filter_string, max_results=1000, order_by=["start_time"], page_token=page_token
            )
            yield from page
            if not (page_token := page.token):
                return

    def find_summary_run(self) -> Any:
        runs = self.iterate_runs(f"tags.`{tags.SUMMARY}` = 'true'")
        return next((run for run in runs if self.owner.matches_tags(run.data.tags)), None)

    def log_summary_files(self, files: dict[str, bytes], replaced_directory: str | None = None) -> None:
        """Store `files` in the summary run, after deleting its artifact directory `replaced_directory`."""
        run = self.find_summary_run()
        if run is None:
            run_tags = {tags.SUMMARY: "true"} | self.owner.run_tags
            run = self.client.create_run(self.id, tags=run_tags, run_name=SUMMARY_RUN_NAME)
            self.client.set_terminated(run.info.run_id)
        repository = get_artifact_repository(run.info.artifact_uri, tracking_uri=get_tracking_uri(self.workspace))
        if replaced_directory and repository.list_artifacts(replaced_directory):
            repository.delete_artifacts(replaced_directory)
        with tempfile.TemporaryDirectory() as directory:
            write_files(Path(directory), files)
            repository.log_artifacts(directory)


def probe_store(workspace: Workspace) -> str | None:
    """Return the error that the MLflow store of `workspace` gives, or None if it responds."""
    try:
        MlflowClient(get_tracking_uri(workspace)).search_experiments(max_results=1)
    except Exception as error:
        return format_mlflow_error(error, workspace)
    return None
