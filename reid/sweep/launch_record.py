"""What `reid train --trial` needs from a sweep in order to run one of its trials without the sweep file."""

from collections.abc import Sequence
from typing import Any, Self

from reid.storage.records import Record
from reid.storage.source_bundle import SourceBundle
from reid.storage.workspace import Workspace
from reid.sweep.config import Sweep
from reid.trial.config import Trial
from reid.trial.data_config import store_weather_sources
from reid.trial.store import TrialRecord
from reid.weather.files import get_file_id


class LaunchRecord(Record):
    """Stored by each launch that has something to run."""

    evaluate: dict[str, Any] = {}
    weather_files: list[str] = []  # The ids of the stored weather files that `evaluate` names.
    resources: dict[str, Any] = {}
    validation_only: bool = False
    trials: dict[str, TrialRecord] = {}  # The pending trials by id. One that never starts has no record of its own.

    @classmethod
    def load_for_sweep(cls, workspace: Workspace, name: str) -> Self:
        return cls.load(workspace.get_launch_record_file(name)) or cls()


def save_launch_record(workspace: Workspace, sweep: Sweep, pending: Sequence[Trial]) -> None:
    config = sweep.config
    bundles = {trial.identity.method_version: trial.config.code.bundle for trial in pending}
    for version, bundle in bundles.items():
        if bundle:
            bundle.save(workspace.get_launch_source_directory(config.name, version))
    evaluate, evaluation_sources = sweep.resolve_evaluation_weathers()
    training_sources = [source for trial in pending for source in trial.config.data.weather_sources]
    store_weather_sources(workspace, [*evaluation_sources, *training_sources])
    LaunchRecord(
        evaluate=evaluate.model_dump(mode="json", exclude_unset=True),
        weather_files=sorted(set(map(get_file_id, evaluation_sources))),
        resources=config.resources.model_dump(mode="json", exclude_unset=True),
        validation_only=config.search is not None,
        trials={trial.id: trial.build_record() for trial in pending},
    ).save(workspace.get_launch_record_file(config.name))


def load_launch_sources(workspace: Workspace, sweep_name: str, record: TrialRecord) -> SourceBundle | None:
    return SourceBundle.load(workspace.get_launch_source_directory(sweep_name, record.method_version))
