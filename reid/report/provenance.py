"""The last section of a report: settings, protocols, weather conditions and hardware."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from reid.data.dataset import Dataset, list_datasets
from reid.report.document import Cell, Table
from reid.report.grouping import NOT_TRAINED, SeedGroup, SweepResults
from reid.trial.store import TrialStore
from reid.utils.config import format_value
from reid.weather.names import CLEAN

MAX_EXPANDED_ROWS = 12
_TRAINING_SETTINGS = ("epochs", "lr", "weight_decay", "batch_identities", "batch_instances")
_MATCH_RULES = {
    "camera": "from another camera",
    "track": "from another track",
    "image": "any other image",
    "frame": "at least {min_frame_gap} frames away",
}
_DEPTH_SOURCES = {
    "-imported-": "imported images",
    "-dpt-": "DPT-Large, as published",
    "-ground-": "a ground plane, which is not the published protocol",
}


def build_provenance_tables(sweep: SweepResults) -> Iterator[Table]:
    builders = (_build_settings_table, _build_protocol_table, _build_weather_table, _build_hardware_table)
    return (table for build in builders if (table := build(sweep)).rows)


def count_duplicates(sweep: SweepResults, group: SeedGroup) -> int | None:
    """Return how many test images of the finished `group` are byte-identical to a training image of their dataset.

    A result that lacks the count takes it from the dataset. It is None if that is no longer in the workspace.
    """
    if (count := group.results[0].evaluation.protocol.get("overlap")) is not None:
        return count
    name = group.evaluation.labels["split"]
    for record in list_datasets(sweep.workspace):
        if name in record.splits and record.splits[name].fingerprint == group.evaluation.protocol:
            return Dataset.open(sweep.workspace, record.name).record.splits[name].overlap
    return None


def _build_table(title: str, header: list[str], rows: Iterable[Sequence[Any]], note: str = "") -> Table:
    distinct_rows = dict.fromkeys(tuple(Cell(format_value(value)) for value in row) for row in rows)
    is_collapsed = len(distinct_rows) > MAX_EXPANDED_ROWS
    return Table(title, header, list(map(list, distinct_rows)), len(header), note=note, is_collapsed=is_collapsed)


def _build_settings_table(sweep: SweepResults) -> Table:
    rows = []
    for label, trial_id in dict.fromkeys(
        (group.model_label, trial_id) for group in sweep.groups for trial_id in sorted(group.trial_ids)
    ):
        trial = sweep.trials.get(trial_id)
        if trial and trial.method == "onnx" and not trial.own_method:
            settings = {key: value for key, value in trial.recipe.items() if key not in _TRAINING_SETTINGS}
            rows.append([label, trial.method, "trained elsewhere", _format_mapping(settings)])
        elif trial:
            departures = {
                key: f"{format_value(values['used'])} (recipe: {format_value(values['published'])})"
                for key, values in trial.departures.items()
                if key not in ("depth", "illumination")  # The weather table has these.
            }
            unchanged = {key: value for key, value in trial.recipe.items() if key not in departures}
            code = f"{trial.method}.py" if trial.own_method else trial.method
            rows.append([label, code, _format_mapping(departures) or "none", _format_mapping(unchanged)])
    return _build_table("Settings", ["method", "code", "departures from the recipe", "other settings"], rows)


def _build_protocol_table(sweep: SweepResults) -> Table:
    rows = []
    for test_set in sweep.test_sets:
        if not test_set.finished_groups:
            continue
        evaluation = test_set.finished_groups[0].results[0].evaluation
        protocol, duplicate_count = evaluation.protocol, count_duplicates(sweep, test_set.finished_groups[0])
        vehicle_count, _, _, gallery_count = protocol["counts"]
        trained_groups = (group for group in test_set.finished_groups if group.train_weather != NOT_TRAINED)
        train_counts = {sweep.trials[group.results[0].trial_id].identities for group in trained_groups}
        counts = (vehicle_count, evaluation.scores.queries, evaluation.scores.unmatched, gallery_count)
        rows.append(
            [
                test_set.title,
                " or ".join(f"{count:,}" for count in sorted(train_counts)) or "none",
                *(f"{count:,}" for count in counts),
                protocol["draws"],
                "unknown" if duplicate_count is None else f"{duplicate_count:,}",
                _MATCH_RULES[protocol["rule"]].format_map(protocol),
            ]
        )
    header = ["test", "training vehicles", "test vehicles", "queries", "unmatched", "gallery", "draws", "duplicates"]
    note = "Duplicates are test images that are byte-identical to a training image of the same dataset."
    return _build_table("Protocols", [*header, "a match is"], rows, note)


def _build_weather_table(sweep: SweepResults) -> Table:
    conditions = []
    for group in sweep.groups:
        for result in group.results[:1]:
            labels = group.evaluation.labels
            if group.train_weather != NOT_TRAINED:
                conditions.append((group.train_weather, sweep.trials[result.trial_id].condition))
            conditions += zip(
                (labels["test_weather"], labels["gallery_weather"]), result.evaluation.conditions, strict=True
            )
    rows = []
    for name, key in conditions:
        depth = next((text for part, text in _DEPTH_SOURCES.items() if part in key), "")
        illumination = "" if not depth or "-imported-" in key else "LIME" if "-lime-" in key else "luminance"
        if key != CLEAN:
            rows.append([name, depth or "none needed", illumination, key])
    return _build_table("Weather", ["weather", "depth", "illumination", "stored as"], rows)


def _build_hardware_table(sweep: SweepResults) -> Table:
    trial_seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for trial_id in sweep.trials:
        if completion := TrialStore.from_id(sweep.workspace, trial_id).load_completion():
            versions = dict(completion.environment)
            key = (versions.pop("device", "unknown"), _format_mapping(versions))
            trial_seconds[key].append(sum(epoch.seconds for epoch in completion.history))
    rows = [
        [device, len(seconds), f"{sum(seconds) / 3600:,.2f}", versions]
        for (device, versions), seconds in trial_seconds.items()
    ]
    return _build_table("Hardware", ["device", "trials", "hours of training", "precision and versions"], rows)


def _format_mapping(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}: {format_value(value)}" for key, value in values.items())
