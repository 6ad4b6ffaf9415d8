import pytest

from reid.benchmarks import fixture, inference, preprocessing, suite, timing
from reid.benchmarks.timing import REFERENCE_LABEL, Measurement
from tests.helpers import run_cli


@pytest.fixture(autouse=True)
def _use_small_sizes(monkeypatch):
    monkeypatch.setattr(fixture, "CROP_SIDES", (20, 40))
    monkeypatch.setattr(inference, "SCORING_SIZES", {"small": (400, 50, 10)})
    monkeypatch.setattr(preprocessing, "WEATHERS", ["fog"])
    monkeypatch.setattr(timing, "TIMED_RUNS", 1)


def run_bench(*options):
    rows = run_cli("bench", "--device", "cpu", "--json", *options).json["measurements"]
    assert all(row["ours"] > 0 and (row["other"] is None) == (row["beside"] is None) for row in rows)
    return rows


@pytest.mark.slow
def test_bench_times_each_part_and_stores_nothing(workspace):
    parts = [f"--part={part}" for part in ("training", "embedding", "weather", "decoding", "scoring", "help")]
    rows = run_bench("--method=tvrvi", "--set=backbone=test_resnet", *parts)
    assert [(row["work"].split()[0], row["beside"]) for row in rows] == [
        ("Train", REFERENCE_LABEL),
        ("Train", "its step alone"),
        ("Train", "clean"),
        ("Train", "a matrix product"),
        ("Warm", None),
        ("Embed", REFERENCE_LABEL),
        ("Make", None),
        ("Decode", None),
        ("Score", "the product alone"),
        ("Score", "cosine scoring"),
        ("reid", None),
    ]
    assert not workspace.exists()


@pytest.mark.slow
def test_bench_compares_each_rewrite_with_plain_layers():
    plain, *rewritten = run_bench(
        "--method=msinet", "--part=rewrites", "--set=image_size=32", "--set=batch_identities=2"
    )
    assert plain["work"].endswith("plain layers")
    assert {"dense_conv", "folded_norm"} <= {row["work"].rpartition(", ")[2] for row in rewritten}
    assert {row["other"] for row in rewritten} == {plain["ours"]}


def test_project_paper_hours_needs_every_stage_of_the_four_methods():
    methods = ("adasp", "clipreid_rn50", "clipreid_vit", "msinet")
    rows = [Measurement(f"Train {name}, 256 px", "images/s", 1000, REFERENCE_LABEL, 250) for name in methods]
    assert list(suite.project_paper_hours(rows)) == []
    rows += [Measurement(f"Learn {name}'s prompts", "images/s", 6000, REFERENCE_LABEL, 500) for name in methods[1:3]]
    (hours,), image_count = suite.project_paper_hours(rows), 9 * (80_532 + 18_709)
    assert hours.ours == pytest.approx(image_count * ((60 + 120 + 60 + 350) / 1000 + 120 / 6000) / 3600)
    assert hours.other == pytest.approx(image_count * (590 / 250 + 120 / 500) / 3600)
