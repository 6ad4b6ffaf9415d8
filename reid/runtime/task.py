"""The unit of work that the planner creates, the queue orders and an executor runs."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from reid.runtime.device import Device
    from reid.storage.downloads import Download
    from reid.storage.paths import StoragePath
    from reid.storage.source_bundle import SourceBundle


class FailureKind(Enum):
    ERROR = auto()  # An exception that a retry would raise again.
    CRASH = auto()  # The worker process exited or hung.
    NODE_LOST = auto()  # The node left the cluster, as a preempted one does.
    OUT_OF_MEMORY = auto()  # The GPU ran out of memory.
    NODE_FAULT = auto()  # An error that may belong to the node rather than to the task, such as a CUDA error.
    NODE_UNUSABLE = auto()  # The node cannot use its GPU, read the workspace, or import reid.


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    message: str  # One line, for the terminal and `reid status`.
    traceback: str = ""
    may_succeed_eagerly: bool = False  # torch.compile or a CUDA graph may have caused it.


@dataclass(frozen=True, eq=False, repr=False)
class Task(ABC):
    """Reads inputs that its dependencies stored in the workspace, and stores its own output there atomically.

    A task must be picklable, and safe to run again after it was interrupted.
    """

    dependencies: frozenset[str] = field(default=frozenset(), kw_only=True)  # Keys of tasks that must succeed first.
    priority: ClassVar[int] = 0  # Among ready tasks the highest starts first, and then the earliest added.

    @property
    @abstractmethod
    def key(self) -> str:
        """Identifies the output. Tasks with equal keys are interchangeable, so only one of them runs."""

    @abstractmethod
    def is_complete(self) -> bool:
        """Return whether the output is in the workspace."""

    @abstractmethod
    def run(self, device: "Device", attempt_id: str) -> None:
        """Compute and store the output. `attempt_id` is unique to this call."""

    @property
    def user_code_version(self) -> str | None:
        """Identifies the user's method and weather files that `run` executes, if there are any."""
        return "+".join(bundle.fingerprint for bundle in self.list_source_bundles()) or None

    def list_source_bundles(self) -> list["SourceBundle"]:
        """Return the user's code that `run` executes."""
        return []

    def list_downloads(self) -> list["Download"]:
        """Return the pretrained weights that `run` reads."""
        return []

    def measure_progress(self) -> Hashable:
        """Return a value that changes when an attempt stores partial output. Such an attempt uses up no retry."""
        return None

    def get_log_file(self, attempt_id: str) -> "StoragePath | None":
        """Return where a worker stores what the attempt prints, or None to discard it."""
        return None

    def record_failure(self, attempt_id: str | None, failure: Failure | None) -> None:  # noqa: B027
        """Store the end of an attempt that may have been unable to.

        Args:
            attempt_id: None if the task never ran, because a dependency failed.
            failure: None if the attempt was interrupted or will be retried.
        """
