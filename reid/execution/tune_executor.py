"""Run a `TaskQueue` on Ray Tune, one Tune trial for each attempt. Import this only inside a Ray session."""

import logging
import math
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray import cloudpickle, tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from reid.execution.cluster import is_node_reachable, list_live_nodes
from reid.execution.events import AttemptOutcome, AttemptStarted, WarningLogged, WorkerEvent
from reid.execution.executor import ExecutorListener
from reid.execution.node_health import NodeHealth
from reid.execution.resources import Node, ResourceAllocation, ResourceConfig
from reid.execution.task_queue import Attempt, TaskQueue
from reid.execution.trainable import Assignment, TaskTrainable
from reid.execution.worker import Worker, WorkerConfig
from reid.runtime.task import Failure, FailureKind
from reid.storage.workspace import Workspace
from reid.utils.logging import get_logger

logger = get_logger(__name__)

NODE_POLL_SECONDS = 1
WAITING_MESSAGE_SECONDS = 120
MIN_AUTOSCALING_DEMAND = 4
LOGICAL_GPUS = "reid_logical_gpus"  # A cluster with this resource has GPUs for scheduling only, as in the tests.


@dataclass
class _Submission:
    attempt: Attempt
    shares_gpu: bool
    node_id: str | None = None  # Known once the attempt has started.
    outcome: AttemptOutcome | None = None


class QueueSearcher(Searcher):
    """Suggests the queue's next attempt whenever a slot is free, and passes the workers' events back."""

    def __init__(
        self,
        queue: TaskQueue,
        listener: ExecutorListener,
        workspace: Workspace,
        resources: ResourceConfig,
        allocation: ResourceAllocation,
        health: NodeHealth,
        can_grow: bool,
    ) -> None:
        """With `can_grow`, more attempts are submitted than fit, which is the demand that an autoscaler acts on."""
        super().__init__()
        self._queue, self._listener, self._health, self._can_grow = queue, listener, health, can_grow
        self._workspace, self._resources, self._allocation = workspace, resources, allocation
        self._uses_gpu = bool(allocation.gpu) and LOGICAL_GPUS not in ray.cluster_resources()
        self._submissions: dict[str, _Submission] = {}  # By the id of the Tune trial.
        self._nodes: list[Node] = []  # Those that are alive and large enough for a task.
        self._excluded_nodes: set[str] = set()
        self._slot_count = allocation.slots
        self._nodes_polled_at = -math.inf
        self._last_active_at = time.monotonic()
        self._logged_warnings: set[str] = set()
        self.error: Exception | None = None

    def suggest(self, trial_id: str) -> Any:
        with self._keep_error():
            self._update_nodes()
            self._report_waiting()
            extra_count = max(self._slot_count, MIN_AUTOSCALING_DEMAND) if self._can_grow else 0
            if len(self._submissions) >= self._slot_count + extra_count:
                return None
            # A search proposes best with the latest results, so it runs only one trial ahead of the slots.
            self._listener.handle_free_slot(self._slot_count + self._can_grow)
            attempt = self._queue.pop_attempt()
            if attempt is None:
                return Searcher.FINISHED if self._queue.is_empty and not self._submissions else None
            assignment = self._build_assignment(attempt)
            self._submissions[trial_id] = _Submission(attempt, shares_gpu=0 < assignment.gpu < 1)
            return {"assignment": assignment}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        with self._keep_error():
            self._handle_event(self._submissions[trial_id], result["event"])

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        with self._keep_error():
            submission = self._submissions.pop(trial_id)
            self._end_attempt(submission, result["event"] if result else submission.outcome)

    def select_trial(self, pending_trials: list[TuneTrial]) -> TuneTrial:
        """Return which of Tune's pending trials, oldest first, should take over a worker that has become free.

        The oldest already hold a slot and are starting a process. Giving them the warm worker would cancel that
        start, so with short tasks a second worker would never come up.
        """
        running_count = sum(submission.node_id is not None for submission in self._submissions.values())
        starting_count = min(max(0, self._slot_count - running_count - 1), len(pending_trials) - 1)
        return max(
            pending_trials[starting_count:], key=lambda trial: self._submissions[trial.trial_id].attempt.task.priority
        )

    def _handle_event(self, submission: _Submission, event: WorkerEvent) -> None:
        if isinstance(event, AttemptStarted):
            submission.node_id = event.node_id
            self._listener.handle_attempt_start(submission.attempt)
        elif isinstance(event, WarningLogged):
            self._warn_once(event.message)
        else:
            submission.outcome = event

    def _end_attempt(self, submission: _Submission, outcome: AttemptOutcome | None) -> None:
        attempt, node_id = submission.attempt, submission.node_id
        if outcome and outcome.was_declined:
            self._queue.return_attempt(attempt)
            return
        failure = outcome.failure if outcome else self._describe_crash(node_id)
        will_retry = self._queue.end_attempt(attempt, failure, node_id, submission.shares_gpu)
        if node_id:
            self._health.record_attempt(node_id, attempt.task.key, failure, will_retry)
        if failure:
            self._nodes_polled_at = -math.inf
        self._listener.handle_attempt_end(attempt, will_retry)

    def _describe_crash(self, node_id: str | None) -> Failure:
        if node_id and not is_node_reachable(node_id):
            return Failure(FailureKind.NODE_LOST, "Its node left the cluster.")
        return Failure(
            FailureKind.CRASH,
            "The worker process exited. It may have crashed, run out of memory, or stalled for "
            f"{self._resources.stall_minutes:g} minutes (resources.stall_minutes).",
        )

    def _build_assignment(self, attempt: Attempt) -> Assignment:
        live_ids = {node.id for node in self._nodes}
        avoided = self._excluded_nodes | attempt.avoided_nodes & live_ids
        allocation = self._allocation
        config = WorkerConfig(self._workspace, self._resources, math.ceil(allocation.cpu), self._uses_gpu)
        return Assignment(
            cloudpickle.dumps((partial(Worker, config), attempt)),
            allocation.cpu,
            1.0 if attempt.whole_gpu else allocation.gpu,
            tuple(sorted(avoided if live_ids - avoided else self._excluded_nodes)),
        )

    def _update_nodes(self) -> None:
        if time.monotonic() - self._nodes_polled_at < NODE_POLL_SECONDS:
            return
        self._nodes_polled_at = time.monotonic()
        slot_counts = {node: node.count_slots(self._allocation.cpu, self._allocation.gpu) for node in list_live_nodes()}
        self._nodes = [node for node, count in slot_counts.items() if count]
        causes = self._health.find_excluded_nodes([node.id for node in self._nodes])
        for node in self._nodes:
            if node.id in causes.keys() - self._excluded_nodes:
                self._warn_once(f"Not using the node {node.name}: {causes[node.id]}")
        self._excluded_nodes = set(causes)
        slot_count = sum(count for node, count in slot_counts.items() if node.id not in causes)
        if slot_count != self._slot_count:
            logger.info(f"Running {slot_count:,} at a time now, on {len(self._nodes) - len(causes):,} nodes.")
        self._slot_count = slot_count

    def _report_waiting(self) -> None:
        if any(submission.node_id for submission in self._submissions.values()):
            self._last_active_at = time.monotonic()
        elif time.monotonic() - self._last_active_at > WAITING_MESSAGE_SECONDS:
            self._last_active_at = time.monotonic()
            logger.info(
                f"Waiting for a usable node with {self._allocation.cpu:g} CPUs and {self._allocation.gpu:g} GPUs free."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning(message)

    @contextmanager
    def _keep_error(self) -> Iterator[None]:
        """Tune wraps an exception from its searcher, or blames a trial for it. Keep it, and abort the experiment."""
        if self.error:
            raise self.error
        try:
            yield
        except Exception as error:
            self.error = error
            raise

    # Tune saves its searcher for `Tuner.restore`, which reid does not use.
    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        open(checkpoint_path, "w").close()


class _SearcherOrderScheduler(FIFOScheduler):
    """Lets the searcher order the pending trials. `FIFOScheduler` also scans every finished trial at each step."""

    def __init__(self, searcher: QueueSearcher) -> None:
        super().__init__()
        self._searcher = searcher
        self._pending_trials: list[TuneTrial] = []

    def on_trial_add(self, tune_controller: Any, trial: TuneTrial) -> None:
        self._pending_trials.append(trial)

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        self._pending_trials = [trial for trial in self._pending_trials if trial.status == TuneTrial.PENDING]
        return self._searcher.select_trial(self._pending_trials) if self._pending_trials else None


def run_on_tune(searcher: QueueSearcher) -> None:
    """Run until the queue of `searcher` is empty. Tune's own files go to a temporary directory, and are deleted."""
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    with (
        tempfile.TemporaryDirectory(prefix="reid-tune-", ignore_cleanup_errors=True) as directory,
        warnings.catch_warnings(action="ignore"),
    ):
        tuner = tune.Tuner(
            TaskTrainable,
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=_SearcherOrderScheduler(searcher),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="tune",
                storage_path=directory,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )
        try:
            tuner.fit()
        except Exception:
            if searcher.error is None:
                raise
    if searcher.error:
        raise searcher.error
