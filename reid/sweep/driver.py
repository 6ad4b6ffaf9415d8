"""The one loop that runs grids, searches and single trials: plan tasks, queue them, and hand them to an executor."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Self

from reid.errors import UserError
from reid.execution.executor import Executor
from reid.execution.task_queue import Attempt, TaskQueue
from reid.runtime.task import Failure, Task
from reid.storage.workspace import Workspace
from reid.sweep.config import Sweep
from reid.sweep.planner import SweepPlan
from reid.sweep.preflight import run_preflight_checks, stage_inputs
from reid.sweep.recorder import SweepRecorder
from reid.sweep.scheduler import TrialRequest, TrialScheduler
from reid.sweep.task_planner import TaskPlanner
from reid.sweep_results.sweep_record import SweepRecord
from reid.sweep_results.table import Row
from reid.trial.runner import TrialStep
from reid.trial.task import TrialTask
from reid.utils.logging import get_logger
from reid.utils.worker_context import use_worker_context

logger = get_logger(__name__)

# A search saves its record after each result. With thousands of candidates, that would delay the start of trials.
UNTHROTTLED_SAVE_SECONDS = 0.1
MAX_SAVING_TIME_FRACTION = 0.1


@dataclass
class _UnfinishedTrial:
    request: TrialTask
    scheduler_requests: list[TrialRequest] = field(default_factory=list)


class SweepDriver:
    """Use it as a context manager, which stops the executor's workers on exit."""

    def __init__(self, workspace: Workspace, sweep: Sweep | None, executor: Executor) -> None:
        """Without a `sweep`, only trials are stored: no sweep record, results.csv or MLflow run."""
        self._workspace, self._sweep, self._executor = workspace, sweep, executor
        self._planner, self._queue = TaskPlanner(), TaskQueue()
        self._stack = ExitStack()
        self._recorder: SweepRecorder | None = None
        self._scheduler: TrialScheduler | None = None
        self._unfinished: dict[str, _UnfinishedTrial] = {}  # By the key of the last step.
        self._submitted_count = 0
        self._is_running = self._is_record_stale = False
        self._next_save_at = 0.0
        self._failures: dict[str, Failure] = {}  # By trial id.

    def __enter__(self) -> Self:
        if self._sweep:
            self._recorder = SweepRecorder(self._workspace, self._sweep)
            self._stack.callback(self._recorder.close)
        self._stack.enter_context(use_worker_context(workspace=self._workspace))
        self._stack.callback(self._record_interrupted_attempts)
        self._stack.callback(self._executor.close)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def failures(self) -> dict[str, str]:
        """The cause of each failed trial, by its id."""
        return {trial_id: failure.message for trial_id, failure in self._failures.items()}

    @property
    def record(self) -> SweepRecord:
        """The sweep record as `run` last saved it."""
        assert self._recorder and self._recorder.record
        return self._recorder.record

    @property
    def rows(self) -> list[Row]:
        """The rows of results.csv as `run` last wrote it."""
        return self._recorder.rows if self._recorder else []

    def run(self, plan: SweepPlan, scheduler: TrialScheduler | None = None) -> None:
        """Run the pending trials of `plan`, and those that `scheduler` adds to it. Failures go into `failures`."""
        plan.require_data()
        self._plan, self._scheduler = plan, scheduler
        pending = plan.get_pending_trials()
        for request in pending:
            self._submit_trial(request)
        self._request_trials(slot_count=1)
        tasks = self._planner.pop_tasks()
        if self._recorder:
            self._recorder.validate_record(self._build_record())
        if tasks:
            run_preflight_checks(tasks, self._workspace, self._executor)
        if self._recorder and not scheduler:
            logger.info(f"{plan.name}: {len(plan.trials):,} trials, {len(pending):,} to run.")
        self._save_record()
        if self._recorder and tasks:
            self._recorder.save_launch_record(pending)
        total_epochs = None if scheduler else sum(request.last_epoch for request in pending)
        try:
            with self._recorder.update_in_background(total_epochs) if self._recorder and tasks else nullcontext():
                self._execute_tasks(tasks)
        finally:
            if scheduler:
                self._save_record()
            if self._recorder:
                self._recorder.write_results()

    def run_tasks(self, tasks: Sequence[Task]) -> None:
        """Run preprocessing `tasks` that belong to no stored trial."""
        if tasks:
            run_preflight_checks(tasks, self._workspace, self._executor)
            self._execute_tasks(tasks)

    def handle_free_slot(self, slot_count: int) -> None:
        while not self._queue.has_ready_task and self._request_trials(slot_count):
            tasks = self._planner.pop_tasks()
            stage_inputs(tasks, self._workspace, self._executor)
            self._is_record_stale = True
            self._enqueue_tasks(tasks)
        if self._is_record_stale and time.monotonic() >= self._next_save_at:
            self._save_record()

    def handle_attempt_start(self, attempt: Attempt) -> None:
        if self._recorder and isinstance(attempt.task, TrialStep):
            self._recorder.handle_trial_start(attempt.task.request)

    def handle_attempt_end(self, attempt: Attempt, will_retry: bool) -> None:
        if will_retry:
            with suppress(OSError):
                attempt.task.record_failure(attempt.id, None)
        self._collect_results(None if will_retry else attempt)

    def _execute_tasks(self, tasks: Sequence[Task]) -> None:
        if tasks:
            self._is_running = True
            self._enqueue_tasks(tasks)
            self._executor.run(self._queue, self)

    def _enqueue_tasks(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self._queue.add(task)
        self._collect_results(None)  # A task whose dependency has already failed fails at once.

    def _submit_trial(self, request: TrialTask) -> _UnfinishedTrial:
        step = self._planner.plan_trial(request)
        self._submitted_count += step.key not in self._unfinished
        return self._unfinished.setdefault(step.key, _UnfinishedTrial(request))

    def _request_trials(self, slot_count: int) -> bool:
        """Ask the scheduler until it suggests a trial that must run, and return whether it suggested any."""
        unfinished_count, has_suggested = len(self._unfinished), False
        # A trial that waits for its weather also counts, or the search would spend its whole budget uninformed.
        while self._scheduler and len(self._unfinished) == unfinished_count < slot_count:
            requests = self._scheduler.suggest_trials()
            if not requests:
                break
            has_suggested = True
            for request in requests:
                self._add_scheduler_request(self._scheduler, request)
        return has_suggested

    def _add_scheduler_request(self, scheduler: TrialScheduler, request: TrialRequest) -> None:
        try:
            trial_task = self._plan.add_point(request.point, request.pause_at)
        except UserError as error:
            if not self._is_running:
                raise
            logger.error(f"Skipping {request.point.axes}: {error}")  # The trials that are running must go on.
            scheduler.report_trial(request, [], str(error))
            return
        if trial_task.get_pending_evaluations():
            self._submit_trial(trial_task).scheduler_requests.append(request)
        else:
            self._report_to_scheduler(trial_task, [request], None)

    def _collect_results(self, ended_attempt: Attempt | None) -> None:
        while result := self._queue.pop_result():
            task, failure = result
            if not isinstance(task, TrialStep):
                continue
            trial = task.request.trial
            with suppress(OSError):
                trial.store.refresh()
            # Training may outlast the failure of another input of its evaluation, and must not hide that failure.
            failure = failure or self._failures.get(trial.id)
            if failure:
                # If a dependency failed, the task has no attempt, and gets one that holds the cause.
                attempt_id = ended_attempt.id if ended_attempt and ended_attempt.task is task else None
                with suppress(OSError):
                    task.record_failure(attempt_id, failure)
            if unfinished := self._unfinished.pop(task.key, None):
                self._finish_trial(unfinished, failure)

    def _finish_trial(self, unfinished: _UnfinishedTrial, failure: Failure | None) -> None:
        request, message = unfinished.request, failure.message if failure else None
        if failure:
            self._failures[request.trial.id] = failure
        if self._recorder:
            self._recorder.handle_trial_end(request, message, self._submitted_count)
        self._report_to_scheduler(request, unfinished.scheduler_requests, message)

    def _report_to_scheduler(self, trial_task: TrialTask, requests: list[TrialRequest], failure: str | None) -> None:
        if self._scheduler and requests:
            fingerprints = [] if failure else [evaluation.fingerprint for evaluation in trial_task.evaluations]
            results = trial_task.trial.store.load_results(fingerprints, trial_task.pause_at)
            for request in requests:
                self._scheduler.report_trial(request, list(results.values()), failure)
            self._is_record_stale = True

    def _build_record(self) -> SweepRecord:
        record = self._plan.build_record()
        return self._scheduler.annotate_record(record) if self._scheduler else record

    def _save_record(self) -> None:
        self._is_record_stale = False
        if self._recorder:
            started_at = time.monotonic()
            self._recorder.save_record(self._build_record())
            if (seconds := time.monotonic() - started_at) > UNTHROTTLED_SAVE_SECONDS:
                self._next_save_at = started_at + seconds / MAX_SAVING_TIME_FRACTION

    def _record_interrupted_attempts(self) -> None:
        with suppress(OSError):
            for attempt in self._queue.running_attempts:
                attempt.task.record_failure(attempt.id, None)
