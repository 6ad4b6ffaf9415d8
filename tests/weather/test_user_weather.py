"""Weathers that are defined in a user's file, or imported under any name."""

import pickle
import re
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch
from PIL import Image

from reid.errors import UserError
from reid.preprocessing.weather_jpegs import prepare_crops
from reid.sweep.config import Sweep
from reid.sweep.launch_record import save_launch_record
from reid.trial.data_config import DataConfig
from reid.utils.yaml_loader import parse_yaml
from reid.weather import Fog, Motion, Night, Rain, Snow, WeatherContext
from reid.weather.conditions import WeatherCondition
from reid.weather.rendering import apply_weather
from tests.helpers import (
    ROOT,
    TINY,
    create_image,
    format_set_options,
    run_cli,
    run_cli_subprocess,
    run_sweep_in_process,
    save_image,
    write_sweep,
)
from tests.weather.helpers import (
    create_crop,
    create_pixels,
    decode_crop,
    import_cars,
    open_scene,
    prepare_batch,
    render_pixels,
)

MANUAL = (ROOT / "docs/weather.md").read_text()
(GLARE_SOURCE,) = re.findall("```python\n(.*?)```", MANUAL, re.DOTALL)
(GLARE_SWEEP,) = re.findall("```yaml\n(.*?)```", MANUAL, re.DOTALL)
TEMPLATE = """import torch
from reid.weather import Fog, WeatherTransform
class Custom({base}):
    requires_depth = {requires_depth}
    def forward(self, images, context):
        return {expression}
"""


def write_weather(expression, file="custom.py", requires_depth=False, base="WeatherTransform"):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(TEMPLATE.format(expression=expression, requires_depth=requires_depth, base=base))
    return file


def parse_condition(text, depth="ground"):
    return WeatherCondition.parse(text, depth, 0, "luminance")


def run_training(*options, **settings):
    return run_cli("train", "--method=baseline", "--json", *options, *format_set_options(TINY | settings))


def test_documented_sweep_runs_and_its_trials_outlive_the_file(tmp_path, workspace):
    content = parse_yaml(GLARE_SWEEP, "weather.md")
    jsonschema.validate(content, run_cli("schema").json)
    (directory := tmp_path / "study").mkdir()
    (directory / "glare.py").write_text(GLARE_SOURCE)
    file = write_sweep(directory / "study.yaml", content["grid"], TINY | content["set"], evaluate=content["evaluate"])
    run_sweep_in_process(file, workspace)
    shard_directories = sorted(path.name for path in workspace.glob("derived/*"))
    fingerprint = parse_condition("study/glare.py").sources[0].fingerprint
    assert shard_directories == [f"glare{severity}-{fingerprint}-seed0-v1" for severity in (3, 5)]
    assert not [path for path in workspace.rglob("*.json") if str(tmp_path) in path.read_text()]

    shutil.rmtree(directory)
    (mixed_trial,) = workspace.glob("trials/*-mixed-*")
    results = run_cli("eval", mixed_trial.name, "--json").json["results"]
    assert [row["test_weather"] for row in results] == ["clean", "glare"]
    (result,) = run_cli("eval", mixed_trial.name, "--weather=glare:1", "--json").json["results"]
    assert result["condition"] == f"glare1-{fingerprint}-seed0-v1"
    run_cli("report", "study").check()
    assert "glare:5" in (workspace / "sweeps/study/report/report.md").read_text()


@pytest.mark.slow
def test_weather_file_reaches_ray_workers(tmp_path):
    (tmp_path / "strength.py").write_text("VALUE = 0.1\n")
    (tmp_path / "dim.py").write_text(
        "from strength import VALUE\n"
        + TEMPLATE.format(
            base="WeatherTransform", requires_depth=True, expression="images * (1 - VALUE * context.depth / 65)"
        )
    )
    file = write_sweep(tmp_path / "study.yaml", {"weather": ["dim.py", "mixed"]}, TINY | {"mix": ["clean", "dim.py:2"]})
    rows = run_cli_subprocess("sweep", file, "--json").json["results"]
    pairs = {(row["train_weather"], row["test_weather"]) for row in rows}
    assert pairs == {("dim", "dim"), ("mixed", "clean"), ("mixed", "dim:2")}


def test_train_trial_finds_the_weather_files_of_its_sweep(tmp_path, workspace_root):
    training_file, test_file = write_weather("images / 2", "dim.py"), write_weather("1 - images", "invert.py")
    file = write_sweep(tmp_path / "study.yaml", {"weather": [training_file]}, evaluate={"weather": [f"{test_file}:2"]})
    plan = run_sweep_in_process(file, workspace_root.path, only=lambda task: False)
    (request,) = plan.trials.values()
    save_launch_record(workspace_root, Sweep.read(str(file), {}), [request.trial])
    Path(training_file).unlink()
    Path(test_file).unlink()
    (result,) = run_cli("train", "--trial", request.trial.id, "--json").json["results"]
    assert (result["train_weather"], result["test_weather"]) == ("dim", "invert:2")


def test_condition_key_follows_the_code_and_ignores_comments():
    Path("factor.py").write_text("FACTOR = 0.5\n")
    file = Path(write_weather("images * FACTOR"))
    file.write_text("from factor import FACTOR\n" + file.read_text())
    key = parse_condition("custom.py").key
    assert key == parse_condition("custom.py:3", depth="dpt").key != parse_condition("custom.py:4").key
    file.write_text("# A comment.\n" + file.read_text())
    assert parse_condition("custom.py").key == key
    Path("factor.py").write_text("FACTOR = 0.6\n")
    assert parse_condition("custom.py").key != key


def test_forward_receives_the_unpadded_image_and_the_severity(cpu):
    condition = parse_condition(write_weather("images.flip(2, 3) * (context.severity == 4)") + ":4")
    crops = [create_crop(create_image(index, size)) for index, size in enumerate([(33, 40), (46, 45)])]
    for crop, image in zip(crops, render_pixels(crops, pickle.loads(pickle.dumps(condition)), cpu), strict=True):
        assert np.array_equal(image, decode_crop(crop)[::-1, ::-1])


def test_context_depth_comes_from_the_depth_source(cpu):
    file = write_weather("context.depth.expand_as(images) / 255", requires_depth=True)
    image, depth_map = create_image(0, (4, 6)), np.array([[10, 20], [30, 40]], np.float16)
    assert parse_condition(file, "dpt").needs_dpt
    (pixels,) = render_pixels([create_crop(image, depth=depth_map)], parse_condition(file, "dpt"), cpu)
    assert np.array_equal(pixels[..., 0], np.kron(depth_map, np.ones((3, 2))))
    (pixels,) = render_pixels([create_crop(image)], parse_condition(file), cpu)
    assert pixels[[0, -1], 0, 0].tolist() == [65, 22]


def test_context_samples_follow_the_image_and_not_the_severity(cpu):
    file = write_weather("context.sample_uniform(0.3, 0.7) + 0.05 * context.sample_noise()")
    crops = [create_crop(create_image(0, (40, 40)), content_hash) for content_hash in "12"]
    first, second = render_pixels(crops, parse_condition(file), cpu)
    assert np.array_equal(second, render_pixels(crops[1:], parse_condition(f"{file}:1"), cpu)[0])
    assert abs(first.mean() - second.mean()) > 1
    assert first.std() == pytest.approx(0.05 * 255, rel=0.05)


def test_online_weather_passes_each_severity_and_the_scale(cpu):
    sources = parse_condition(write_weather("images * 0 + 10 * context.severity * context.scale / 255")).sources
    prepared = prepare_batch(["custom:5", "custom", "custom:1", "custom:5"], (48, 64), cpu, sources=sources)
    assert apply_weather(create_pixels(4, (48, 64)), prepared, cpu)[:, 0, 0, 0].tolist() == [25, 15, 5, 25]


@pytest.mark.parametrize("transform_class", [Fog, Rain, Snow, Night, Motion])
def test_builtin_forward_matches_stored_weather(transform_class, cpu):
    kind, crop = transform_class.__name__.lower(), create_crop(open_scene("day").resize((50, 40)))
    (group,) = prepare_crops([crop], WeatherCondition(f"{kind}:4"), cpu).groups
    generators = [np.random.default_rng([1, 0, *kind.encode()])]
    context = WeatherContext(group.select_images(np.array([0])).metadata, generators, cpu, True, False)
    output = transform_class()(torch.tensor(decode_crop(crop)).permute(2, 0, 1)[None] / 255, context)
    (expected,) = render_pixels([crop], WeatherCondition(f"{kind}:4"), cpu)
    assert np.array_equal((255 * output[0]).round().permute(1, 2, 0), expected)


def test_subclass_of_a_builtin_weather_overrides_forward(cpu):
    file = write_weather("super().forward(images, context) * 0", requires_depth=True, base="Fog")
    assert not render_pixels([create_crop(create_image(0))], parse_condition(file), cpu)[0].any()


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("images - images.mean() + 0.5", "depends on the batch"),
        ("images.flip(0) if context.severity == 5 else images", "depends on the batch: at severity 5"),
        ("images + 0.1 * torch.rand_like(images)", "two different results"),
        ("images[:, :1]", r"must return a float tensor of shape \(4, 3, 64, 96\), but returned torch.float32 \(4, 1,"),
        ("(255 * images).byte()", "must return a float tensor"),
        ("None", "but returned NoneType"),
        ("(images - 2).sqrt()", "returned NaN"),
        ("images * context.depth", "must set `requires_depth = True`"),
        ("Fog()(images, context)", "must set `requires_depth = True`"),
        ("images * undefined", r"NameError: name 'undefined' is not defined \(.*custom.py, line 6\)"),
    ],
)
def test_invalid_transform_is_rejected_when_it_is_loaded(expression, message):
    with pytest.raises(UserError, match=message):
        parse_condition(write_weather(expression))


def test_weather_file_names_must_be_unambiguous(tmp_path):
    def get_error(weathers, **sections):
        file = write_sweep(tmp_path / "study.yaml", {"weather": weathers}, **sections)
        return run_cli("sweep", file, "--dry-run").user_error

    first, second = write_weather("images / 2", "a/dim.py"), write_weather("images / 3", "b/Dim.py")
    assert "Rename one" in get_error([first, second])
    assert "Rename one" in get_error([first], evaluate={"weather": [second]})
    assert "is a built-in weather" in get_error([write_weather("images", "fog.py")])
    assert "does not exist" in get_error(["missing.py"])
    assert "Did you mean 'fog'" in get_error(["fgo"])
    assert "Did you mean 'fog'" in get_error(["fog"], evaluate={"weather": ["fgo"]})
    assert "no such severity" in get_error([f"{first}:6"])


def test_weather_apply_and_preview_accept_a_file(tmp_path):
    Path("glare.py").write_text(GLARE_SOURCE)
    save_image(tmp_path / "in/a.png")
    assert run_cli("weather", "apply", "in", "out", "--weather=glare.py:5", "--json").json["condition"][:7] == "glare5-"
    assert np.mean(Image.open("out/a.jpg")) > np.mean(Image.open("in/a.png")) + 20
    run_cli("weather", "preview", "in", "--weather=glare.py:1", "--weather=glare.py:5").check()
    assert Image.open("weather-preview.png").width // 128 == 3


def test_needs_dpt_follows_weather_files_and_skips_imported_copies():
    config = DataConfig.resolve({"dataset": "cars", "weather": "haze"}, Path())
    assert not config.needs_dpt(["clean", "night", write_weather("images", "flat.py")])
    assert config.needs_dpt([write_weather("images", "deep.py", requires_depth=True)])
    assert config.needs_dpt(["snow:2"])


def test_imported_copy_works_under_any_name(tmp_path):
    import_cars(tmp_path)
    for file in (tmp_path / "images").iterdir():
        save_image(tmp_path / "hazy/images" / file.name, key=f"hazy {file.name}")
    run_cli("data", "import", "hazy", "--name=cars", "--weather=Haze:2").check()
    jsonschema.validate({"grid": {"weather": ["haze:2"]}}, run_cli("schema").json)

    trial = run_training("--dataset=cars", "--weather=haze:2").json["trial"]
    (result,) = run_cli("eval", trial, "--json").json["results"]
    assert (result["test_weather"], result["condition"][:15]) == ("haze:2", "haze2-imported-")
    assert "Did you mean 'haze:2'" in run_training("--dataset=cars", "--weather=haze").user_error
    assert "ready_made: true" in run_training("--dataset=cars", "--weather=haze:2", ready_made=False).user_error
    assert "outside `mix`" in run_training("--dataset=cars", "--weather=mixed", mix=["haze:2"]).user_error
    write_weather("images", "haze.py")
    assert "Rename the file" in run_cli("eval", trial, "--weather=haze.py:2").user_error
