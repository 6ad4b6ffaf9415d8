"""Write NAME-best.yaml: the sweep that scores a search's best settings on data that the search never saw."""

import os
from collections.abc import Collection, Mapping
from itertools import count
from typing import Any

from reid.storage.hashing import compute_fingerprint
from reid.storage.paths import StoragePath
from reid.storage.workspace import Workspace
from reid.sweep.config import Sweep
from reid.sweep.file_paths import map_file_paths
from reid.sweep_results.sweep_record import SweepRecord
from reid.utils.config import MAX_NAME_LENGTH
from reid.utils.yaml_loader import format_yaml

_SEARCH_ONLY_SETTINGS = ("validation", "seed")


def write_confirmation_sweep(workspace: Workspace, sweep: Sweep, record: SweepRecord) -> StoragePath | None:
    """Write the sweep file for the finished search in `record`, and return it. Returns None if every candidate failed.

    No file is ever overwritten. If one was already written for the same result, it is returned with any edits. A
    different result goes to NAME-best-2.yaml, and so on.
    """
    content = _build_content(sweep, record)
    if content is None:
        return None
    # `reid sweep` reads only local files.
    directory = StoragePath.from_uri(".") if workspace.is_remote else workspace.get_sweep_directory(record.name)
    # A symlinked file keeps its own name, since results name a method or a weather after its file.
    content = map_file_paths(
        content, sweep.base_directory, lambda path: os.path.relpath(path.parent.resolve() / path.name, directory.path)
    )
    fingerprint = compute_fingerprint(_drop_keys(content, ("resources",)))
    header = f"# The best settings of the search '{record.name}' (result {fingerprint}).\n"
    for number in count(1):
        suffix = "-best" if number == 1 else f"-best-{number}"
        name = record.name[: MAX_NAME_LENGTH - len(suffix)] + suffix
        file = directory / f"{name}.yaml"
        if not file.exists():
            file.write_bytes((header + format_yaml({"name": name} | content)).encode())
            break
        if header.strip().encode() in file.read_bytes():
            break
    return file


def _build_content(sweep: Sweep, record: SweepRecord) -> dict[str, Any] | None:
    assert record.search and sweep.config.search
    best_settings = {}
    for name in record.search.methods:
        best = record.search.rank_candidates(name)[0]
        if best.scores[-1] is not None:
            best_settings[name] = best.settings
    if not best_settings:
        return None

    content = sweep.config.model_dump(mode="json", exclude_unset=True, exclude={"name", "search"})
    shared = _drop_keys(content.get("set", {}), ("method", *_SEARCH_ONLY_SETTINGS))
    if len(sweep.variants) == 1:
        ((name, settings),) = best_settings.items()
        shared, best_settings = shared | settings, {name: {}}
    methods = [_build_variant(sweep, name, settings) for name, settings in best_settings.items()]
    first_seed = max(cell.axes["seed"] for cell in record.cells) + 1
    seeds = list(range(first_seed, first_seed + sweep.config.search.confirm_seeds))
    grid = _drop_keys(content.get("grid", {}), _SEARCH_ONLY_SETTINGS) | {"method": methods, "seed": seeds}

    evaluate = _drop_keys(content.get("evaluate", {}), ("every", "splits")) | {"validation": False}
    validation_splits = {evaluation.labels["split"] for cell in record.cells for evaluation in cell.evaluations}
    if splits := [split for split in sweep.config.evaluate.splits if split not in validation_splits]:
        evaluate["splits"] = splits
    return content | {"grid": grid, "set": shared, "evaluate": evaluate}


def _build_variant(sweep: Sweep, name: str, best_settings: Mapping[str, Any]) -> dict[str, Any] | str:
    variant, _ = sweep.variants[name]
    entry = variant.model_dump(mode="json", exclude={"space"}) | {
        "set": _drop_keys(variant.set, _SEARCH_ONLY_SETTINGS) | dict(best_settings),
        "grid": _drop_keys(variant.grid, _SEARCH_ONLY_SETTINGS),
    }
    entry = {key: value for key, value in entry.items() if value}
    return name if entry == {"name": name, "method": name} else entry


def _drop_keys(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
