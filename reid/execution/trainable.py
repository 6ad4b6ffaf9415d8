"""The Ray Tune trainable: an actor that hosts a `Worker`, and reports its events as Tune results.

This module imports nothing heavy, so a node with a broken installation can still say which node it is.
"""

import threading
import traceback
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import ray
from ray import cloudpickle, tune

from reid.errors import get_first_line
from reid.execution.events import AttemptOutcome, AttemptStarted, WarningLogged, WorkerEvent
from reid.runtime.task import Failure, FailureKind

if TYPE_CHECKING:
    from reid.execution.worker import Worker


@dataclass(frozen=True, repr=False)
class Assignment:
    """The config of one Tune trial."""

    payload: bytes  # A function that creates the `Worker`, and the `Attempt`. Loading them imports PyTorch.
    cpu: float
    gpu: float
    avoided_nodes: tuple[str, ...]


class WorkerReplacedError(Exception):
    """Makes Tune stop an actor instead of reusing it."""


class TaskTrainable(tune.Trainable):
    """Each Tune trial is one attempt. It runs on a thread, so that `step` can report events while it runs."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        assignment: Assignment = config["assignment"]
        selector = {"ray.io/node-id": f"!in({','.join(assignment.avoided_nodes)})"}
        options = {"bundle_label_selector": [selector]} if assignment.avoided_nodes else {}
        return tune.PlacementGroupFactory([{"CPU": assignment.cpu, "GPU": assignment.gpu}], **options)

    def setup(self, config: dict[str, Any]) -> None:
        self._assignments: SimpleQueue[Assignment] = SimpleQueue()
        self._events: SimpleQueue[WorkerEvent] = SimpleQueue()
        self._worker: Worker | None = None
        self._has_started = self._must_exit = False
        # A daemon thread, or the process would go on training after its driver has exited.
        threading.Thread(target=self._run_assignments, name="reid-worker", daemon=True).start()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._has_started = False
        return True

    def step(self) -> dict[str, Any]:
        """Return the next event. The first step of a Tune trial starts its attempt."""
        if self._must_exit:
            self.cleanup()
            raise WorkerReplacedError
        if not self._has_started:
            self._has_started = True
            self._assignments.put(self.config["assignment"])
            return {"event": AttemptStarted(ray.get_runtime_context().get_node_id())}
        event = self._events.get()
        is_done = isinstance(event, AttemptOutcome) and event.is_worker_reusable
        self._must_exit = isinstance(event, AttemptOutcome) and not is_done
        return {"event": event, "done": is_done}

    def cleanup(self) -> None:
        if self._worker:
            self._worker.close()

    def _run_assignments(self) -> None:
        while True:
            self._events.put(self._run_assignment(self._assignments.get()))

    def _run_assignment(self, assignment: Assignment) -> AttemptOutcome:
        try:
            create_worker, attempt = cloudpickle.loads(assignment.payload)
            worker = self._worker = self._worker or create_worker()
        except BaseException as error:
            message = f"The node cannot load the task. {type(error).__name__}: {get_first_line(error)}"
            return AttemptOutcome(Failure(FailureKind.NODE_UNUSABLE, message, traceback.format_exc()))
        return worker.run_attempt(attempt, lambda message: self._events.put(WarningLogged(message)))
