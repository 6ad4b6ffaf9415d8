from itertools import product

import pytest

from reid.errors import UserError
from reid.sweep.config import Sweep
from tests.helpers import DATA, RECIPE, ROOT, TINY, format_set_options, run_cli, write_sweep

SWEEP_TEXT = """name: study
grid:
  dataset: [007]
  method:
    - baseline
    - {name: warm, method: adasp, set: {temperature: 0.1, lr: 0.5}}
  weather: [clean, fog]
  seed: [0, 10]
set:
  lr: 0.001
  pretrained: false
"""


def expand_sweep(tmp_path, text, encoding="utf-8", **overrides):
    (tmp_path / "sweep.yaml").write_bytes(text.encode(encoding))
    return [(point.axes, point.config.settings) for point in Sweep.read("sweep.yaml", overrides).expand_grid()]


def test_expand_grid_orders_points_and_prefers_variant_settings(tmp_path):
    points = expand_sweep(tmp_path, SWEEP_TEXT)
    assert [tuple(axes.values()) for axes, _ in points] == [
        ("007", method, weather, seed)
        for method in ("baseline", "warm")
        for weather in ("clean", "fog")
        for seed in (0, 10)
    ]
    assert [(settings["lr"], settings["epochs"]) for _, settings in points[::4]] == [(0.001, 120), (0.5, 60)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.001", "1e-3"),
        ("0.001", "1.0E-3"),
        ("0.001", "'.001'"),
        ("\n", "\r\n"),
        ("name: study", "\ufeff---\n# Ünïcode\nname: study"),
        ("[007]", "007"),
        ("[0, 10]", "['0', 010]"),
        ("false", "no"),
        ("fog", "Fog"),
        ("baseline", "Baseline"),
        ("set:\n", "evaluate:\nset:\n"),
        ("  lr: 0.001", "  <<: {lr: 0.001}"),
    ],
)
def test_read_accepts_equivalent_spellings(tmp_path, old, new):
    assert expand_sweep(tmp_path, SWEEP_TEXT.replace(old, new)) == expand_sweep(tmp_path, SWEEP_TEXT)


def test_read_accepts_utf_16(tmp_path):
    assert expand_sweep(tmp_path, SWEEP_TEXT, "utf-16") == expand_sweep(tmp_path, SWEEP_TEXT)


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("  lr: 0.001", "  epocs: 3", "Did you mean 'epochs'"),
        ("  lr: 0.001", "  temperature: 3", "'temperature' is a setting of adasp"),
        ("  lr: 0.001", "  temperature: 3", "make a variant"),
        ("  lr: 0.001", "  lr: 0,001", "lr should be a valid number"),
        ("  lr: 0.001", "  lr: [0.1, 0.2]", "lr should be a valid number"),
        ("  lr: 0.001", "  lr: .nan", "lr should be"),
        ("  lr: 0.001", "  epochs: true", "epochs must be a number"),
        ("  lr: 0.001", "  epochs: -1", "at least 0"),
        ("  lr: 0.001", "  lr: 1\n  lr: 2", "line 11: 'lr' is given twice"),
        ("  lr: 0.001", "\tlr: 1", "not tabs"),
        ("  lr: 0.001", "  seed: 1", "seed under both grid and set"),
        ("false", "absent.pth", "absent.pth does not exist"),
        ("grid:", "gird:", "Did you mean 'grid'"),
        ("[clean, fog]", "clean, fog", "Unknown weather 'clean, fog'"),
        ("[clean, fog]", "[]", "grid.weather has no values"),
        ("name: warm", "name: baseline", "Two different methods are named 'baseline'"),
        ("name: warm", "name: =cmd()", "cannot be a name"),
        ("name: study", "name: ../study", "cannot be a name"),
        ("  dataset: [007]\n", "", "dataset is missing"),
        ("name: study", "resources: {gpu: 2}", "less than or equal to 1"),
        ("name: study", "evaluate: {wether: fog}", "Did you mean 'weather'"),
        ("name: study", "name: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("[0, 10]", f"{list(range(200))}\n  epochs: {list(range(200))}", "160,000 trials"),
        ("set: {temperature", "grid: {lr: [1]}, set: {temperature", "lr under both grid and set"),
        ("set: {temperature", "grid: {method: [adasp]}, set: {temperature", "`method` in its grid"),
        ("set: {temperature", "space: {epochs: {choice: [1]}}, set: {temperature", "no `search:` section"),
        ("set: {temperature", f"grid: {{epochs: {list(range(26_000))}}}, set: {{temperature", "104,004 trials"),
        (SWEEP_TEXT, "", "not a sweep file"),
    ],
    ids=lambda value: value[:40],
)
def test_read_reports_cause_of_invalid_file(tmp_path, old, new, expected_message):
    with pytest.raises(UserError) as error:
        expand_sweep(tmp_path, SWEEP_TEXT.replace(old, new))
    assert expected_message in str(error.value)


def test_overrides_replace_axes_and_settings(tmp_path):
    points = expand_sweep(tmp_path, SWEEP_TEXT, seed=[5], weather="rain", lr=0.2, **{"grid.epochs": [1, 2]})
    assert [(axes["seed"], axes["weather"], axes["epochs"], settings["lr"]) for axes, settings in points] == [
        (5, "rain", epochs, lr) for lr in (0.2, 0.5) for epochs in (1, 2)
    ]


def test_dry_run_writes_nothing_and_deduplicates_trials(tmp_path, workspace):
    variants = ["baseline", {"name": "foggy", "method": "baseline", "set": {"weather": "fog"}}]
    file = write_sweep(tmp_path / "plan.yaml", {"method": variants, "weather": ["clean", "fog"]})
    assert "will be drawn" in run_cli("sweep", file, "--dry-run").check().out
    assert not workspace.exists()

    trained = run_cli(
        "train", "--dataset", "synthetic", "--method", "baseline", "--json", *format_set_options(TINY)
    ).json["trial"]
    plan = run_cli("sweep", file, "--dry-run", "--json").json
    assert [(row["train_weather"], row["action"]) for row in plan["trials"]] == [("clean", "done"), ("fog", "train")]
    assert plan["trials"][0]["trial"] == trained
    assert plan["disk_bytes"] > 2 * next(workspace.glob("trials/*/attempts/*/model.safetensors")).stat().st_size
    assert 0 < sum(plan["hours"].values()) < 1
    extended = run_cli("sweep", file, "--dry-run", "--json", "--set", "evaluate.weather=[rain]").json
    assert extended["trials"][0]["action"] == "evaluate"


def test_dry_run_lists_72_paper_trials_without_data():
    plan = run_cli("sweep", "paper", "--dry-run", "--json").json
    assert len(plan["trials"]) == 72
    assert all(f"--name {name}" in " ".join(plan["missing"]) for name in ("vru", "uav-veid"))
    assert "signed agreement" in run_cli("sweep", "paper").user_error


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"resources": {"cpu": 4096}}, "asks for 4096 CPUs"),
        ({"settings": TINY | {"backbone": "resnet-18"}}, "Did you mean 'resnet18'"),
        ({"settings": DATA | RECIPE | {"pretrained": True}, "grid": {"method": "msinet"}}, "no weights to download"),
        ({"settings": TINY | {"pretrained": "plan.yaml"}}, "not a weight file"),
    ],
)
def test_sweep_rejects_unrunnable_config_before_training(tmp_path, workspace, changes, expected_message):
    assert expected_message in run_cli("sweep", write_sweep(tmp_path / "plan.yaml", **changes)).user_error
    assert not (workspace / "trials").exists()


def test_expand_grid_resolves_each_point_of_interleaved_axes(tmp_path):
    grid = {"lr": [0.1, 0.2], "seed": [2, 1, 0], "epochs": [3, 4], "weather": ["fog", "clean"]}
    content = {"name": "axes", "grid": {"dataset": "synthetic", "method": "baseline"} | grid}
    configs = [point.config for point in Sweep.from_mapping(content, {}, tmp_path, "test").expand_grid()]
    expected = list(product(*grid.values()))
    assert [tuple(config.settings[key] for key in grid) for config in configs] == expected
    assert [(config.recipe.lr, config.recipe.epochs) for config in configs] == [point[::2] for point in expected]


def test_variant_grid_varies_only_its_own_method(tmp_path):
    variant = {"name": "ours", "label": "Ours [b]=1", "method": "adasp", "grid": {"temperature": [0.1, 1], "seed": 7}}
    file = write_sweep(tmp_path / "ablation.yaml", {"method": ["baseline", variant], "seed": [0, 1]})
    sweep = Sweep.read(str(file), {})
    points = sweep.expand_grid()
    assert [(point.axes["method"], point.axes["seed"], point.axes["temperature"]) for point in points] == [
        ("baseline", 0, None),
        ("baseline", 1, None),
        ("ours", 7, 0.1),
        ("ours", 7, 1),
    ]
    assert [point.config.settings["temperature"] for point in points[2:]] == [0.1, 1]
    assert sweep.labels == {"ours": "Ours [b]=1"}


@pytest.mark.parametrize(
    ("name", "is_axis"), [("split", True), ("split", False), ("trial", True), ("mAP", True), ("state", True)]
)
def test_expand_grid_rejects_setting_named_like_result_column(tmp_path, name, is_axis):
    (tmp_path / "ours.py").write_text(
        "from reid.methods.baseline import Baseline\n"
        f"class Ours(Baseline):\n    class Settings(Baseline.Settings):\n        {name}: int = 1\n"
    )
    file = write_sweep(tmp_path / "clash.yaml", {"method": ["ours.py"]} | ({name: [1, 2]} if is_axis else {}))
    assert f"name of a result column: {name}." in run_cli("sweep", file, "--dry-run").user_error


def test_override_paths_are_relative_to_working_directory(tmp_path):
    (tmp_path / "studies").mkdir()
    (tmp_path / "small.py").write_text((ROOT / "tests/stored/small.py").read_text())
    file = write_sweep(tmp_path / "studies/study.yaml", settings={})
    assert list(Sweep.read(str(file), {"method": ["baseline", "small.py"]}).variants) == ["baseline", "small"]
