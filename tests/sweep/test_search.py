import csv
import json
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import yaml

from reid.execution.executor import InProcessExecutor
from reid.runtime.device import Device
from reid.sweep import recorder, run
from reid.sweep.config import Sweep
from reid.training.trainer import Trainer
from tests.helpers import (
    TINY,
    create_two_camera_rows,
    format_set_options,
    get_mlflow_runs,
    run_cli,
    run_cli_subprocess,
    write_csv,
    write_sweep,
)

SPACE = {
    "lr": {"log_uniform": [1e-4, 1e-1]},
    "weight_decay": {"uniform": [0, 0.01]},
    "batch_instances": {"int_uniform": [2, 4], "step": 2},
}
SETTINGS = {key: value for key, value in TINY.items() if key not in SPACE} | {"epochs": 4, "validation": 3}
METHOD_SOURCE = """\
from reid.methods.baseline import Baseline
class Ours(Baseline):
    pass
"""
RELEASED_PROPOSALS_KEY = "690ade5bf49f"  # What version 0.1.0 computes for the search of METHOD_SOURCE.
WEATHER_SOURCE = """\
from reid.weather import WeatherTransform
class Dim(WeatherTransform):
    def forward(self, images, context):
        return images / context.severity
"""


def write_search(settings=SETTINGS, grid=None, evaluate=None, **changes):
    search = {"space": SPACE, "budget": 5, "batch": 3, "reduction": 2, "objective": "worst"} | changes
    evaluate = evaluate or {"weather": ["clean", "fog"]}
    return write_sweep(Path("tuning.yaml"), grid, settings, search=search, evaluate=evaluate)


def run_search(file, *options):
    return run_cli("sweep", file, "--json", *options).json["search"]


@pytest.fixture
def trained_epochs(monkeypatch):
    """Run trials in this process, without MLflow, and return the list of each trained `(lr, epoch)`."""
    epochs, run_epoch = [], Trainer._run_epoch

    def record_epoch(trainer, *arguments):
        epochs.append((trainer.method.settings.lr, len(trainer.history) + 1))
        return run_epoch(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_run_epoch", record_epoch)
    monkeypatch.setattr(run, "RayExecutor", lambda *arguments: InProcessExecutor(Device.select("cpu")))
    monkeypatch.setattr(recorder, "MlflowSynchronizer", mock.MagicMock())
    return epochs


def test_search_promotes_from_checkpoints_and_lists_every_rung(workspace, trained_epochs):
    candidates = run_search(write_search())["candidates"]
    assert [len(candidate["scores"]) for candidate in candidates] == [3, 3, 2, 1, 1]
    assert [candidate["state"] for candidate in candidates] == ["finished"] * 2 + ["pruned"] * 3
    assert candidates[0]["scores"][2] >= candidates[1]["scores"][2]
    assert len(trained_epochs) == len(set(trained_epochs)) == 4 + 4 + 2 + 1 + 1

    rows = list(csv.DictReader((workspace / "sweeps/tuning/results.csv").read_text().splitlines()))
    assert (len(rows), {row["split"] for row in rows}) == (2 * (3 + 3 + 2 + 1 + 1), {"validation"})
    for candidate in candidates:
        for rung, score in enumerate(candidate["scores"], 1):
            selected = [row for row in rows if (int(row["candidate"]), int(row["rung"])) == (candidate["index"], rung)]
            assert min(float(row["mAP"]) for row in selected) == score
            assert {(float(row["objective"]), int(row["epoch"]), row["pruned"] == "true") for row in selected} == {
                (score, 2 ** (rung - 1), candidate["state"] == "pruned")
            }
    assert "3 pruned" in run_cli("status", "tuning", "--watch").check().out

    evaluate = {"evaluate.splits": "validation", "evaluate.weather": ["clean", "fog"]}
    options = format_set_options(SETTINGS | candidates[0]["settings"] | evaluate)
    uninterrupted = run_cli("train", "--dataset=synthetic", "--method=baseline", "--scratch", "--json", *options).json
    assert min(row["mAP"] for row in uninterrupted["results"]) == candidates[0]["scores"][2]

    assert run_cli("clean", "--json").json["unused"] == []
    assert len({file.parents[2] for file in workspace.glob("trials/*/attempts/*/epoch-*")}) == 3
    run_cli("clean", "--trials", "--yes").check()
    assert list(workspace.glob("trials/*/attempts/*/epoch-*")) == []
    assert run_search(write_search())["candidates"] == candidates


def test_search_resumes_without_repeating_or_losing_work(workspace, trained_epochs, monkeypatch):
    expected = run_search(write_search(), "--workspace", "reference")["candidates"]
    trained_epochs.clear()
    record_epoch, interruptions = Trainer._run_epoch, [2, 4, 9]

    def interrupt_epoch(trainer, *arguments):
        if len(trained_epochs) in interruptions:
            interruptions.remove(len(trained_epochs))
            raise KeyboardInterrupt
        return record_epoch(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_run_epoch", interrupt_epoch)
    assert [run_cli("sweep", write_search()).code for _ in range(3)] == [130] * 3
    for _ in range(2):
        assert run_search(write_search())["candidates"] == expected
    assert len(trained_epochs) == len(set(trained_epochs)) == 12

    extended = run_search(write_search(budget=6))["candidates"]
    assert {item["settings"]["lr"] for item in expected} < {item["settings"]["lr"] for item in extended}
    assert len(trained_epochs) == len(set(trained_epochs))


@pytest.mark.parametrize("has_released_key", [False, True])
def test_search_keeps_its_proposals_after_comment_edit(workspace, trained_epochs, has_released_key):
    method_file = Path("ours.py")
    method_file.write_text(METHOD_SOURCE)
    settings, grid = SETTINGS | {"epochs": 1, "batch_instances": 2}, {"method": "ours.py", "weather": "snow:3"}
    file = write_search(settings, grid, {"weather": "clean"}, space={"lr": SPACE["lr"]}, budget=1, rungs=1)
    run_search(file)
    (proposals_file,) = workspace.glob("sweeps/tuning/proposals-*.json")
    proposals_file.unlink()
    if has_released_key:
        proposals_file = proposals_file.with_name(f"proposals-{RELEASED_PROPOSALS_KEY}.json")
    proposal = {"lr": 0.001234}  # A search that started again would propose another value.
    proposals_file.write_text(json.dumps({"format": 1, "proposals": [proposal]}))
    expected = run_search(file)["candidates"]
    assert [candidate["settings"] for candidate in expected] == [proposal]

    trained_epochs.clear()
    method_file.write_text(f"# A comment.\n{METHOD_SOURCE}")
    assert (run_search(file)["candidates"], trained_epochs) == (expected, [])
    method_file.write_text(f"{METHOD_SOURCE}SCALE = 2\n")
    assert run_search(file)["candidates"][0]["settings"] != proposal


def test_confirmation_keeps_the_name_of_a_symlinked_weather_file(trained_epochs):
    Path("version3.py").write_text(WEATHER_SOURCE)
    Path("dim.py").symlink_to("version3.py")
    file = write_search(SETTINGS | {"epochs": 1}, {"weather": "dim.py"}, {"weather": "dim.py:2"}, budget=1, rungs=1)
    confirmation = Sweep.read(run_search(file)["confirm"], {})
    assert {point.axes["weather"] for point in confirmation.expand_grid()} == {"dim"}
    assert confirmation.resolve_evaluation_weathers()[0].weather == ["dim:2"]


def test_search_gives_each_method_its_own_space_and_budget(trained_epochs):
    rival = {
        "name": "rival",
        "label": "Rival [1]",
        "method": "adasp",
        "space": {"temperature": {"uniform": [0.03, 0.1]}},
    }
    options = {"budget": 2, "rungs": 1, "settings": SETTINGS | {"epochs": 1}, "evaluate": {"weather": "clean"}}
    alone = run_search(write_search(**options))
    search = run_search(write_search(grid={"method": ["baseline", rival]}, **options))
    assert search["candidates"][:2] == alone["candidates"]
    assert Counter((item["method"], *item["settings"]) for item in search["candidates"]) == {
        ("baseline", *SPACE): 2,
        ("rival", *SPACE, "temperature"): 2,
    }
    assert len(trained_epochs) == 4

    confirmation = Sweep.read(search["confirm"], {})
    best_settings = {item["method"]: item["settings"] for item in reversed(search["candidates"])}
    points = confirmation.expand_grid()
    assert (len(points), confirmation.labels) == (6, {"rival": "Rival [1]"})
    for point in points:
        assert best_settings[point.axes["method"]].items() <= point.config.settings.items()


@pytest.mark.parametrize("has_own_split", [False, True])
def test_confirmation_scores_only_test_splits_and_keeps_edits(tmp_path, trained_epochs, has_own_split):
    rows = create_two_camera_rows(tmp_path, train=8, test=6)
    if has_own_split:
        rows[-6:] = [row | {"split": "val"} for row in rows[-6:]]
    run_cli("data", "import", write_csv(tmp_path / "cars.csv", rows), "--name", "cars").check()
    variant = {"name": "tuned", "method": "baseline", "set": {"seed": 4} | ({} if has_own_split else {"validation": 3})}
    options = {
        "settings": SETTINGS | {"epochs": 1, "validation": 0},
        "grid": {"dataset": "cars", "method": [variant]},
        "evaluate": {"splits": ["val" if has_own_split else "validation"]},
        "budget": 1,
        "confirm_seeds": 1,
    }
    file = Path(run_search(write_search(**options))["confirm"])
    results = run_cli("sweep", file, "--json").json["results"]
    assert [(row["seed"], row["split"]) for row in results] == [(5, "test")]
    assert Sweep.read(str(file), {}).expand_grid()[0].axes["method"] == "tuned"
    assert "validation" not in yaml.safe_load(file.read_text())["grid"]["method"][0].get("set", {})

    edited_text = file.read_text().replace("[5]", "[5, 6]") + "# More seeds.\n"
    file.write_text(edited_text)
    assert run_search(write_search(**options))["confirm"] == str(file)
    assert run_search(write_search(**options | {"confirm_seeds": 2}))["confirm"].endswith("tuning-best-2.yaml")
    assert file.read_text() == edited_text


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"settings": SETTINGS | {"validation": 0}}, "no validation identities"),
        ({"space": {"lrr": {"uniform": [0, 1]}}}, "Did you mean 'lr'"),
        ({"space": {"lr": {"uniform": [1, 0]}}}, "low end must come first"),
        ({"space": {"lr": {"log_uniform": [0, 1]}}}, "greater than 0"),
        ({"space": {"batch_instances": {"uniform": [2, 8]}}}, "search batch_instances with int_uniform"),
        ({"space": {"batch_instances": {"int_uniform": [2, 8], "step": 4}}}, "step=4 must divide"),
        ({"space": {"epochs": {"choice": [1, 2]}}}, "epochs cannot be searched"),
        ({"space": {"image_size": {"choice": [32, 64]}}}, "image_size cannot be searched"),
        ({"space": {}}, "no settings to try for baseline"),
        ({"objective": "test"}, "'mean' or 'worst'"),
    ],
)
def test_search_rejects_invalid_config(trained_epochs, changes, expected_message):
    assert expected_message in run_cli("sweep", write_search(**changes)).user_error
    assert trained_epochs == []


def test_dry_run_lists_rung_sizes_of_shipped_search():
    assert run_cli("sweep", "search", "--dry-run", "--json").json["search"] == [9, 3, 1]


@pytest.mark.slow
def test_search_on_ray_survives_diverged_candidate(workspace):
    reply = run_cli_subprocess("sweep", write_search(space={"lr": {"choice": [1e-3, 1e-2, 1e30]}}, rungs=2), "--json")
    assert reply.code == 1, reply.err
    candidates = json.loads(reply.out)["search"]["candidates"]
    assert [candidate["state"] for candidate in candidates] == ["finished", "finished", "failed"]
    assert (candidates[-1]["settings"], candidates[-1]["scores"]) == ({"lr": 1e30}, [None])
    client, runs = get_mlflow_runs(workspace, "tuning")
    histories = [client.get_metric_history(mlflow_run.info.run_id, "loss/total") for mlflow_run in runs]
    (failed,) = [row for row in run_cli("status", "tuning", "--json").json["trials"] if row["state"] == "failed"]
    assert (failed["lr"], failed["epoch"]) == (1e30, 1)  # The first loss is computed before the first update.
    assert sorted([metric.step for metric in history] for history in histories) == [[1], [1, 2, 3, 4], [1, 2, 3, 4]]
