"""State that code deep inside a task needs, such as a method's constructor, and that cannot be passed as arguments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reid.storage.workspace import Workspace


@dataclass(frozen=True)
class WorkerContext:
    # Pretrained weights are read from this workspace, where `reid fetch` stores them, before any download.
    workspace: "Workspace | None" = None
    # Called whenever a progress bar advances. The watchdog uses it to distinguish slow work from a hang.
    on_progress: Callable[[], None] | None = None


_current: ContextVar[WorkerContext] = ContextVar("worker_context")


def get_worker_context() -> WorkerContext:
    return _current.get(WorkerContext())


def set_worker_context(**changes: Any) -> None:
    """Replace the `WorkerContext` fields named in `changes`, until the enclosing `use_worker_context` block ends."""
    _current.set(replace(get_worker_context(), **changes))


@contextmanager
def use_worker_context(**changes: Any) -> Iterator[None]:
    """Replace the `WorkerContext` fields named in `changes`, for this thread and until the block ends."""
    token = _current.set(replace(get_worker_context(), **changes))
    try:
        yield
    finally:
        _current.reset(token)
