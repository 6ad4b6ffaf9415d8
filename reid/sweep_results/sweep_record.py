"""The record of a sweep's last launch. Status, tracking and reports read only this and the trial directories."""

import os
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from reid.errors import UserError, format_truncated_list
from reid.storage.hashing import compute_fingerprint
from reid.storage.records import Record
from reid.storage.workspace import Workspace
from reid.sweep_results.search_record import SearchRecord
from reid.utils.yaml_loader import load_yaml_file


class PlannedEvaluation(BaseModel):
    fingerprint: str
    protocol: str  # The split's fingerprint.
    labels: dict[str, Any]
    conditions: tuple[str, str] | None = None  # The keys of the query's and the gallery's weather condition.


class GridPointRecord(BaseModel):
    """One point of the grid. Several points can have the same trial."""

    trial: str
    axes: dict[str, Any]  # dataset, method, weather and seed, then any others.
    epochs: int
    evaluations: list[PlannedEvaluation]
    pause_at: int | None = None
    candidate: int | None = None  # In a search, the `index` of the point's candidate.


class SweepSource(BaseModel):
    """Identifies the file that launched a sweep, without storing an absolute path."""

    name: str  # For messages: the file's name and its parent directory's.
    path_keys: list[str]  # Fingerprints of the absolute path, and of the path relative to a local workspace.
    content_key: str | None = None

    @classmethod
    def from_path(cls, workspace: Workspace, path: Path | None) -> Self:
        """`path` is None for a sweep that was passed to the Python API as a mapping."""
        if path is None:
            return cls(name="a Python mapping", path_keys=["mapping"])
        path = path.resolve()
        paths = [str(path)] if workspace.is_remote else [str(path), os.path.relpath(path, workspace.path)]
        return cls(
            name=f"{path.parent.name}/{path.name}",
            path_keys=[compute_fingerprint(text) for text in paths],
            content_key=compute_fingerprint(path.read_bytes().hex()),
        )

    def is_same_file(self, other: "SweepSource") -> bool:
        return not set(self.path_keys).isdisjoint(other.path_keys)


class SweepRecord(Record):
    name: str
    cells: list[GridPointRecord]
    uses: list[str]  # The workspace paths that the trials read.
    kept: list[str] = []  # After a launch with --set: the paths of the last launch without it.
    added: list[str] = []  # The paths that only launches with --set have used.
    labels: dict[str, str] = {}  # Display labels, by variant name.
    source: SweepSource | None = None
    search: SearchRecord | None = None

    def get_used_paths(self, workspace: Workspace) -> set[str]:
        """Return the relative paths of this launch's trials and of their inputs."""
        trials_directory = workspace.get_relative_path(workspace.trials_directory)
        return {*self.uses, *(f"{trials_directory}/{cell.trial}" for cell in self.cells)}

    def get_label(self, method: str) -> str:
        """Return the text that tables show for the variant named `method`."""
        return self.labels.get(method, method)

    def save_to_workspace(self, workspace: Workspace) -> None:
        self.save(workspace.get_sweep_record_file(self.name))

    def group_by_trial(self) -> dict[str, GridPointRecord]:
        """Return each trial's first grid point, with the evaluations of all its grid points."""
        merged: dict[str, GridPointRecord] = {}
        for cell in self.cells:
            first = merged.setdefault(cell.trial, cell)
            if first is cell:
                continue
            if added := [evaluation for evaluation in cell.evaluations if evaluation not in first.evaluations]:
                merged[cell.trial] = first.model_copy(update={"evaluations": first.evaluations + added})
        return merged


def list_sweeps(workspace: Workspace) -> list[SweepRecord]:
    directories = [path for path in workspace.sweeps_directory.list_directory() if path.is_directory]
    records = (SweepRecord.load(workspace.get_sweep_record_file(directory.name)) for directory in directories)
    return [record for record in records if record]


def open_sweep(workspace: Workspace, name_or_file: str) -> SweepRecord:
    """Load the record of a launched sweep, given its name or its sweep file."""
    file = Path(name_or_file)
    name = file.name
    if file.is_file() and isinstance(content := load_yaml_file(file), dict):
        name = Path(str(content.get("name") or derive_sweep_name(file))).name
    record = SweepRecord.load(workspace.get_sweep_record_file(name))
    if record is None:
        names = format_truncated_list(path.name for path in workspace.sweeps_directory.list_directory()) or "none"
        raise UserError(f"No sweep named '{name}' has been launched in {workspace} (it has: {names}).")
    if file.is_file() and record.source:
        source = SweepSource.from_path(workspace, file)
        if not source.is_same_file(record.source) and source.content_key != record.source.content_key:
            raise UserError(
                f"The sweep '{name}' was launched from {record.source.name}, not from {file}. "
                f"Pass the name '{name}' to open it, or launch {file} under another `name`."
            )
    return record


def derive_sweep_name(file: Path) -> str:
    """Return the stem of `file`, with a hyphen for each run of characters that a name cannot have."""
    characters = (character if character.isalnum() or character in "_-." else " " for character in file.stem)
    return "-".join("".join(characters).split())
