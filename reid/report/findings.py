"""The opening of a report: the best model in each weather, the clear differences and the worst weather."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean

from reid.errors import format_truncated_list
from reid.report.cells import CellFormatter, Spread, format_seed_count
from reid.report.document import Block, BulletList, Cell, Table
from reid.report.grouping import SeedGroup, TestSet
from reid.report.leaderboard import Leaderboard
from reid.weather.names import CLEAN

MAX_LISTED_NAMES = 3
MAX_LISTED_DIFFERENCES = 6

type GroupNamer = Callable[[SeedGroup], str]


def build_findings(test_set: TestSet, spread: Spread) -> Iterator[Block]:
    """Yield the findings on `test_set` as sentences and as a table. Every finished model takes part."""
    leaderboard = Leaderboard.from_series(test_set.model_series, test_set.columns, "mAP")
    if not leaderboard.rankings:
        yield BulletList(test_set.title, ["No evaluation has finished."])
        return
    series_counts = Counter(series.model_label for series in test_set.model_series)

    def format_name(group: SeedGroup) -> str:
        is_ambiguous = series_counts[group.model_label] > 1
        return f"{group.model_label} trained in {group.train_weather}" if is_ambiguous else group.model_label

    sentences = [
        *_describe_winners(leaderboard, format_name),
        *_describe_clear_differences(leaderboard, format_name),
        *_describe_worst_weather(test_set),
        _describe_seeds(test_set),
    ]
    yield BulletList(test_set.title, sentences)
    if any(len(groups) > 1 for groups in leaderboard.rankings.values()):
        yield _build_winner_table(test_set, leaderboard, format_name, spread)


def _describe_winners(leaderboard: Leaderboard, format_name: GroupNamer) -> Iterator[str]:
    columns_by_winner = defaultdict(list)
    for column, (best, *others) in leaderboard.rankings.items():
        if others:
            columns_by_winner[format_name(best)].append(column)
    for name, columns in sorted(columns_by_winner.items(), key=lambda item: -len(item[1])):
        is_everywhere = len(columns) == len(leaderboard.rankings) > 1
        weathers = f"all {len(columns)} test weathers" if is_everywhere else format_truncated_list(columns, 6)
        yield f"{name} has the highest mAP in {weathers}."


def _describe_clear_differences(leaderboard: Leaderboard, format_name: GroupNamer) -> Iterator[str]:
    difference_count = sum(len(groups) - 1 for groups in leaderboard.rankings.values())
    clear_count = len(leaderboard.clearly_worse)
    if difference_count and not clear_count:
        yield "No model is clearly below the best in any weather."
    elif clear_count > MAX_LISTED_DIFFERENCES:
        yield f"{clear_count:,} of the {difference_count:,} differences to the best model are clear."
    elif clear_count:
        for column, (best, *others) in leaderboard.rankings.items():
            worse = [group for group in others if group in leaderboard.clearly_worse]
            leads = [f"{format_name(group)} (by {best.mean_ap - group.mean_ap:.1f} points)" for group in worse]
            if leads:
                yield f"In {column}, {format_name(best)} is clearly ahead of {' and '.join(leads)}."
        if clear_count < difference_count:
            yield "No other difference to the best model is clear."


def _describe_worst_weather(test_set: TestSet) -> Iterator[str]:
    """Compare weathers over the series that finished all of them, so that every mean is over the same models."""
    columns = test_set.columns
    complete = [series for series in test_set.model_series if len(series.finished_groups) == len(columns)]
    unit = "models" if complete else "methods, each trained in that weather"
    complete = complete or [series for series in test_set.primary_series if len(series.finished_groups) == len(columns)]
    if len(columns) < 2 or not complete:
        return
    means = {column: fmean(series.groups[column].mean_ap for series in complete) for column in columns}
    worst = min(means, key=means.__getitem__)
    scope = f" on average over {len(complete)} {unit}" if len(complete) > 1 else ""
    reference = f", against {means[CLEAN]:.1f} on clean images" if worst != CLEAN and CLEAN in means else ""
    yield f"The worst weather is {worst}: mAP is {means[worst]:.1f}{scope}{reference}."


def _describe_seeds(test_set: TestSet) -> str:
    counts = [len(group.results) for group in test_set.finished_groups]
    if max(counts) == 1:
        return "Each score is from one seed, so no difference can be called clear."
    if min(counts) == max(counts):
        return f"Each score is the mean of {max(counts)} seeds."
    return f"Scores are means of {min(counts)} to {max(counts)} seeds; a difference needs two on each side to be clear."


def _build_winner_table(test_set: TestSet, leaderboard: Leaderboard, format_name: GroupNamer, spread: Spread) -> Table:
    formatter, rows = CellFormatter(spread), []
    for column, (best, *others) in leaderboard.rankings.items():
        worse = [format_name(group) for group in others if group in leaderboard.clearly_worse]
        if len(worse) == len(others) > MAX_LISTED_NAMES:
            worse = [f"all {len(others)} others"]
        elif len(worse) > MAX_LISTED_NAMES:
            worse = [f"{len(worse)} of {len(others)} others"]
        rows.append(
            [
                Cell(column),
                Cell(format_name(best)),
                Cell(", ".join(worse) or "none"),
                formatter.format_score(best.get_sample(), len(best.results)),
                Cell(f"{best.mean_ap - others[0].mean_ap:+.1f}" if others else ""),
                Cell(format_seed_count(len(best.results), best.planned_seed_count)),
            ]
        )
    return Table(
        f"Best in each weather: {test_set.title}",
        ["test weather", "highest mAP", "clearly ahead of", "mAP", "lead", "seeds"],
        rows,
        label_column_count=3,
        legend=formatter.legend,
        note="The lead is over the second model. Clear means p < 0.05 after Holm's correction over all pairs; ↓ marks "
        "those models in the tables below.",
    )
