"""Dependencies, priorities, retries and the state of running tasks. It knows nothing of Ray."""

import heapq
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from reid.runtime.task import Failure, FailureKind, Task
from reid.storage.hashing import generate_token
from reid.utils.logging import get_logger

logger = get_logger(__name__)

MAX_CONSECUTIVE_FAILURES = 3  # Attempts of one task that fail without storing any progress.


@dataclass(frozen=True, eq=False)
class Attempt:
    """One run of a task. The options are the consequences of how earlier attempts failed."""

    task: Task
    id: str = ""
    eager_only: bool = False  # Run without torch.compile and CUDA graphs.
    whole_gpu: bool = False  # Do not share the GPU with another task.
    avoided_nodes: frozenset[str] = frozenset()


class TaskResult(NamedTuple):
    task: Task
    failure: Failure | None


@dataclass
class _Entry:
    next_attempt: Attempt
    order: int
    unfinished_dependency_count: int = 0
    dependents: list[str] = field(default_factory=list)
    progress: Hashable = None
    failure_count: int = 0


class TaskQueue:
    """Call `pop_attempt` when a slot is free, `end_attempt` when it ends, and `pop_result` for what has finished."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}  # Unfinished tasks by key: blocked, ready or running.
        self._ready: list[tuple[int, int, str]] = []
        self._running: dict[str, Attempt] = {}
        self._failures: dict[str, Failure] = {}
        self._results: deque[TaskResult] = deque()
        self._order = count()

    @property
    def is_empty(self) -> bool:
        return not self._entries

    @property
    def has_ready_task(self) -> bool:
        return bool(self._ready)

    @property
    def running_attempts(self) -> list[Attempt]:
        return list(self._running.values())

    def add(self, task: Task) -> None:
        """Add `task`, after its dependencies. A dependency that is not in the queue counts as complete.

        Adding a key that is still unfinished has no effect. A task whose key or dependency has failed fails at once.
        """
        if task.key in self._entries:
            return
        entry = self._entries[task.key] = _Entry(Attempt(task), next(self._order))
        if failed_keys := self._failures.keys() & task.dependencies | self._failures.keys() & {task.key}:
            self._finish_task(task.key, self._failures[min(failed_keys)])
            return
        for key in task.dependencies - {task.key}:
            if dependency := self._entries.get(key):
                dependency.dependents.append(task.key)
                entry.unfinished_dependency_count += 1
        if not entry.unfinished_dependency_count:
            self._mark_ready(task.key)

    def pop_attempt(self) -> Attempt | None:
        """Mark the most urgent ready task as running, and return its attempt."""
        if not self._ready:
            return None
        *_, key = heapq.heappop(self._ready)
        self._running[key] = replace(self._entries[key].next_attempt, id=generate_token())
        return self._running[key]

    def return_attempt(self, attempt: Attempt) -> None:
        """Requeue an attempt that never started. It uses up no retry."""
        del self._running[attempt.task.key]
        self._mark_ready(attempt.task.key)

    def end_attempt(
        self, attempt: Attempt, failure: Failure | None = None, node_id: str | None = None, shared_gpu: bool = False
    ) -> bool:
        """Finish or requeue the task of `attempt`, and return whether it will be retried.

        Args:
            failure: None if the attempt succeeded.
            node_id: The node that it ran on, if known.
            shared_gpu: Whether it had only a fraction of a GPU.
        """
        key = attempt.task.key
        del self._running[key]
        entry = self._entries[key]
        retry = failure and self._plan_retry(entry, failure, node_id, shared_gpu)
        if failure and retry:
            logger.warning(f"Retrying {key}{_describe_changes(attempt, retry)}: {failure.message}")
            entry.next_attempt = retry
            self._mark_ready(key)
            return True
        if failure and entry.failure_count >= MAX_CONSECUTIVE_FAILURES:
            message = f"{MAX_CONSECUTIVE_FAILURES} attempts in a row failed without progress. {failure.message}"
            failure = replace(failure, message=message)
        self._finish_task(key, failure)
        return False

    def pop_result(self) -> TaskResult | None:
        """Return the next task that has succeeded or finally failed. A task inherits the failure of a dependency."""
        return self._results.popleft() if self._results else None

    def _plan_retry(self, entry: _Entry, failure: Failure, node_id: str | None, shared_gpu: bool) -> Attempt | None:
        attempt, kind = entry.next_attempt, failure.kind
        if kind is FailureKind.OUT_OF_MEMORY and shared_gpu:
            return replace(attempt, whole_gpu=True)
        if kind in (FailureKind.ERROR, FailureKind.OUT_OF_MEMORY):
            return replace(attempt, eager_only=True) if failure.may_succeed_eagerly and not attempt.eager_only else None
        # Days on preemptible nodes bring any number of crashes, so only those without progress count.
        progress = attempt.task.measure_progress()
        entry.failure_count = entry.failure_count + 1 if progress == entry.progress else 1
        entry.progress = progress
        if entry.failure_count >= MAX_CONSECUTIVE_FAILURES:
            return None
        if kind is FailureKind.NODE_LOST:
            return attempt
        # One crash says little about its node, and waiting for another node may take hours.
        if node_id and (kind is not FailureKind.CRASH or entry.failure_count > 1):
            attempt = replace(attempt, avoided_nodes=attempt.avoided_nodes | {node_id})
        return attempt if kind is FailureKind.NODE_UNUSABLE else replace(attempt, eager_only=True)

    def _mark_ready(self, key: str) -> None:
        entry = self._entries[key]
        heapq.heappush(self._ready, (-entry.next_attempt.task.priority, entry.order, key))

    def _finish_task(self, key: str, failure: Failure | None) -> None:
        entry = self._entries.pop(key)
        self._results.append(TaskResult(entry.next_attempt.task, failure))
        if failure:
            self._failures[key] = failure
        for dependent_key in entry.dependents:
            dependent = self._entries.get(dependent_key)
            if dependent is None:  # Another of its dependencies has failed.
                continue
            dependent.unfinished_dependency_count -= 1
            if failure:
                self._finish_task(dependent_key, failure)
            elif not dependent.unfinished_dependency_count:
                self._mark_ready(dependent_key)


def _describe_changes(attempt: Attempt, retry: Attempt) -> str:
    changes = {
        " on a whole GPU": retry.whole_gpu != attempt.whole_gpu,
        " on another node if there is one": retry.avoided_nodes != attempt.avoided_nodes,
        " in eager mode": retry.eager_only != attempt.eager_only,
    }
    return ",".join(description for description, applies in changes.items() if applies)
