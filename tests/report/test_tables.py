import re
import shutil

import numpy as np
import pytest
from scipy import stats

from reid.report.breakdowns import build_brightness_table
from reid.report.findings import build_findings
from reid.report.published import get_published_score
from reid.report.summary import build_summary_tables
from reid.report.tables import build_paper_table, build_robustness_tables, build_score_tables, build_true_accept_tables
from tests.report.fabricated import (
    fabricate_sweep,
    fabricate_trial,
    plan_evaluation,
    plan_trial,
    read_query_tables,
    save_record,
)

METHODS = {"baseline": 60, "adasp": 79.9, "ours": 80}
WEATHERS = {"clean": 0, "fog": 10, "rain": 30}


def get_seed_scores(workspace, method, train_weather, test_weather):
    """Return the average precision in percent, with shape (seeds, queries)."""
    tables = read_query_tables(workspace, method, train_weather, test_weather)
    return 100 * np.array([table["average_precision"] for table in tables])


def find_row(table, *labels):
    (row,) = [row for row in table.rows if tuple(cell.text for cell in row[: len(labels)]) == labels]
    return row[len(labels) :]


def test_score_table_marks_best_worse_and_missing(workspace_root, workspace, load_results):
    fabricate_sweep(workspace_root, METHODS | {"ours": 90}, {"clean": 0, "rain": 30}, train_weathers=("clean", "rain"))
    for pattern in ("*-adasp-rain-*", "*-baseline-rain-s[12]-*"):
        for trial in workspace.glob(f"trials/{pattern}"):
            shutil.rmtree(trial)
    sweep = load_results()
    table = next(build_score_tables(sweep, sweep.test_sets[0], "interval"))
    assert table.header[2:] == ["clean", "rain"]
    assert [(row[2].style, "↓" in row[2].detail) for row in table.rows] == [
        ("", True),
        ("second", True),
        ("best", False),
    ]
    assert table.rows[0][3].detail.endswith("† (1 of 3 seeds)")
    assert table.rows[1][3].text == "missing"


def test_score_table_keeps_test_weathers_that_no_model_was_trained_in(workspace_root, load_results):
    fabricate_sweep(workspace_root, {"adasp": 80}, WEATHERS, seeds=1, train_weathers=("clean", "rain"))
    sweep = load_results()
    (table,) = build_score_tables(sweep, sweep.test_sets[0], "interval")
    assert (table.header[2:], [row[1].text for row in table.rows]) == (list(WEATHERS), ["clean", "rain"])


def test_paper_table_shows_labels_and_defines_spread(workspace_root, workspace, load_results):
    fabricate_sweep(workspace_root, METHODS, WEATHERS, train_weathers=WEATHERS, labels={"ours": "Ours (w/ bank)"})
    (test_set,) = load_results().test_sets
    table = build_paper_table(test_set, "std")
    assert (table.header, table.column_groups) == (["method", *["mAP", "Rank-1"] * 3], list(WEATHERS))
    scores = get_seed_scores(workspace, "ours", "fog", "fog").mean(1)
    hits = [
        np.equal(table["first_rank"], 1).mean() * 100 for table in read_query_tables(workspace, "ours", "fog", "fog")
    ]
    assert [cell[:2] for cell in find_row(table, "Ours (w/ bank)")[2:4]] == [
        (f"{np.mean(values):.1f}", f"± {stats.tstd(values):.1f}") for values in (scores, hits)
    ]
    assert "means over 3 seeds. ± is the standard deviation over seeds" in table.caption
    assert "± is the 95% confidence interval" in build_paper_table(test_set, "interval").caption


def test_score_table_keeps_intervals_within_percent_range(workspace_root, load_results):
    points = [plan_trial(method, [plan_evaluation("clean")], seed=seed) for method in "ab" for seed in (0, 1)]
    for point, score in zip(points, (5, 25, 99, 80), strict=True):
        fabricate_trial(workspace_root, point, [score])
    save_record(workspace_root, points)
    sweep = load_results()
    for *_, cell in next(build_score_tables(sweep, sweep.test_sets[0], "interval")).rows:
        above, below = map(float, re.match(r"\+(.+)/-(\S+)", cell.detail).groups())
        assert (float(cell.text) - below, float(cell.text) + above) == pytest.approx((0, 100), abs=0.11)


def test_robustness_table_has_intervals_and_counts_seeds(workspace_root, workspace, load_results):
    record = fabricate_sweep(workspace_root, METHODS, WEATHERS)
    clean, fog, rain = (get_seed_scores(workspace, "baseline", "clean", weather)[:2] for weather in WEATHERS)
    (result,) = workspace.glob(
        f"trials/*-baseline-clean-s2-*/attempts/*/*/{record.cells[0].evaluations[1].fingerprint}.json"
    )
    result.unlink()
    (table,) = build_robustness_tables(load_results().test_sets[0], "interval")
    seeds, *cells = find_row(table, "baseline", "clean")
    mean = (fog + rain) / 2
    assert (seeds.text, find_row(table, "ours", "clean")[0].text) == ("2 of 3", "3")
    expected = [f"{clean.mean():.1f}", f"{mean.mean():.1f}", f"{mean.mean() / clean.mean():.2f}", f"{rain.mean():.1f}"]
    assert [cell.text for cell in cells] == expected
    vehicle_means = mean.mean(0).reshape(4, 40).mean(0)
    margin = np.hypot(
        stats.t.ppf(0.975, 39) * stats.sem(vehicle_means), stats.t.ppf(0.975, 1) * stats.sem(mean.mean(1))
    )
    assert cells[1].detail == f"± {margin:.1f}"
    assert re.fullmatch(r"± \d\.\d\d", cells[2].detail)
    assert cells[3].detail.endswith("in rain")


def test_true_accept_table_shows_stored_rates_by_weather(workspace_root, workspace, load_results):
    fabricate_sweep(workspace_root, METHODS, WEATHERS)
    (table,) = build_true_accept_tables(load_results().test_sets[0], "interval")
    expected = [f"{0.9 * get_seed_scores(workspace, 'adasp', 'clean', weather).mean():.1f}" for weather in WEATHERS]
    assert table.title == "True-accept rate at 1% false accepts"
    assert [cell.text for cell in find_row(table, "adasp", "clean")] == expected


def test_brightness_table_attributes_drop_to_night_queries(workspace_root, workspace, load_results):
    fabricate_sweep(workspace_root, {"baseline": 60}, WEATHERS)
    clean, rain = (get_seed_scores(workspace, "baseline", "clean", weather).mean(0) for weather in ("clean", "rain"))
    is_night = np.arange(len(rain)) % 4 == 0
    table = build_brightness_table(load_results().test_sets[0])
    night_score, *_, drop, night_drop = (float(cell.text) for cell in find_row(table, "baseline", "clean", "rain"))
    expected = [rain[is_night].mean(), (clean - rain).mean(), ((clean - rain) * is_night).mean()]
    assert [night_score, drop, night_drop] == pytest.approx(expected, abs=0.051)


def test_findings_name_best_clear_differences_and_worst_weather(workspace_root, load_results):
    points = []
    for method, scores in {"baseline": [60, 60, 60], "adasp": [70, 79, 85], "ours": [80, 80, 80]}.items():
        for seed, score in enumerate(scores):
            points.append(plan_trial(method, map(plan_evaluation, WEATHERS), seed=seed))
            fabricate_trial(workspace_root, points[-1], [score - drop for drop in WEATHERS.values()])
    save_record(workspace_root, points, labels={"ours": "Ours"})
    findings, table = build_findings(load_results().test_sets[0], "interval")
    winner, *differences, remainder, worst, seeds = findings.sentences
    assert winner == "Ours has the highest mAP in all 3 test weathers."
    for weather, sentence in zip(WEATHERS, differences, strict=True):
        assert re.fullmatch(rf"In {weather}, Ours is clearly ahead of baseline \(by (19|20)\.\d points\)\.", sentence)
    assert remainder == "No other difference to the best model is clear."
    assert worst.startswith("The worst weather is rain: mAP is 42.")
    assert seeds == "Each score is the mean of 3 seeds."
    assert [[row[index].text for index in (0, 1, 2, 5)] for row in table.rows] == [
        [weather, "Ours", "baseline", "3"] for weather in WEATHERS
    ]


def test_findings_call_nothing_clear_with_one_seed(workspace_root, load_results):
    fabricate_sweep(workspace_root, METHODS, WEATHERS, seeds=1)
    findings, table = build_findings(load_results().test_sets[0], "interval")
    assert "one seed" in findings.sentences[-1]
    assert {row[2].text for row in table.rows} == {"none"}


def test_tables_show_variant_axes_and_count_shared_trial_once(workspace_root, load_results):
    evaluations = [plan_evaluation("clean"), plan_evaluation("glare:4")]
    points = [
        plan_trial(method, evaluations, seed=seed, bank_weight=weight)
        for method, weight in (("adasp", None), ("ours", 0), ("ours", 0.5), ("given", None))
        for seed in (0, 1)
    ]
    points[-1] = points[-1].model_copy(update={"trial": points[-2].trial})
    for point in points[:-1]:
        fabricate_trial(workspace_root, point, [70, 50])
    record = save_record(workspace_root, points, labels={"ours": "Ours"})
    (summary,) = build_summary_tables(workspace_root, record)
    assert summary.header == ["method", "bank_weight", "trained in", "clean", "glare:4"]
    assert [row[:2] for row in summary.text_rows] == [["adasp", ""], ["Ours", "0"], ["Ours", "0.5"], ["given", ""]]
    assert summary.rows[-1][-1].detail == "(n = 1)"
    sweep = load_results()
    table = next(build_score_tables(sweep, sweep.test_sets[0], "interval"))
    assert [row[0].text for row in table.rows] == ["adasp", "Ours bank_weight=0", "Ours bank_weight=0.5", "given"]
    assert ["†" in row[2].detail for row in table.rows] == [False, False, False, True]


def test_published_score_requires_same_data_and_recipe(workspace_root, load_results):
    fabricate_sweep(workspace_root, {"adasp": 90}, {"clean": 0}, seeds=1)
    sweep = load_results()
    (group,) = sweep.groups
    (result,) = group.results
    group.evaluation.labels["split"] = "small"

    def get_score(benchmark, departures):
        group.results[0] = result._replace(evaluation=result.evaluation.model_copy(update={"benchmark": benchmark}))
        changes = {"method": "adasp", "departures": departures}
        sweep.trials[result.trial_id] = sweep.trials[result.trial_id].model_copy(update=changes)
        return get_published_score(sweep, group, "mAP")

    assert [get_score("vru", {}), get_score(None, {}), get_score("vru", {"epochs": {}})] == [99.1, None, None]
