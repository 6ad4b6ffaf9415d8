import subprocess
import sys
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reid.execution.node_health import NodeHealth
from reid.execution.task_queue import TaskQueue
from reid.runtime.task import Failure, FailureKind, Task

ERROR, CRASH, NODE_LOST, OUT_OF_MEMORY, NODE_FAULT, NODE_UNUSABLE = (Failure(kind, kind.name) for kind in FailureKind)


@dataclass(frozen=True, eq=False)
class NamedTask(Task):
    priority: int = 0
    name: str = ""
    checkpoints: list = field(default_factory=list)

    @property
    def key(self):
        return self.name

    def is_complete(self):
        return False

    def run(self, device, attempt_id):
        raise NotImplementedError

    def measure_progress(self):
        return len(self.checkpoints)


def create_task(name, dependencies="", priority=0):
    return NamedTask(name=name, priority=priority, dependencies=frozenset(dependencies))


def create_queue(*tasks):
    queue = TaskQueue()
    for task in tasks:
        queue.add(task)
    return queue


def pop_attempts(queue):
    return {attempt.task.key: attempt for attempt in iter(queue.pop_attempt, None)}


def pop_results(queue):
    return {task.key: failure for task, failure in iter(queue.pop_result, None)}


def test_task_queue_orders_by_priority_then_by_insertion():
    queue = create_queue(create_task("b"), create_task("a"), create_task("c", priority=1))
    assert list(pop_attempts(queue)) == ["c", "b", "a"]
    assert len(queue.running_attempts) == 3


def test_task_queue_releases_a_task_after_its_last_dependency():
    queue = create_queue(create_task("a"), create_task("b"), create_task("c", "abz"))
    attempts = pop_attempts(queue)
    queue.end_attempt(attempts["a"])
    assert not queue.has_ready_task
    queue.end_attempt(attempts["b"])
    assert list(pop_attempts(queue)) == ["c"]


def test_task_queue_accepts_tasks_while_others_run_and_runs_a_key_once():
    queue = create_queue(create_task("a"))
    attempt = queue.pop_attempt()
    queue.add(create_task("a"))
    queue.add(create_task("b", "a"))
    assert queue.pop_attempt() is None
    queue.end_attempt(attempt)
    assert list(pop_attempts(queue)) == ["b"]


def test_task_queue_passes_a_failure_to_current_and_later_dependents():
    queue = create_queue(create_task("a"), create_task("b", "a"), create_task("c", "b"), create_task("d"))
    assert not queue.end_attempt(queue.pop_attempt(), ERROR)
    queue.add(create_task("e", "c"))
    assert pop_results(queue) == dict.fromkeys("abce", ERROR)
    assert list(pop_attempts(queue)) == ["d"]


def test_task_queue_retries_a_crash_first_and_eagerly():
    queue = create_queue(create_task("a"), create_task("b"))
    first = queue.pop_attempt()
    assert queue.end_attempt(first, CRASH, "node")
    second = queue.pop_attempt()
    assert (second.task.key, first.eager_only, second.eager_only, second.avoided_nodes) == ("a", False, True, set())
    assert second.id != first.id
    assert queue.end_attempt(second, CRASH, "node")
    third = queue.pop_attempt()
    assert third.avoided_nodes == {"node"}
    assert not queue.end_attempt(third, CRASH, "other")
    assert pop_results(queue)["a"].message == "3 attempts in a row failed without progress. CRASH"


def test_task_queue_does_not_count_crashes_that_made_progress():
    task = create_task("a")
    queue = create_queue(task)
    for epoch in range(10):
        task.checkpoints.append(epoch)
        assert queue.end_attempt(queue.pop_attempt(), CRASH)


def test_task_queue_keeps_the_tuned_path_after_a_node_is_lost():
    queue = create_queue(create_task("a"))
    assert queue.end_attempt(queue.pop_attempt(), NODE_LOST, "node")
    assert not queue.pop_attempt().eager_only


def test_task_queue_retries_a_node_fault_on_another_node():
    queue = create_queue(create_task("a"))
    assert queue.end_attempt(queue.pop_attempt(), NODE_FAULT, "node")
    assert queue.pop_attempt().avoided_nodes == {"node"}


def test_task_queue_retries_out_of_memory_on_a_whole_gpu_and_then_eagerly():
    queue, options = create_queue(create_task("a")), []
    while attempt := queue.pop_attempt():
        options.append((attempt.whole_gpu, attempt.eager_only))
        failure = Failure(FailureKind.OUT_OF_MEMORY, "", may_succeed_eagerly=not attempt.eager_only)
        queue.end_attempt(attempt, failure, shared_gpu=not attempt.whole_gpu)
    assert options == [(False, False), (True, False), (True, True)]
    assert pop_results(queue)["a"].kind is FailureKind.OUT_OF_MEMORY


def test_task_queue_does_not_count_a_returned_attempt():
    queue = create_queue(create_task("a"))
    for _ in range(5):
        queue.return_attempt(queue.pop_attempt())
    assert not queue.pop_attempt().eager_only


@given(st.data())
def test_task_queue_finishes_every_task_once_and_never_before_its_dependencies(data):
    names = "abcdefgh"
    tasks = [
        create_task(name, data.draw(st.sets(st.sampled_from(names[:index]))) if index else "")
        for index, name in enumerate(names)
    ]
    queue, unsubmitted, results = TaskQueue(), list(tasks), []
    while unsubmitted or not queue.is_empty:
        if unsubmitted and (queue.is_empty or data.draw(st.booleans())):
            queue.add(unsubmitted.pop(0))
        for attempt in pop_attempts(queue).values():
            assert attempt.task.dependencies <= {task.key for task, failure in results if failure is None}
        if running := queue.running_attempts:
            attempt = running[data.draw(st.integers(0, len(running) - 1))]
            queue.end_attempt(attempt, data.draw(st.sampled_from([None, None, None, CRASH, ERROR])))
        results += iter(queue.pop_result, None)
    assert sorted(task.key for task, _ in results) == list(names)


def test_task_queue_imports_neither_ray_nor_torch():
    script = "import sys, reid.execution.task_queue; print({'ray', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [
        ([("bad", "a", NODE_FAULT, True), ("bad", "b", CRASH, True)], {"bad"}),
        ([("bad", "a", NODE_FAULT, True), ("bad", "a", NODE_FAULT, True)], set()),
        ([("bad", "a", NODE_FAULT, True), ("bad", "b", None, False), ("bad", "c", NODE_FAULT, True)], set()),
        ([("bad", "a", ERROR, False), ("bad", "b", OUT_OF_MEMORY, True), ("bad", "c", OUT_OF_MEMORY, True)], set()),
        ([("bad", "a", NODE_FAULT, True), ("bad", "b", NODE_FAULT, True), ("good", "a", NODE_FAULT, False)], set()),
        ([("bad", "a", NODE_UNUSABLE, True)], {"bad"}),
        ([("bad", "a", NODE_UNUSABLE, True), ("good", "a", CRASH, True), ("good", "b", CRASH, True)], {"bad"}),
    ],
    ids=["two tasks", "one task", "success between", "task errors", "fails everywhere", "unusable", "last node"],
)
def test_node_health_excludes_only_nodes_that_keep_failing(attempts, expected):
    health = NodeHealth()
    for attempt in attempts:
        health.record_attempt(*attempt)
    assert health.find_excluded_nodes(["bad", "good"]).keys() == expected
    assert health.find_excluded_nodes(["bad"]) == {}
