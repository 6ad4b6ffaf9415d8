import shutil

import numpy as np
import pytest
from scipy import stats

from reid.report.summary import build_summary_tables
from reid.report.tables import build_score_tables
from tests.helpers import run_cli
from tests.report.fabricated import (
    fabricate_sweep,
    fabricate_trial,
    plan_evaluation,
    plan_trial,
    read_query_tables,
    save_record,
)

WEATHERS = {"clean": 0, "rain": 20}


@pytest.fixture
def study(workspace_root):
    methods, labels = {"baseline": 60, "adasp": 70}, {"adasp": "AdaSP, tuned"}
    return fabricate_sweep(workspace_root, methods, WEATHERS, train_weathers=WEATHERS, labels=labels)


def test_compare_pairs_on_vehicles_and_includes_seed_variance(study, workspace):
    rows = run_cli("compare", "study", "baseline", "adasp", "--json").json["comparisons"]
    assert [(row["a"]["axes"]["train_weather"], row["test_weather"]) for row in rows] == [
        *((train_weather, test_weather) for train_weather in WEATHERS for test_weather in (*WEATHERS, "mean")),
        ("each test weather", "mean"),
    ]
    assert rows[2]["difference"] == pytest.approx((rows[0]["difference"] + rows[1]["difference"]) / 2)
    assert rows[6]["difference"] == pytest.approx((rows[0]["difference"] + rows[4]["difference"]) / 2)
    assert {row["verdict"] for row in rows} == {"adasp is better"}

    sides = [read_query_tables(workspace, method, "clean", "clean") for method in ("baseline", "adasp")]
    first, second = (100 * np.array([table["average_precision"] for table in side]) for side in sides)
    vehicles, differences = np.array(sides[0][0]["identity"]), (first - second).mean(0)
    vehicle_means = [differences[vehicles == vehicle].mean() for vehicle in set(vehicles)]
    seed_interval = stats.ttest_ind(first.mean(1), second.mean(1), equal_var=False).confidence_interval()
    margin = np.hypot(stats.t.ppf(0.975, 39) * stats.sem(vehicle_means), (seed_interval.high - seed_interval.low) / 2)
    assert rows[0]["interval"] == pytest.approx([differences.mean() - margin, differences.mean() + margin])


def test_compare_selects_by_axis_and_by_label(study):
    arguments = ("compare", "study", "--weather=clean")
    assert "no clear difference" in run_cli(*arguments, "baseline,weather=rain", "baseline,weather=clean").check().out
    assert "AdaSP, tuned is better" in run_cli(*arguments, "baseline", "AdaSP, tuned").check().out
    (row,) = run_cli(*arguments, "baseline,weather=rain", "AdaSP, tuned,weather=rain", "--json").json["comparisons"]
    assert (row["b"]["axes"]["method"], row["b"]["axes"]["train_weather"]) == ("adasp", "rain")


def test_compare_shows_missing_seeds(study, workspace):
    shutil.rmtree(*workspace.glob("trials/*-adasp-rain-s0-*"))
    lines = run_cli("compare", "study", "baseline", "adasp", "--weather=rain").check().out.splitlines()
    assert ["3 / 3" in lines[3], "3 / 2 of 3" in lines[4]] == [True, True]


def test_results_on_different_images_share_no_column_or_test(workspace_root, load_results):
    conditions = {"plain": "rain-ground-seed0-v1", "lime": "rain-ground-lime-seed0-v1"}
    points = [
        plan_trial(name, [plan_evaluation("clean"), plan_evaluation("rain", key)]) for name, key in conditions.items()
    ]
    for point in points:
        fabricate_trial(workspace_root, point, [70, 50])
    record, sweep = save_record(workspace_root, points), load_results()
    for table in (
        *build_summary_tables(workspace_root, record),
        next(build_score_tables(sweep, sweep.test_sets[0], "std")),
    ):
        assert table.header[2:] == ["clean", "rain (ground-seed0-v1)", "rain (ground-lime-seed0-v1)"]
        assert [[bool(cell.text) for cell in row[3:]] for row in table.rows] == [[True, False], [False, True]]
    rows = run_cli("compare", "study", "plain", "lime", "--json").json["comparisons"]
    assert [row["test_weather"] for row in rows] == ["clean"]
    assert "different images" in run_cli("compare", "study", "plain", "lime", "--weather=rain").user_error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["baseline", "msinet"], "one of baseline, adasp"),
        (["baseline", "weather=rain"], "trials in common"),
        (["baseline", "wether=rain"], "Unknown axis"),
        (["baseline", "adasp", "--metric=map"], "Unknown metric"),
        (["baseline", "adasp", "--weather=snow"], "Unknown test weather"),
        (["baseline", "adasp", "--by=sise"], "Did you mean 'size'"),
    ],
)
def test_compare_rejects_invalid_arguments(study, arguments, message):
    assert message in run_cli("compare", "study", *arguments).user_error
