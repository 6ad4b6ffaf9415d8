import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, JpegImagePlugin

from reid.data.dataset import Dataset
from reid.data.images import compute_content_hash, encode_png
from reid.preprocessing.weather_jpegs import Crop
from reid.preprocessing.weather_shards import open_image_reader
from reid.runtime.device import Device
from reid.sweep.local_run import prepare_images
from reid.weather.conditions import WeatherCondition
from reid.weather.registry import WEATHERS
from tests.helpers import (
    REFERENCE,
    ROOT,
    TINY,
    create_image,
    create_two_camera_rows,
    format_set_options,
    run_cli,
    save_image,
    snapshot_directory,
    write_csv,
)
from tests.weather.helpers import create_crop, import_cars, open_scene, render_jpegs, render_pixels

SIZES = [(40, 33), (45, 46), (33, 31), (41, 40), (1, 1), (2, 90), (130, 70), (3, 3)]
RELEASED_PIXELS = json.loads((REFERENCE / "weather/released.json").read_text())


def create_crops(with_depth):
    rng = np.random.default_rng(0)
    return [
        Crop(
            encode_png(create_image(index, size[::-1])),
            size,
            index % 4,
            compute_content_hash(bytes([index])),
            rng.uniform(10, 200, (96, 96)).astype(np.float16) if with_depth else None,
        )
        for index, size in enumerate(SIZES)
    ]


@pytest.mark.parametrize("weather", RELEASED_PIXELS)
def test_pixels_match_the_first_release(weather, cpu):
    """Another processor may round a few pixels differently, so this compares a sample with a tolerance."""
    images = render_pixels([create_crops(True)[index] for index in (0, 1, 3)], WeatherCondition(weather), cpu)
    sample = np.concatenate([image.ravel()[::167] for image in images])
    assert np.mean(sample != np.frombuffer(bytes.fromhex(RELEASED_PIXELS[weather]), np.uint8)) < 0.03


@pytest.mark.parametrize("with_depth", [False, True])
@pytest.mark.parametrize("weather", [*WEATHERS, "fog:1", "rain:5"])
def test_stored_weather_does_not_depend_on_the_batch(weather, with_depth, cpu):
    crops, condition = create_crops(with_depth), WeatherCondition(weather)
    batched = render_jpegs(crops, condition, cpu)
    assert batched == [render_jpegs([crop], condition, cpu)[0] for crop in crops]
    assert batched == render_jpegs(crops[::-1], condition, cpu)[::-1]


@pytest.mark.parametrize("weather", WEATHERS)
def test_stored_weather_depends_on_the_image_hash_and_the_seed(weather, cpu):
    crop = create_crops(False)[2]
    jpegs = render_jpegs([crop, crop._replace(hash="abc")], WeatherCondition(weather), cpu)
    assert len({*jpegs, *render_jpegs([crop], WeatherCondition(weather, seed=1), cpu)}) == 3


def test_lime_replaces_the_brightness_class_in_any_batch(cpu):
    blue = create_crop(Image.new("RGB", (30, 30), (10, 10, 230)))
    day = create_crop(open_scene("day").resize((29, 28)), "2")
    lime, luminance = (WeatherCondition("fog", "ground", illumination=name) for name in ("lime", "luminance"))
    assert blue.brightness == 0
    assert render_jpegs([blue], lime, cpu) == render_jpegs([blue._replace(brightness=3)], luminance, cpu)
    lime_rain = WeatherCondition("rain", "ground", illumination="lime")
    assert render_jpegs([blue, day], lime_rain, cpu)[1] == render_jpegs([day], lime_rain, cpu)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("weather", [*WEATHERS, "fog:1", "rain:5"])
def test_stored_weather_is_the_same_on_a_gpu(weather, cpu):
    crops, condition, gpu = create_crops(True)[:2], WeatherCondition(weather), Device.select("cuda")
    for expected, actual in zip(
        render_pixels(crops, condition, cpu), render_pixels(crops, condition, gpu), strict=True
    ):
        assert np.abs(actual.astype(int) - expected).mean() < 0.5


def test_weather_apply_matches_the_shards_of_a_sweep(tmp_path, workspace_root, cpu):
    import_cars(tmp_path)
    dataset, condition = Dataset.open(workspace_root, "cars"), WeatherCondition("rain", "ground", seed=3)
    prepare_images((dataset, condition, np.arange(len(dataset.index))), cpu)

    run_cli("weather", "apply", "images", "out/images", "--weather=rain", "--depth=ground", "--seed=3").check()
    for row, name in enumerate(dataset.index["name"].to_pylist()):
        assert open_image_reader(dataset, condition)[row] == (tmp_path / "out" / name).read_bytes()


def test_training_rejects_oversized_images_before_estimating_depth(tmp_path):
    rows = create_two_camera_rows(tmp_path)
    save_image(tmp_path / rows[0]["path"], size=(8001, 2))
    run_cli("data", "import", write_csv(tmp_path / "labels.csv", rows), "--name=cars").check()
    options = format_set_options(TINY | {"depth": "dpt"})
    error = run_cli("train", "--dataset=cars", "--method=baseline", "--weather=fog", *options).user_error
    assert "8001 x 2, past the limit" in error


def test_weather_apply_writes_quality_75_jpegs_at_the_input_size(tmp_path):
    save_image(tmp_path / "in/nested/a.b.png", size=(51, 17))
    assert run_cli("weather", "apply", "in", "out", "--weather=fog", "--depth=ground", "--json").json["images"] == 1
    output = Image.open(tmp_path / "out/nested/a.b.jpg")
    create_image("any").save(tmp_path / "75.jpg", quality=75)
    assert (output.size, JpegImagePlugin.get_sampling(output)) == ((51, 17), 2)
    assert output.quantization == Image.open(tmp_path / "75.jpg").quantization


def test_weather_apply_validates_everything_before_writing(tmp_path):
    def get_error(destination):
        return run_cli("weather", "apply", "in", destination, "--weather=fog", "--depth=ground").user_error

    save_image(tmp_path / "in/a.jpg")
    save_image(tmp_path / "existing/a.jpg")
    snapshot = snapshot_directory(tmp_path)
    assert "is inside" in get_error("in")
    assert "--overwrite" in get_error("existing")
    assert snapshot_directory(tmp_path) == snapshot
    (tmp_path / "in/broken.jpg").write_bytes(b"")
    assert "broken.jpg: empty" in get_error("out")
    save_image(tmp_path / "in/a.png")
    assert "a.jpg and a.png would both become" in get_error("out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("size", "illumination"), [((4000, 3126), "luminance"), ((8001, 2), "luminance"), ((2000, 1251), "lime")]
)
def test_weather_apply_rejects_oversized_images_before_estimating_depth(size, illumination, tmp_path):
    save_image(tmp_path / "in/a.jpg")
    Image.new("L", size).save(tmp_path / "in/large.jpg")
    error = run_cli("weather", "apply", "in", "out", "--weather=fog", "--illumination", illumination).user_error
    assert f"large.jpg is {size[0]} x {size[1]}, past the limit" in error
    assert not (tmp_path / "out").exists()


MEMORY_SCRIPT = """
import numpy as np
from PIL import Image
from reid.runtime.device import Device
from reid.weather.conditions import WeatherCondition
from reid.weather.registry import WEATHERS
from tests.weather.helpers import create_crop, render_jpegs

crop = create_crop(Image.new("RGB", (4095, 3052), "gray"), depth=np.full((96, 96), 200, np.float16))
for weather in [*WEATHERS, "fog:5", "rain:5"]:
    render_jpegs([crop], WeatherCondition(weather), Device.select("cpu"))
# Unlike ru_maxrss, VmHWM does not include the peak of the process that started this one.
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_every_weather_stays_under_2_gib_at_the_size_limit():
    """4095 x 3052 has the largest padded size within the limit."""
    process = subprocess.run([sys.executable, "-c", MEMORY_SCRIPT], cwd=ROOT, check=True, capture_output=True)
    assert int(process.stdout) < 2 * 2**20


def test_weather_preview_has_a_row_per_image_and_a_column_per_weather(tmp_path):
    for index in range(5):
        save_image(tmp_path / f"in/{index}.jpg")
    run_cli("weather", "preview", "in", "--depth=ground", "--images=3", "--weather=fog", "--out=sheet.png").check()
    assert [length // 128 for length in Image.open(tmp_path / "sheet.png").size] == [2, 3]


@pytest.mark.slow
def test_dpt_depth_is_the_same_in_shards_and_files_and_warns_on_a_cpu(tmp_path, workspace_root, cpu):
    import_cars(tmp_path, train=0, test=1)
    dataset = Dataset.open(workspace_root, "cars")
    prepare_images((dataset, WeatherCondition("fog"), np.arange(2)), cpu)

    result = run_cli("weather", "apply", "images", "out", "--weather=fog", "--device=cpu")
    assert "DPT depth for 2 images will take about" in result.err
    outputs = [file.read_bytes() for file in (tmp_path / "out").iterdir()]
    assert open_image_reader(dataset, WeatherCondition("fog"))[0] in outputs
