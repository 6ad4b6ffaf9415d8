"""What the driver checks and fetches before tasks start, so that nothing avoidable fails after a GPU is taken."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from reid.errors import UserError
from reid.execution.executor import Executor
from reid.preprocessing import depth
from reid.preprocessing.weather_shards import DepthShardTask, WeatherShardTask
from reid.runtime.task import Task
from reid.storage.downloads import Download
from reid.storage.hashing import compute_fingerprint
from reid.storage.workspace import Workspace
from reid.trial.attempt import convert_system_exit, format_exception_summary
from reid.trial.config import Trial
from reid.trial.runner import TrainingTask
from reid.weather.limits import validate_image_sizes

_OPTIMIZATION_SETTINGS = ("lr", "weight_decay", "epochs")  # They do not change the network.


def collect_downloads(tasks: Iterable[Task]) -> list[Download]:
    """Return the distinct pretrained weights that `tasks` read."""
    return list(dict.fromkeys(download for task in tasks for download in task.list_downloads()))


def stage_inputs(tasks: Sequence[Task], workspace: Workspace, executor: Executor) -> None:
    """Put pretrained weights and the user's weight files where the workers of `executor` can read them."""
    for download in collect_downloads(tasks):
        if executor.is_distributed:
            download.store(workspace)
        else:
            download.fetch()
    for trial in _list_trials_to_train(tasks):
        trial.store_files()


def run_preflight_checks(tasks: Sequence[Task], workspace: Workspace, executor: Executor) -> None:
    """Check the machines, stage the inputs, and run each distinct network once. Raises `UserError`."""
    allocation = executor.allocate()
    weather_tasks = (task for task in tasks if isinstance(task, WeatherShardTask))
    for task in {(task.source.path, task.condition.uses_lime): task for task in weather_tasks}.values():
        validate_image_sizes(np.transpose(task.read_image_sizes()), task.condition.uses_lime)
    depth_tasks = [task for task in tasks if isinstance(task, DepthShardTask)]
    if depth_tasks and not allocation.gpu:
        image_count = sum(len(task.read_image_sizes()[0]) for task in depth_tasks)
        depth.warn_if_slow(image_count, max(1, int(allocation.cpu * min(allocation.slots, len(depth_tasks)))))
    stage_inputs(tasks, workspace, executor)
    for trial in {_compute_network_key(trial): trial for trial in _list_trials_to_train(tasks)}.values():
        _check_network(trial)


def _list_trials_to_train(tasks: Iterable[Task]) -> list[Trial]:
    return [task.request.trial for task in tasks if isinstance(task, TrainingTask)]


def _compute_network_key(trial: Trial) -> str:
    config = trial.config
    settings = {key: value for key, value in config.recipe_values.items() if key not in _OPTIMIZATION_SETTINGS}
    return compute_fingerprint(config.code.name, config.code.version, settings)


def _check_network(trial: Trial) -> None:
    code = trial.config.code
    try:
        with convert_system_exit(), torch.no_grad():
            method = trial.build_method().eval()
            method.compute_embeddings(method.create_example_images(2))
    except UserError:
        raise
    except Exception as error:
        # A bug in a user's method fails only its own trials, with a traceback, and spares the rest of the sweep.
        if code.source is None:
            raise UserError(f"{code.name} cannot run with these settings: {format_exception_summary(error)}") from None
