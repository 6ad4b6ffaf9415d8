"""Save a sweep's record without replacing another study's, and without releasing trials that `--set` added."""

from reid.errors import UserError
from reid.storage.workspace import Workspace
from reid.sweep.config import Sweep
from reid.sweep_results.sweep_record import SweepRecord, SweepSource
from reid.utils.logging import get_logger

logger = get_logger(__name__)


class SweepRecordWriter:
    """Writes the records of one launch. Create it while holding the sweep's lock."""

    def __init__(self, workspace: Workspace, sweep: Sweep) -> None:
        self._workspace, self._sweep = workspace, sweep
        self._source = SweepSource.from_path(workspace, sweep.path)
        record_file = workspace.get_sweep_record_file(sweep.config.name)
        self._previous = None if sweep.replaces_record else SweepRecord.load(record_file)
        self._is_validated = False

    def validate(self, record: SweepRecord) -> None:
        """Raise `UserError` if the name belongs to another sweep file, whose results `record` would drop."""
        previous = self._previous
        if self._is_validated or previous is None:
            return
        is_same_source = previous.source is not None and previous.source.is_same_file(self._source)
        if is_same_source and self._sweep.path:
            return
        dropped_count = len({trial_id for trial_id, _ in _list_work(previous) - _list_work(record)})
        if _is_same_search(previous, record):
            dropped_count = 0
        if previous.source and not is_same_source and dropped_count:
            raise UserError(
                f"The sweep name '{record.name}' belongs to {previous.source.name}, which has results that "
                f"{self._source.name} does not include (trials affected: {dropped_count:,}). Give this sweep its own "
                "`name:`, or pass --set name=NAME. If it is the same study, pass --replace."
            )
        if previous.source and not is_same_source:
            logger.info(f"The sweep '{record.name}' moves from {previous.source.name} to {self._source.name}.")
        elif dropped_count and not self._sweep.is_overridden:
            # An edit and another study look alike for a mapping, and for a record that was stored without its source.
            logger.warning(f"{dropped_count:,} trials of the last launch of '{record.name}' leave the sweep.")
        self._is_validated = True

    def save(self, record: SweepRecord) -> SweepRecord:
        """Save `record` with its labels, its source and the paths that earlier launches retain, and return that."""
        self.validate(record)
        kept, added = self._get_retained_paths(record)
        completed = record.model_copy(
            update={"labels": self._sweep.labels, "source": self._source, "kept": sorted(kept), "added": sorted(added)}
        )
        completed.save_to_workspace(self._workspace)
        return completed

    def _get_retained_paths(self, record: SweepRecord) -> tuple[set[str], set[str]]:
        """Return the new `kept` and `added`. An edit of the file releases paths; `--set` never does."""
        file_paths: set[str] = set()
        added: set[str] = set()
        if previous := self._previous:
            previous_paths = previous.get_used_paths(self._workspace)
            file_paths = set(previous.kept) or previous_paths - set(previous.added)
            added = {*previous.added, *previous_paths} - file_paths
        paths = record.get_used_paths(self._workspace)
        if self._sweep.is_overridden:
            return file_paths, added | (paths - file_paths)
        return set(), added - paths


def _list_work(record: SweepRecord) -> set[tuple[str, str]]:
    """Return the pairs of trial id and evaluation fingerprint."""
    return {(cell.trial, evaluation.fingerprint) for cell in record.cells for evaluation in cell.evaluations}


def _is_same_search(previous: SweepRecord, record: SweepRecord) -> bool:
    """A search's grid points appear as it runs, so searches are compared by the keys of their proposals."""
    if not (previous.search and record.search):
        return False
    keys = {method.key for method in record.search.methods.values()}
    return all(method.key in keys for method in previous.search.methods.values())
