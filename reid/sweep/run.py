"""What the commands do with a sweep file, whether it is a grid or a search."""

from dataclasses import dataclass
from typing import Any

from reid.execution.executor import Executor
from reid.execution.ray_executor import RayExecutor
from reid.preprocessing import depth
from reid.storage.downloads import Download
from reid.storage.paths import StoragePath
from reid.storage.workspace import Workspace
from reid.sweep.config import Sweep
from reid.sweep.driver import SweepDriver
from reid.sweep.dry_run import describe_plan
from reid.sweep.planner import SweepPlan
from reid.sweep.preflight import collect_downloads
from reid.sweep.record_writer import SweepRecordWriter
from reid.sweep.search.confirmation import write_confirmation_sweep
from reid.sweep_results.sweep_record import SweepRecord
from reid.sweep_results.table import Row
from reid.trial.data_config import DatasetCache


@dataclass(frozen=True)
class SweepResult:
    record: SweepRecord
    rows: list[Row]
    failures: dict[str, str]
    search: dict[str, Any] | None


def run_sweep(
    sweep: Sweep, workspace: Workspace, address: str | None = None, executor: Executor | None = None
) -> SweepResult:
    """Run what `sweep` is missing: on `executor` if given, else on the cluster at `address`, else on embedded Ray."""
    datasets, search_summary = DatasetCache(workspace), None
    with SweepDriver(workspace, sweep, executor or RayExecutor(workspace, sweep.config.resources, address)) as driver:
        if sweep.config.search:
            from reid.sweep.search.scheduler import SearchScheduler, create_search_plan  # Imports Optuna.

            driver.run(create_search_plan(sweep, datasets), SearchScheduler(sweep, datasets))
            search_summary = _summarize_search(driver.record, write_confirmation_sweep(workspace, sweep, driver.record))
        else:
            driver.run(SweepPlan.from_sweep(sweep, datasets))
    return SweepResult(driver.record, driver.rows, driver.failures, search_summary)


def _summarize_search(record: SweepRecord, confirmation_file: StoragePath | None) -> dict[str, Any]:
    """Return the `search` object of `reid sweep --json`: each method's candidates, best first."""
    assert record.search
    candidates = [
        candidate.model_dump(include={"method", "index", "settings", "state"}) | {"scores": candidate.scores}
        for method in record.search.methods
        for candidate in record.search.rank_candidates(method)
    ]
    return {"candidates": candidates, "confirm": str(confirmation_file) if confirmation_file else None}


def dry_run_sweep(sweep: Sweep, workspace: Workspace) -> dict[str, Any]:
    plan = _plan_without_writing(sweep, workspace)
    description = describe_plan(plan)
    if search := sweep.config.search:
        description["search"] = search.get_rung_sizes(search.budget)
    elif not plan.blocked:
        SweepRecordWriter(workspace, sweep).validate(plan.build_record())
    return description


def list_sweep_downloads(sweep: Sweep, workspace: Workspace) -> list[Download]:
    """Return all that `sweep` may download, also for trials whose dataset is not imported yet."""
    plan = _plan_without_writing(sweep, workspace)
    downloads, evaluate = collect_downloads(plan.list_pending_tasks()), sweep.config.evaluate
    unplanned_points = list(plan.blocked.values())
    for name, (variant, _) in sweep.variants.items():
        for key, bounds in sweep.get_search_space(variant).items():
            for value in bounds.choice or ():
                unplanned_points += sweep.expand_variant(name, {key: value})
    for config in (point.config for point in unplanned_points):
        if download := config.get_download():
            downloads.append(download)
        if config.data.needs_dpt([*evaluate.weather, *evaluate.gallery_weather]):
            downloads += depth.DPT_FILES
    return list(dict.fromkeys(downloads))


def _plan_without_writing(sweep: Sweep, workspace: Workspace) -> SweepPlan:
    datasets = DatasetCache(workspace, generate_synthetic=False)
    if not sweep.config.search:
        return SweepPlan.from_sweep(sweep, datasets)
    from reid.sweep.search.scheduler import plan_first_candidates

    return plan_first_candidates(sweep, datasets)
