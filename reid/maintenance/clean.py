"""Find the files in a workspace that no sweep uses."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

from reid.data.dataset import list_datasets
from reid.storage.paths import StoragePath
from reid.storage.workspace import Workspace
from reid.sweep_results.sweep_record import SweepRecord, list_sweeps
from reid.tracking.store import find_model_links
from reid.training.checkpoints import CheckpointManager
from reid.trial.store import TrialStore
from reid.utils.paths import is_utf8
from reid.view_parsing.source import read_parser_key

TOKEN_PATTERN = "[0-9a-f]{12}"
MIN_AGE_SECONDS = 3600  # A running import or launch has files that no record refers to yet.

type PathAndReason = tuple[StoragePath, str]


@dataclass(frozen=True)
class UnusedPath:
    path: StoragePath
    reason: str
    size: int


def find_unused_paths(workspace: Workspace, include_trained: bool = False) -> list[UnusedPath]:
    """Return what can be deleted. Only names that reid generates match, since users keep their own files here too.

    Args:
        workspace: The workspace to search.
        include_trained: Also return what only training can rebuild: trials and view parsers that no sweep uses, and
            the checkpoints of pruned trials.
    """
    if not workspace.is_initialized():
        return []
    sweeps = list_sweeps(workspace)
    used = {
        (workspace / path).path
        for sweep in sweeps
        for path in (*sweep.get_used_paths(workspace), *sweep.kept, *sweep.added)
    }
    trials = list(map(TrialStore, _list_matching(workspace.trials_directory, rf".+-s\d+-{TOKEN_PATTERN}")))
    idle_trials = [trial for trial in trials if not ((attempt := trial.load_latest_attempt()) and attempt.is_alive)]
    # A trial from `reid train` is in no sweep, so no record lists the files that it is reading.
    is_idle = len(idle_trials) == len(trials)

    unused = list(_find_trial_files(idle_trials, sweeps, used, include_trained))
    deleted_paths = {path.path for path, _ in unused}
    unused += _find_datasets(workspace, [trial for trial in trials if trial.root.path not in deleted_paths], used)
    if is_idle:
        unused += _find_derived_files(workspace, used, include_trained)
        scratch_paths = _list_matching(workspace.scratch_directory, TOKEN_PATTERN)
        unused += [(path, "left by a killed launch") for path in scratch_paths if _is_old(path)]
    unused += _find_partial_files(workspace, tuple(f"{path.path}/" for path, _ in unused))
    files = {path.path: path.list_files() for path, _ in unused}
    results = [UnusedPath(path, reason, sum(entry.size for entry in files[path.path])) for path, reason in unused]
    model_files = [
        entry.file for path in deleted_paths for entry in files[path] if entry.file.name.startswith("model.")
    ]
    # A hard link has no size of its own, but keeps the model's disk space in use.
    links = find_model_links(workspace, model_files) if model_files else []
    return results + [
        UnusedPath(StoragePath.from_uri(link), "MLflow's link to an unlisted trial's model", 0) for link in links
    ]


def _find_trial_files(
    trials: list[TrialStore], sweeps: list[SweepRecord], used: set[str], include_trained: bool
) -> Iterator[PathAndReason]:
    pruned_ids = _get_pruned_trial_ids(sweeps)
    for trial in trials:
        if include_trained and trial.root.path not in used:
            yield trial.root, "a trial that no sweep lists"
            continue
        if trial.marker.exists():
            reason = "a finished trial's checkpoint"
        elif include_trained and trial.root.name in pruned_ids:
            reason = "the checkpoint of a trial that a search pruned"
        else:
            continue
        yield from ((file, reason) for _, file in CheckpointManager(trial.list_attempts).list_files())


def _get_pruned_trial_ids(sweeps: list[SweepRecord]) -> set[str]:
    """Return the trials that every sweep has paused, and that no unfinished search can still promote."""
    paused_ids, needed_ids = set[str](), set[str]()
    for sweep in sweeps:
        can_promote = sweep.search is not None and not sweep.search.is_finished
        for cell in sweep.cells:
            (needed_ids if cell.pause_at is None or can_promote else paused_ids).add(cell.trial)
    return paused_ids - needed_ids


def _find_datasets(workspace: Workspace, trials: list[TrialStore], used: set[str]) -> Iterator[PathAndReason]:
    referenced = set(used)
    for record in list_datasets(workspace):
        names = (record.folder, *(copy.folder for copy in record.copies.values()))
        referenced |= {(workspace.datasets_directory / name).path for name in names}
    # A report shows the images on which a result was measured, also after an import has replaced the dataset.
    for result in (result for trial in trials for result in trial.load_all_results()):
        referenced |= {(workspace / index_path.rpartition("/")[0]).path for _, index_path in result.images}
    for directory in _list_matching(workspace.datasets_directory, rf".+\.{TOKEN_PATTERN}"):
        if directory.path not in referenced and _is_old(directory):
            yield directory, "images of a replaced dataset or an unfinished import"


def _find_derived_files(workspace: Workspace, used: set[str], include_trained: bool) -> Iterator[PathAndReason]:
    mask_prefixes = []  # A mask directory is named by its parser's key, which only the parser's file holds.
    for file in _list_matching(workspace.parsers_directory, rf"{TOKEN_PATTERN}\.safetensors"):
        if file.path in used:
            mask_prefixes.append(f"views-{read_parser_key(file)}-")
        elif include_trained:
            yield file, "a view parser that no sweep uses"
    for directory in workspace.derived_directory.list_directory():
        if directory.name.startswith(tuple(mask_prefixes)):
            continue
        shards = [file for file in _list_matching(directory, rf"{TOKEN_PATTERN}\.parquet") if file.path not in used]
        is_wholly_unused = shards and len(shards) == len(directory.list_directory())
        for path in [directory] if is_wholly_unused else shards:
            yield path, "weather, depth or masks that no sweep uses"


def _find_partial_files(workspace: Workspace, excluded_prefixes: tuple[str, ...]) -> Iterator[PathAndReason]:
    for file, _, modified_at in workspace.list_files():
        is_partial = re.fullmatch(rf"\.{TOKEN_PATTERN}\.partial", file.name) and is_utf8(file.path)
        if is_partial and not file.path.startswith(excluded_prefixes) and time.time() - modified_at > MIN_AGE_SECONDS:
            yield file, "an interrupted write"


def _list_matching(directory: StoragePath, pattern: str) -> list[StoragePath]:
    children = directory.list_directory() if directory.is_directory else []
    return [path for path in children if re.fullmatch(pattern, path.name)]


def _is_old(path: StoragePath) -> bool:
    return all(time.time() - entry.modified_at > MIN_AGE_SECONDS for entry in path.list_files())
