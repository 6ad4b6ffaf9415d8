"""The sections of a report on a hyperparameter search."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from reid.report.document import Block, BulletList, Cell, Picture, Section, Table
from reid.report.plotting import (
    Legend,
    create_panels,
    export_figure,
    get_line_style,
    set_category_ticks,
    use_report_style,
)
from reid.sweep_results.search_record import CandidateRecord, SearchRecord
from reid.utils.config import format_value

MIN_CANDIDATES_FOR_IMPORTANCE = 4
MAX_EXPANDED_ROWS = 30

type SearchSpace = dict[str, dict[str, Any]]


def build_search_findings(search: SearchRecord, labels: dict[str, str]) -> BulletList:
    """Summarize the best candidate of each method. `labels` has the display label of each variant name."""
    sentences = []
    for method in search.methods:
        candidates = search.rank_candidates(method)
        if not candidates or not candidates[0].scores or candidates[0].scores[-1] is None:
            sentences.append(f"{labels[method]}: no candidate has a score.")
            continue
        best, states = candidates[0], Counter(candidate.state for candidate in candidates)
        settings = ", ".join(f"{key}={format_value(value)}" for key, value in best.settings.items())
        sentences.append(
            f"{labels[method]}: the best of {len(candidates):,} candidates is {settings}, with {best.scores[-1]:.1f} "
            f"at rung {len(best.scores)} of {search.rung_count} "
            f"({', '.join(f'{count:,} {state}' for state, count in states.items())})."
        )
    note = (
        f"The score is the {search.objective} validation mAP over the test weathers. The best was selected by it, so "
        "it is optimistic: the confirmation sweep measures the settings on fresh seeds and the test split."
    )
    return BulletList("Search" if search.is_finished else "Search, unfinished", sentences, note)


def build_search_sections(search: SearchRecord, labels: dict[str, str]) -> Iterator[Section]:
    """Yield a section for each method that has a candidate."""
    for method, method_record in search.methods.items():
        if not (candidates := search.rank_candidates(method)):
            continue
        blocks: list[Block] = []
        if any(score is not None for candidate in candidates for score in candidate.scores):
            with use_report_style():
                blocks += [_plot_progress(search, candidates), _plot_settings(search, candidates, method_record.space)]
                if importances := compute_importances(candidates, method_record.space):
                    blocks.append(_plot_importances(importances))
        yield Section(f"Search for {labels[method]}", [*blocks, _build_candidate_table(search, candidates)])


def compute_importances(candidates: list[CandidateRecord], space: SearchSpace) -> dict[str, float]:
    """Return each setting's fraction of the importance, largest first, or nothing if it cannot be estimated.

    It uses first-rung scores, because only those are known for every candidate.
    """
    scored = _list_scores(candidates, 0)
    if len(scored) < MIN_CANDIDATES_FOR_IMPORTANCE or len({score for _, score in scored}) < 2:
        return {}
    from sklearn.ensemble import ExtraTreesRegressor

    features = []  # Of shape (candidates, columns) for each setting. A choice is one-hot encoded.
    for key, bounds in space.items():
        positions = np.array([_get_position(candidate, key, bounds) for candidate, _ in scored])
        if "choice" in bounds:
            features.append(np.eye(len(bounds["choice"]))[positions.astype(int)])
        else:
            features.append((np.log(positions) if _is_log(bounds) else positions)[:, None])
    forest = ExtraTreesRegressor(random_state=0).fit(np.hstack(features), [score for _, score in scored])
    offsets = np.cumsum([0, *(columns.shape[1] for columns in features[:-1])])
    importances = zip(space, np.add.reduceat(forest.feature_importances_, offsets).tolist(), strict=True)
    return dict(sorted(importances, key=lambda item: -item[1]))


def _plot_progress(search: SearchRecord, candidates: list[CandidateRecord]) -> Picture:
    start = min(rung.started_at for candidate in search.candidates for rung in candidate.rungs)
    end = max(rung.finished_at or start for candidate in candidates for rung in candidate.rungs)
    unit, unit_seconds = ("hours", 3600) if end - start > 2 * 3600 else ("minutes", 60)
    figure, (panel,) = create_panels([""], _build_rung_legend(search))
    for rung_index in range(search.rung_count):
        points = [
            (candidate.rungs[rung_index].finished_at, score)
            for candidate, score in _list_scores(candidates, rung_index)
        ]
        if points:
            times, scores = np.array(sorted(points)).T
            style, best_scores = get_line_style(rung_index), np.maximum.accumulate(scores)
            panel.plot((times - start) / unit_seconds, scores, ls="", alpha=0.6, **style)
            step_times = (np.append(times, end) - start) / unit_seconds
            panel.step(step_times, np.append(best_scores, best_scores[-1]), where="post", color=style["color"])
    panel.set(xlabel=f"{unit} since the search started", ylabel="score")
    panel.set_xlim(left=0)
    panel.grid(axis="y", alpha=0.25)
    return export_figure(
        "Best score over time", figure, "A point is a candidate; a line is the best so far at its rung."
    )


def _plot_settings(search: SearchRecord, candidates: list[CandidateRecord], space: SearchSpace) -> Picture:
    figure, panels = create_panels([""] * len(space), _build_rung_legend(search), sharey=True)
    for panel, (key, bounds) in zip(panels, space.items(), strict=True):
        for rung_index in range(search.rung_count):
            scored = _list_scores(candidates, rung_index)
            positions = [_get_position(candidate, key, bounds) for candidate, _ in scored]
            panel.plot(positions, [score for _, score in scored], ls="", **get_line_style(rung_index))
        _configure_setting_axis(panel, key, bounds, width_characters=90 // min(3, len(space)))
    panels[0].set_ylabel("score")
    return export_figure("Each setting against the score", figure, "Failed candidates have no point.")


def _configure_setting_axis(panel: Axes, key: str, bounds: dict[str, Any], width_characters: int) -> None:
    panel.set_xlabel(key)
    panel.grid(axis="y", alpha=0.25)
    if "choice" in bounds:
        set_category_ticks(panel, [format_value(value) for value in bounds["choice"]], width_characters)
        panel.set_xlim(-0.5, len(bounds["choice"]) - 0.5)
    elif _is_log(bounds):
        # The default labels of a logarithmic axis are math text, which the report's style turns off.
        low, high = next(values for kind, values in bounds.items() if "log" in kind)
        ticks = np.geomspace(low, high, 3)
        panel.set_xscale("log")
        panel.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
        panel.minorticks_off()


def _plot_importances(importances: dict[str, float]) -> Picture:
    figure, (panel,) = create_panels([""], panel_height=0.8 + 0.3 * len(importances))
    bars = panel.barh(
        list(importances), [100 * value for value in importances.values()], color=get_line_style(0)["color"]
    )
    panel.bar_label(bars, fmt="%.0f%%", padding=3)
    panel.set(xlabel="importance, %", xlim=(0, 110), xticks=range(0, 101, 20))
    panel.invert_yaxis()
    note = "Each setting's part of the variance in first-rung scores, from a tree ensemble. Rough with few candidates."
    return export_figure("Parameter importance", figure, note)


def _build_candidate_table(search: SearchRecord, candidates: list[CandidateRecord]) -> Table:
    keys, rows = list(candidates[0].settings), []
    for candidate in candidates:
        labels = [str(candidate.index), *(format_value(candidate.settings[key]) for key in keys), candidate.state]
        scores = ["failed" if score is None else f"{score:.1f}" for score in candidate.scores]
        rows.append([Cell(text) for text in (*labels, *scores, *[""] * (search.rung_count - len(scores)))])
    header = ["candidate", *keys, "state", *(f"rung {rung}" for rung in range(1, search.rung_count + 1))]
    return Table("Candidates, best first", header, rows, len(keys) + 2, is_collapsed=len(rows) > MAX_EXPANDED_ROWS)


def _list_scores(candidates: list[CandidateRecord], rung_index: int) -> list[tuple[CandidateRecord, float]]:
    """Return the candidates that have a score at `rung_index`, each with that score."""
    reached = (candidate for candidate in candidates if rung_index < len(candidate.rungs))
    return [(candidate, score) for candidate in reached if (score := candidate.rungs[rung_index].score) is not None]


def _build_rung_legend(search: SearchRecord) -> Legend:
    return [(f"rung {index + 1}", Line2D([], [], ls="", **get_line_style(index))) for index in range(search.rung_count)]


def _get_position(candidate: CandidateRecord, key: str, bounds: dict[str, Any]) -> float:
    """Return the value of the setting `key`, or its index if it is a choice."""
    value = candidate.settings[key]
    return bounds["choice"].index(value) if "choice" in bounds else value


def _is_log(bounds: dict[str, Any]) -> bool:
    return any("log" in kind for kind in bounds)
