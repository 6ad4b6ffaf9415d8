"""What a worker reports to the driver about an attempt."""

from dataclasses import dataclass

from reid.runtime.task import Failure


@dataclass(frozen=True)
class AttemptStarted:
    node_id: str


@dataclass(frozen=True)
class WarningLogged:
    message: str


@dataclass(frozen=True)
class AttemptOutcome:
    failure: Failure | None = None
    is_worker_reusable: bool = False
    was_declined: bool = False  # The attempt did not run, because it needs a fresh process.


type WorkerEvent = AttemptStarted | WarningLogged | AttemptOutcome
