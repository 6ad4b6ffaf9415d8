"""What a dry run reports: each trial's state, what is missing, and the disk space and time still needed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from reid.errors import UserError
from reid.methods import TrainingSetInfo
from reid.preprocessing.depth import STORED_SIDE
from reid.preprocessing.weather_shards import DepthShardTask, ShardTask
from reid.runtime.task import Task
from reid.storage.hashing import compute_fingerprint
from reid.storage.workspace import Workspace
from reid.sweep.planner import SweepPlan
from reid.sweep.preflight import collect_downloads
from reid.sweep_results.table import get_axis_columns
from reid.training.checkpoints import RETAINED_CHECKPOINTS
from reid.trial.attempt import convert_system_exit
from reid.trial.config import Trial
from reid.trial.runner import TrainingTask, TrialStep
from reid.trial.store import TrialRecord, TrialStore
from reid.trial.task import TrialTask

JPEG_HEADER_BYTES, JPEG_BYTES_PER_PIXEL = 600, 0.25
EVALUATION_BYTES, BYTES_PER_QUERY = 120_000, 70
CHECKPOINT_TO_MODEL_RATIO = 3  # The weights, and Adam's two moments.
_SPEED_SETTINGS = ("backbone", "image_size", "batch_identities", "batch_instances")


class _Timing(NamedTuple):
    finished_at: float
    device: str
    seconds_per_image: float


def describe_plan(plan: SweepPlan) -> dict[str, Any]:
    """Return the JSON document of `reid sweep --dry-run`."""
    workspace, tasks = plan.datasets.workspace, plan.list_pending_tasks()
    pending = {task.request.trial.id: task.request for task in tasks if isinstance(task, TrialStep)}
    to_train = [task.request for task in tasks if isinstance(task, TrainingTask)]
    actions = dict.fromkeys(pending, "evaluate") | {request.trial.id: "train" for request in to_train}
    trials = [
        {"trial": trial_id, **get_axis_columns(cell.axes), "action": actions.get(trial_id, "done")}
        for trial_id, cell in plan.build_record().group_by_trial().items()
    ]
    trials += [{"trial": None, **get_axis_columns(point.axes), "action": "train"} for point in plan.blocked.values()]
    blocked_downloads = [download for point in plan.blocked.values() if (download := point.config.get_download())]
    downloads = dict.fromkeys(collect_downloads(tasks) + blocked_downloads)
    hours, untimed_count = _estimate_training_hours(workspace, to_train)
    return {
        "name": plan.name,
        "trials": trials,
        "missing": [
            *plan.missing_datasets.values(),
            *(f"{download} will be downloaded." for download in downloads if not download.is_available(workspace)),
        ],
        "disk_bytes": round(_estimate_shard_bytes(tasks) + _estimate_trial_bytes(list(pending.values()), to_train)),
        "hours": hours,
        "not_estimated": {"disk": len(plan.blocked), "hours": untimed_count + len(plan.blocked)},
    }


def _estimate_shard_bytes(tasks: Sequence[Task]) -> float:
    total, sizes_by_shard = 0.0, {}
    for task in (task for task in tasks if isinstance(task, ShardTask)):
        if task.source.path not in sizes_by_shard:
            sizes_by_shard[task.source.path] = task.read_image_sizes()
        heights, widths = sizes_by_shard[task.source.path]
        if isinstance(task, DepthShardTask):
            total += len(heights) * 2 * STORED_SIDE**2
        else:
            total += JPEG_HEADER_BYTES * len(heights) + JPEG_BYTES_PER_PIXEL * int(heights @ widths)
    return total


def _estimate_trial_bytes(pending: Sequence[TrialTask], to_train: Sequence[TrialTask]) -> float:
    """Count the models, the evaluations, and the checkpoints of one trial."""
    model_sizes: dict[tuple[Any, ...], int] = {}
    total = 0
    for trial in (request.trial for request in to_train):
        identity_count = trial.dataset.record.train_counts.identities
        key = (trial.config.code.name, getattr(trial.config.recipe, "backbone", None), identity_count)
        if key not in model_sizes:
            model_sizes[key] = _measure_model_bytes(trial, identity_count)
        total += model_sizes[key]
    for evaluation in (evaluation for request in pending for evaluation in request.evaluations):
        split = evaluation.dataset.record.splits[evaluation.split]
        total += EVALUATION_BYTES + BYTES_PER_QUERY * split.counts.queries * split.draws
    return total + CHECKPOINT_TO_MODEL_RATIO * (RETAINED_CHECKPOINTS + 1) * max(model_sizes.values(), default=0)


def _measure_model_bytes(trial: Trial, identity_count: int) -> int:
    try:
        with torch.device("meta"), convert_system_exit():
            method = trial.config.build_method(TrainingSetInfo(identity_count=identity_count), pretrained=False)
    except UserError:
        raise
    except Exception:  # A user's method need not support the meta device. Its trial reports any real bug.
        return 0
    return sum(tensor.nbytes for tensor in method.state_dict().values())


def _compute_speed_key(method: str, recipe_values: Mapping[str, Any]) -> str:
    return compute_fingerprint(method, *(recipe_values.get(key) for key in _SPEED_SETTINGS))


def _load_latest_timings(workspace: Workspace) -> dict[str, _Timing]:
    timings: dict[str, _Timing] = {}
    for store in map(TrialStore, workspace.trials_directory.list_directory()):
        completion = store.load_completion()
        if completion and completion.history and (record := TrialRecord.load(store.record_file)):
            epoch_seconds = sum(epoch.seconds for epoch in completion.history) / len(completion.history)
            device, finished_at = completion.environment["device"], completion.history[-1].finished_at
            timing = _Timing(finished_at, device, epoch_seconds / record.images)
            key = _compute_speed_key(record.method, record.recipe)
            timings[key] = max(timing, timings.get(key, timing))
    return timings


def _estimate_training_hours(workspace: Workspace, to_train: Sequence[TrialTask]) -> tuple[dict[str, float], int]:
    """Return the hours by device, and the number of trials for which no trial of the same method and size is timed."""
    timings = _load_latest_timings(workspace) if to_train else {}
    if not timings:
        return {}, len(to_train)
    started_ids = {directory.name for directory in workspace.trials_directory.list_directory()}
    hours: defaultdict[str, float] = defaultdict(float)
    untimed_count = 0
    for request in to_train:
        trial = request.trial
        if timing := timings.get(_compute_speed_key(trial.config.code.name, trial.config.recipe_values)):
            epoch_count = request.last_epoch - (trial.store.count_completed_epochs() if trial.id in started_ids else 0)
            image_count = epoch_count * trial.dataset.record.train_counts.images
            hours[timing.device] += image_count * timing.seconds_per_image / 3600
        else:
            untimed_count += 1
    return dict(hours), untimed_count
