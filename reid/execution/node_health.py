"""Decide which nodes should get no more work."""

from collections import defaultdict
from collections.abc import Collection

from reid.runtime.task import Failure, FailureKind

MAX_FAILED_TASKS_PER_NODE = 2  # Different tasks, with no success on the node between them.


class NodeHealth:
    def __init__(self) -> None:
        self._failed_tasks: defaultdict[str, dict[str, Failure]] = defaultdict(dict)  # By node id, then by task key.
        self._unusable: dict[str, str] = {}

    def mark_unusable(self, node_id: str, cause: str) -> None:
        self._unusable[node_id] = cause

    def record_attempt(self, node_id: str, task_key: str, failure: Failure | None, will_retry: bool) -> None:
        """Count the end of an attempt for or against the node that ran it."""
        if failure is None:
            if len(self._failed_tasks[node_id]) < MAX_FAILED_TASKS_PER_NODE:
                self._failed_tasks[node_id].clear()
        elif failure.kind is FailureKind.NODE_UNUSABLE:
            self.mark_unusable(node_id, failure.message)
        elif failure.kind in (FailureKind.NODE_FAULT, FailureKind.CRASH):
            self._failed_tasks[node_id][task_key] = failure
        if failure and not will_retry:  # No retry helped, so the fault belongs to the task.
            for failures in self._failed_tasks.values():
                failures.pop(task_key, None)

    def find_excluded_nodes(self, node_ids: Collection[str]) -> dict[str, str]:
        """Return the cause for each of `node_ids` that should get no work, or nothing if no node would be left."""
        causes = {
            node_id: f"{len(failures)} tasks in a row failed on it, the last with: {[*failures.values()][-1].message}"
            for node_id, failures in self._failed_tasks.items()
            if len(failures) >= MAX_FAILED_TASKS_PER_NODE
        }
        for candidates in (causes | self._unusable, self._unusable):
            excluded = {node_id: cause for node_id, cause in candidates.items() if node_id in node_ids}
            if len(excluded) < len(node_ids):
                return excluded
        return {}
