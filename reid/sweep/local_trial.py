"""The one trial that `reid train` runs: described by options, or looked up in the workspace."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from reid.errors import UserError, format_truncated_list
from reid.execution.resources import ResourceConfig
from reid.methods.onnx_model import ONNX_METHOD
from reid.methods.registry import MethodCode
from reid.storage.workspace import Workspace
from reid.sweep.config import GridPoint, Sweep
from reid.sweep.launch_record import LaunchRecord, load_launch_sources
from reid.sweep.planner import SweepPlan
from reid.sweep_results.sweep_record import GridPointRecord, list_sweeps
from reid.trial.config import TrialConfig
from reid.trial.data_config import DatasetCache
from reid.trial.sources import load_trial_sources
from reid.trial.store import TrialRecord, TrialStore
from reid.trial.task import EvaluationConfig, TrialTask

_PLAN_NAME = "train"


@dataclass(frozen=True)
class LocalTrial:
    plan: SweepPlan
    resources: ResourceConfig
    # The trial that was looked up. A run that stores nothing starts from its latest checkpoint.
    origin: TrialStore | None = None

    @classmethod
    def from_settings(cls, workspace: Workspace, settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        """`settings` has at least `dataset` and `method`, and `overrides` are the `--set` values."""
        sweep = Sweep.from_mapping({"name": _PLAN_NAME, "set": dict(settings)}, overrides, Path(), "Settings")
        plan = SweepPlan.from_sweep(sweep, DatasetCache(workspace))
        plan.require_data()
        if len(plan.trials) > 1:
            raise UserError(f"These settings make {len(plan.trials)} trials. Use `reid sweep` for more than one.")
        return cls(plan, sweep.config.resources)

    @classmethod
    def find(cls, workspace: Workspace, text: str, method_file: str | None, overrides: Mapping[str, Any]) -> Self:
        """Look up the trial whose id is or contains `text`, with the evaluations and resources of its sweep.

        Args:
            method_file: A file to run instead of the source that the trial stored, such as a copy with a breakpoint.
            overrides: `--set` values. Only `resources.*` is allowed, since anything else would be another trial.
        """
        if foreign_keys := [key for key in overrides if not key.startswith("resources.")]:
            raise UserError(f"--trial fixes every setting but resources.*, so '{foreign_keys[0]}' cannot be set.")
        trial_id, sweep_name, cell = _find_trial(workspace, text)
        launch = LaunchRecord.load_for_sweep(workspace, sweep_name) if sweep_name else LaunchRecord()
        store = TrialStore.from_id(workspace, trial_id)
        record = TrialRecord.load(store.record_file) or launch.trials.get(trial_id)
        if record is None:
            raise UserError(f"The settings of {trial_id} are not in {workspace}. Launch its sweep again.")
        code = MethodCode.find(method_file, Path()) if method_file else _load_code(workspace, sweep_name, record)
        evaluate = EvaluationConfig.parse(launch.evaluate, trial_id)
        plan = SweepPlan(_PLAN_NAME, DatasetCache(workspace), evaluate, launch.validation_only)
        config = TrialConfig.from_record(record, code)
        data = config.data.with_weather_files(launch.weather_files)
        config = replace(config, data=data)
        axes = {"dataset": data.dataset, "method": code.name, "weather": data.weather, "seed": data.seed}
        request = plan.add_point(GridPoint(cell.axes if cell else axes, config), cell.pause_at if cell else None)
        if request.trial.id != trial_id and not method_file:
            raise UserError(
                f"The settings of {trial_id} now give the trial {request.trial.id}: the dataset was replaced, or reid "
                "was upgraded. Launch its sweep again."
            )
        resources = launch.resources | {key.removeprefix("resources."): value for key, value in overrides.items()}
        if "resources.gpu" not in overrides:
            resources.pop("gpu", None)  # It describes the sweep's nodes. Here --device decides.
        return cls(plan, ResourceConfig.parse(resources, "--set"), store)

    @property
    def request(self) -> TrialTask:
        (request,) = self.plan.trials.values()
        return request

    @property
    def has_edited_method(self) -> bool:
        """Whether the code differs from that of `origin`, so that the run is no longer that trial."""
        return self.origin is not None and self.origin.root.name != self.request.trial.id


def _find_trial(workspace: Workspace, text: str) -> tuple[str, str | None, GridPointRecord | None]:
    """Return the trial's id, and the name and cell of a sweep that has it."""
    candidates: dict[str, tuple[str | None, GridPointRecord | None]] = {
        directory.name: (None, None) for directory in workspace.trials_directory.list_directory()
    }
    for sweep in list_sweeps(workspace):
        candidates |= {cell.trial: (sweep.name, cell) for cell in sweep.cells}
    matches = [text] if text in candidates else [trial_id for trial_id in candidates if text in trial_id]
    if len(matches) > 1:
        raise UserError(f"'{text}' could be any of the trials {format_truncated_list(matches)}.")
    if not matches:
        raise UserError(f"There is no trial '{text}' in {workspace}. `reid status SWEEP` lists trials.")
    return matches[0], *candidates[matches[0]]


def _load_code(workspace: Workspace, sweep_name: str | None, record: TrialRecord) -> MethodCode:
    if not record.own_method:
        return MethodCode(ONNX_METHOD) if record.method == ONNX_METHOD else MethodCode.find(record.method, Path())
    bundle = load_trial_sources(TrialStore.from_id(workspace, record.id), record.method)
    if bundle is None and sweep_name:
        bundle = load_launch_sources(workspace, sweep_name, record)
    if bundle is None:
        raise UserError(f"The source of {record.id} is not in {workspace}. Add --method with the method's file.")
    return MethodCode(record.method, bundle)
