"""One connection of a sweep to MLflow, which is discarded when the store fails."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import batched

from mlflow.utils.git_utils import get_git_commit

from reid.storage.workspace import Workspace
from reid.sweep_results.sweep_record import SweepRecord
from reid.tracking import tags
from reid.tracking.artifacts import RunArtifacts
from reid.tracking.experiment import Experiment
from reid.tracking.runs import RunWriter
from reid.tracking.snapshot import SnapshotBuilder, TrackedTrial

SNAPSHOTS_PER_BATCH = 100  # Bounds both memory and the time for which the embedded store is locked.


class TrackingSession:
    """Writes runs. An error in one run goes to `on_error`, and only an error of the whole store is raised."""

    def __init__(self, workspace: Workspace, name: str, on_error: Callable[[str, Exception], None]) -> None:
        self.experiment = Experiment(workspace, name)
        self.experiment.set_tag(tags.SYNC_FINGERPRINT, "")
        self._writer, self._on_error = RunWriter(self.experiment), on_error
        self._builder: SnapshotBuilder | None = None

    def set_record(self, record: SweepRecord) -> None:
        names = self.experiment.register_sweep(record)
        self._builder = SnapshotBuilder(self.experiment.workspace, record, names, self.experiment.owner.run_tags)
        self._writer.tag_current_runs({point.trial for point in record.cells})

    def count_missing_runs(self, trial_ids: Collection[str]) -> int:
        return sum(self._writer.get_state(trial_id) is None for trial_id in trial_ids)

    def are_all_runs_finished(self, trial_ids: Collection[str]) -> bool:
        return all(self._writer.get_state(trial_id) in ("finished", "paused") for trial_id in trial_ids)

    def write_runs(
        self, trials: Mapping[str, TrackedTrial], running_ids: Collection[str], launched_ids: Collection[str]
    ) -> dict[str, RunArtifacts]:
        """Write everything but the artifacts of `trials`, and return those by trial id.

        Args:
            trials: The trials to update, by id.
            running_ids: The trials that this driver is running.
            launched_ids: The trials that this driver has started, whose new runs get its Git commit.
        """
        assert self._builder
        artifacts = {}
        for trial_ids in batched(trials, SNAPSHOTS_PER_BATCH):
            snapshots = []
            for trial_id in trial_ids:
                with self._isolate_errors(trial_id):
                    if snapshot := self._builder.build_snapshot(*trials[trial_id], trial_id in running_ids):
                        snapshots.append(snapshot)
            rebuilt = [
                snapshot
                for snapshot in snapshots
                if self._writer.get_state(snapshot.trial_id) is None and snapshot.trial_id not in launched_ids
            ]
            if self.experiment.database_file and rebuilt:
                self._writer.insert_runs(rebuilt)
            for snapshot in snapshots:
                with self._isolate_errors(snapshot.trial_id):
                    self._writer.write_run(snapshot, self._git_tags if snapshot.trial_id in launched_ids else {})
                    artifacts[snapshot.trial_id] = snapshot.artifacts
        return artifacts

    def write_artifacts(self, trial_id: str, artifacts: RunArtifacts) -> None:
        with self._isolate_errors(trial_id):
            self._writer.write_artifacts(trial_id, artifacts)

    def write_summary(self, record: SweepRecord) -> None:
        """Log the sweep's results.csv."""
        file = self.experiment.workspace.get_results_file(record.name)
        if file.exists():
            self.experiment.log_summary_files({file.name: file.read_bytes()})

    @cached_property
    def _git_tags(self) -> dict[str, str]:
        commit = get_git_commit(".")
        return {"mlflow.source.git.commit": commit} if commit else {}

    @contextmanager
    def _isolate_errors(self, trial_id: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.experiment.client.get_experiment(self.experiment.id)  # Raises if the store itself has failed.
            self._on_error(trial_id, error)
