"""Decides which runs on a shared MLflow server belong to this workspace."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from reid.storage.hashing import generate_token
from reid.storage.records import Record
from reid.storage.workspace import Workspace
from reid.tracking import tags
from reid.tracking.store import get_server_uri


class OwnerRecord(Record):
    """A random token that identifies a workspace wherever it is moved."""

    token: str


@dataclass(frozen=True)
class RunOwner:
    workspace: Workspace
    token: str | None  # None with the embedded store, where every run belongs to the workspace.

    @classmethod
    def load(cls, workspace: Workspace) -> Self:
        """Read the token of `workspace`, and create it on the first use of a server."""
        if not get_server_uri():
            return cls(workspace, None)
        record = OwnerRecord.load(workspace.mlflow_owner_file)
        if record is None:
            record = OwnerRecord(token=generate_token())
            record.save(workspace.mlflow_owner_file)
        return cls(workspace, record.token)

    @property
    def run_tags(self) -> dict[str, str]:
        return {tags.OWNER: self.token, tags.OWNER_PATH: str(self.workspace)} if self.token else {}

    def matches_tags(self, run_tags: dict[str, str]) -> bool:
        """Return whether `run_tags` name this workspace.

        A copy of a workspace has the same token. It is told from a moved workspace by the original still being there.
        """
        if self.token is None:
            return True
        if run_tags.get(tags.OWNER) != self.token:
            return False
        path = run_tags.get(tags.OWNER_PATH, "")
        if path == str(self.workspace) or not Path(path).is_absolute():
            return True
        other_file = Workspace.from_uri(path).mlflow_owner_file
        if OwnerRecord.load(other_file) != OwnerRecord(token=self.token):
            return True
        return not self.workspace.is_remote and Path(other_file.path).samefile(self.workspace.mlflow_owner_file.path)
