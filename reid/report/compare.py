"""Paired tests between two variants of a sweep."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, product

from reid.errors import UserError, format_truncated_list, format_unknown_name
from reid.evaluation.metrics import METRICS
from reid.report.attributes import partition_test_sets
from reid.report.grouping import PER_WEATHER, SeedGroup, SweepResults
from reid.report.statistics import SIGNIFICANCE_LEVEL, Estimate, ScoreSample, apply_holm_correction
from reid.sweep_results.table import Row
from reid.utils.config import format_value
from reid.utils.yaml_loader import parse_yaml

MEAN = "mean"
DIFFERENCE_BOUNDS = (-100.0, 100.0)

type GroupPair = tuple[SeedGroup, SeedGroup]


def compare_variants(
    sweep: SweepResults,
    first: str,
    second: str,
    metric: str = "mAP",
    weathers: Sequence[str] = (),
    attribute: str | None = None,
) -> list[Row]:
    """Test `first` against `second` wherever both were evaluated on the same images under the same protocol.

    Args:
        sweep: The results to compare.
        first: A selector such as `adasp`, `lr=1e-3` or `adasp,weather=fog`.
        second: Another selector, which shares no trial with `first`.
        metric: One of METRICS.
        weathers: The test weathers to use. By default, all.
        attribute: A dataset column. If given, each test is repeated for the queries with each of its values.

    Returns:
        A row for each test, and one for the mean where the same models share several test weathers.
    """
    if metric not in METRICS:
        raise UserError(format_unknown_name("metric", metric, METRICS))
    if not sweep.groups:
        raise UserError(f"The search '{sweep.record.name}' has trained no settings to the end yet. See `reid status`.")
    known_weathers = dict.fromkeys(name for group in sweep.groups for name in (group.test_weather, group.column))
    if unknown := [weather for weather in weathers if weather not in known_weathers]:
        raise UserError(format_unknown_name("test weather", unknown[0], known_weathers))
    sides = [_select_groups(sweep.groups, selector) for selector in (first, second)]
    if not set(sides[0]).isdisjoint(sides[1]):
        raise UserError(f"'{first}' and '{second}' have trials in common. Compare two different methods or settings.")
    paired_axes = sorted(_find_varying_axes(sides[0]) & _find_varying_axes(sides[1]))
    partitions = partition_test_sets(sweep, attribute) if attribute else None

    rows, estimates = [], []
    for test_set in sweep.test_sets:
        eligible = {
            group
            for group in test_set.finished_groups
            if not weathers or group.test_weather in weathers or group.column in weathers
        }
        pairs = _pair_groups([[group for group in side if group in eligible] for side in sides], paired_axes)
        if not pairs:
            continue
        subsets = [pairs[0][0].queries.whole] if partitions is None else partitions.get(test_set.title, [])
        samples = {group: group.build_subset_samples(subsets, [metric])[metric] for group in set(chain(*pairs))}
        for members, (index, subset) in product(_list_tests(pairs), enumerate(subsets)):
            row, estimate = _compare_groups(members, {group: samples[group][index] for group in chain(*members)})
            if attribute:
                row |= {"value": subset.name, "queries": subset.query_count, "vehicles": subset.vehicle_count}
            rows.append({"test": test_set.title} | row)
            estimates.append(estimate)
    if not rows:
        raise UserError(_explain_no_common_test(first, second, sides))
    p_values = apply_holm_correction([estimate.p_value for estimate in estimates])
    return [
        row | _describe_difference(estimate, p_value, first, second)
        for row, estimate, p_value in zip(rows, estimates, p_values, strict=True)
    ]


def _select_groups(groups: list[SeedGroup], selector: str) -> list[SeedGroup]:
    known_axes = dict.fromkeys(key for group in groups for key in group.axes)
    terms = selector
    # A label can contain commas and equals signs, so it is matched before the selector is split into terms.
    if labels := {group.variant_label for group in groups if f"{selector},".startswith(f"{group.variant_label},")}:
        label = max(labels, key=len)
        named = [group for group in groups if group.axes["method"] == label]  # A name takes precedence over a label.
        groups = named or [group for group in groups if group.variant_label == label]
        if selector == label:
            return groups
        terms = selector.removeprefix(f"{label},")
    for term in re.split(r",(?![^\[]*\])", terms):
        key, _, text = (part.strip() for part in term.rpartition("="))
        key = {"": "method", "weather": "train_weather"}.get(key, key)
        if key not in known_axes:
            raise UserError(format_unknown_name("axis", key, known_axes))
        value = parse_yaml(text, term)
        candidates = [group for group in groups if key in group.axes]
        groups = [group for group in candidates if format_value(group.axes[key]) == text or group.axes[key] == value]
        if not groups:
            values = format_truncated_list(dict.fromkeys(format_value(group.axes[key]) for group in candidates))
            reason = f"its {key} is one of {values}" if values else f"{key} is an axis of other variants only"
            raise UserError(f"The sweep has no trial for '{selector}': {reason}.")
    return groups


def _find_varying_axes(groups: Sequence[SeedGroup]) -> set[str]:
    keys = {key for group in groups for key in group.axes}
    return {key for key in keys if len({format_value(group.axes.get(key)) for group in groups}) > 1}


def _pair_groups(sides: list[list[SeedGroup]], paired_axes: Sequence[str]) -> list[GroupPair]:
    """Pair the groups of the two `sides` that have the same column and the same values of `paired_axes`."""
    first, second = indexed = [defaultdict[str, list[SeedGroup]](list) for _ in sides]
    for side, groups_by_key in zip(sides, indexed, strict=True):
        for group in side:
            groups_by_key[format_value([group.column, *map(group.axes.get, paired_axes)])].append(group)
    return [pair for key, groups in first.items() for pair in product(groups, second[key])]


def _list_tests(pairs: list[GroupPair]) -> Iterator[list[GroupPair]]:
    """Yield each pair alone, and the pairs of the same two models together if they have the same seeds.

    In the joint tests, either side may also stand for one model per weather, each tested in its training weather.
    """
    for per_weather_sides in product((False, True), repeat=2):
        pairs_by_models = defaultdict(list)
        for pair in pairs:
            sides = list(zip(pair, per_weather_sides, strict=True))
            if all(group.is_in_training_weather for group, is_per_weather in sides if is_per_weather):
                models = [
                    group.axes | {"train_weather": None} if is_per_weather else group.axes
                    for group, is_per_weather in sides
                ]
                pairs_by_models[format_value(models)].append(pair)
        for members in pairs_by_models.values():
            if not any(per_weather_sides):
                yield from ([pair] for pair in members)
            if len(members) > 1 and len({(tuple(a.seeds), tuple(b.seeds)) for a, b in members}) == 1:
                yield members


def _compare_groups(pairs: list[GroupPair], group_samples: dict[SeedGroup, ScoreSample]) -> tuple[Row, Estimate]:
    columns = [first.column for first, _ in pairs]
    row: Row = {"test_weather": MEAN if len(columns) > 1 else columns[0], "over": columns}
    samples = []
    for name, groups in zip("ab", zip(*pairs, strict=True), strict=True):
        samples.append(ScoreSample.average_samples([group_samples[group] for group in groups]))
        train_weather, *others = {group.train_weather for group in groups}
        row[name] = {
            "axes": groups[0].axes | {"train_weather": PER_WEATHER if others else train_weather},
            "label": groups[0].variant_label,
            "score": samples[-1].estimate.value,
            "seeds": samples[-1].seed_count,
            "planned_seeds": groups[0].planned_seed_count,
        }
    return row, samples[0].estimate_difference(samples[1])


def _describe_difference(estimate: Estimate, p_value: float, first: str, second: str) -> Row:
    leader, is_clear = first if estimate.value > 0 else second, p_value < SIGNIFICANCE_LEVEL
    if estimate.includes_seed_variance:
        verdict = f"{leader} is better" if is_clear else "no clear difference"
    else:
        verdict = (f"{leader} led in these runs" if is_clear else "no clear difference") + "; seed noise is unknown"
    interval = estimate.get_interval(DIFFERENCE_BOUNDS)
    return {"difference": estimate.value, "interval": interval and list(interval), "p": p_value, "verdict": verdict}


def _explain_no_common_test(first: str, second: str, sides: list[list[SeedGroup]]) -> str:
    message = f"'{first}' and '{second}' have no finished test in common, on one training dataset."
    columns = [{group.test_weather: group.column for group in side} for side in sides]
    for weather, column in columns[0].items():
        if columns[1].get(weather, column) != column:
            return (
                f"{message} They were tested on different images: {column} and {columns[1][weather]}. Add a weather "
                "that is the same for both, such as clean, to `evaluate.weather`."
            )
    return (
        f"{message} `reid status` shows what is unfinished, and `evaluate.weather` has all models scored in the same "
        "weathers."
    )
