"""Run one trial, or compute the inputs of an evaluation, in this process. Exceptions propagate, for a debugger."""

from collections.abc import Sequence

from reid.evaluation.evaluator import Evaluation, EvaluationOutput, evaluate_method
from reid.execution.executor import InProcessExecutor
from reid.methods import Method
from reid.preprocessing.auxiliary_inputs import find_auxiliary_source
from reid.preprocessing.weather_shards import ImageRequirement
from reid.runtime.device import Device
from reid.storage.workspace import Workspace
from reid.sweep.driver import SweepDriver
from reid.sweep.local_trial import LocalTrial
from reid.sweep.planner import SweepPlan
from reid.sweep.task_planner import TaskPlanner
from reid.training.checkpoints import CheckpointManager
from reid.training.trainer import Trainer
from reid.trial.attempt import convert_system_exit
from reid.trial.runner import build_trainer, release_gpu_memory, run_epochs
from reid.trial.task import TrialTask
from reid.utils.logging import get_logger

logger = get_logger(__name__)


def run_plan_locally(plan: SweepPlan, device: Device) -> None:
    """Run and store what the trials of `plan` are missing, without recording a sweep."""
    with _create_local_driver(plan.datasets.workspace, device) as driver:
        driver.run(plan)


def prepare_training_inputs(request: TrialTask, device: Device) -> None:
    """Compute what the trainer of `request` reads."""
    planner = TaskPlanner()
    planner.plan_training_inputs(request)
    request.trial.store_files()
    _run_planned_tasks(planner, request.trial.dataset.workspace, device)


def create_scratch_trainer(local_trial: LocalTrial, device: Device, max_steps: int | None = None) -> Trainer:
    """Return a trainer of `local_trial` that stores nothing, and stops after `max_steps` more steps."""
    request, origin = local_trial.request, local_trial.origin
    prepare_training_inputs(request, device)
    checkpoint = CheckpointManager(origin.list_attempts).load_latest(request.last_epoch) if origin else None
    if checkpoint:
        logger.info(f"Continuing after epoch {len(checkpoint.history)}.")
        max_steps = max_steps and max_steps + sum(epoch.steps for epoch in checkpoint.history)
    return build_trainer(request, device, checkpoint, max_steps)


def run_scratch_trial(local_trial: LocalTrial, device: Device, max_steps: int | None) -> list[EvaluationOutput]:
    """Train and evaluate without storing anything of the trial."""
    request = local_trial.request
    with convert_system_exit():
        trainer = create_scratch_trainer(local_trial, device, max_steps)
        for epoch in run_epochs(request, trainer):
            if epoch == request.last_epoch:
                break
        method = trainer.method
        del trainer
        method.zero_grad()
        release_gpu_memory(device)
        prepare_evaluation_inputs(request.evaluations, method, device)
        return list(evaluate_method(method, request.evaluations, device))


def prepare_evaluation_inputs(evaluations: Sequence[Evaluation], method: Method, device: Device) -> None:
    """Compute what `evaluate_method(method, evaluations, device)` reads."""
    planner = TaskPlanner()
    planner.plan_evaluation_inputs(evaluations, find_auxiliary_source(method))
    if evaluations:
        _run_planned_tasks(planner, evaluations[0].dataset.workspace, device)


def prepare_images(requirement: ImageRequirement, device: Device, method: Method | None = None) -> None:
    """Compute the depth and weather shards of `requirement`, and any auxiliary input of `method` for them."""
    planner = TaskPlanner()
    planner.plan_images(requirement, find_auxiliary_source(method) if method else None)
    _run_planned_tasks(planner, requirement[0].workspace, device)


def _run_planned_tasks(planner: TaskPlanner, workspace: Workspace, device: Device) -> None:
    with _create_local_driver(workspace, device) as driver:
        driver.run_tasks(planner.pop_tasks())


def _create_local_driver(workspace: Workspace, device: Device) -> SweepDriver:
    return SweepDriver(workspace, None, InProcessExecutor(device, raise_errors=True))
