import numpy as np
import pytest
from PIL import Image

from reid.ingest.synthetic.render import render_vehicle
from reid.ingest.synthetic.vehicles import build_vehicle
from reid.weather.conditions import WeatherCondition
from reid.weather.names import SEVERITIES
from reid.weather.registry import WEATHERS
from tests.helpers import run_cli
from tests.weather.helpers import create_crop, decode_crop, open_scene, render_pixels


@pytest.fixture(scope="module")
def vehicle_crops():
    rng = np.random.default_rng(0)
    return [create_crop(render_vehicle(build_vehicle(rng), rng)[0], str(index)) for index in range(50)]


def render_crop(crop, weather, device):
    return render_pixels([crop], WeatherCondition(weather, "ground"), device)[0].astype(float)


@pytest.mark.parametrize("kind", WEATHERS)
def test_severity_increases_the_change_of_every_image(kind, vehicle_crops, cpu):
    scenes = [
        create_crop(open_scene(name), str(index)) for index, name in enumerate(["night", "dusk", "day", "bright"])
    ]
    for index, crop in enumerate(scenes + vehicle_crops[:12]):
        differences = [render_crop(crop, f"{kind}:{severity}", cpu) - decode_crop(crop) for severity in SEVERITIES]
        errors = [np.square(difference).mean() for difference in differences]
        assert (np.diff([0, *errors]) > 0).all(), (index, errors)


@pytest.mark.parametrize("kind", ["fog", "rain"])
def test_severity_three_is_closest_to_the_published_daytime_weather(kind, vehicle_crops, cpu):
    def compute_moments(weather):
        images = [render_crop(crop, weather, cpu) for crop in vehicle_crops if crop.brightness]
        return np.mean([(image.mean(), image.std()) for image in images], axis=0)

    published, graded = compute_moments(kind), np.array([compute_moments(f"{kind}:{level}") for level in (2, 3, 4)])
    assert np.abs(graded - published).sum(1).argmin() == 1
    assert graded[1] == pytest.approx(published, rel=0.06)


def test_graded_weathers_are_continuous_across_the_night_class(cpu):
    ramp = np.linspace(-20, 20, 64)[None, :, None] + np.zeros((48, 1, 3))
    darker, lighter = (create_crop(Image.fromarray((level + ramp).astype(np.uint8))) for level in (62, 66))
    assert (darker.brightness, lighter.brightness) == (0, 1)

    def compute_difference(weather):
        return np.abs(render_crop(darker, weather, cpu) - render_crop(lighter, weather, cpu)).mean()

    assert (
        max(map(compute_difference, ["fog:3", "rain:3", "snow:3"])) < 6 < min(map(compute_difference, ["fog", "rain"]))
    )


def test_condition_key_contains_only_what_changes_the_pixels():
    assert WeatherCondition("snow").key == WeatherCondition("snow:3").key
    assert WeatherCondition("night", "dpt").key == WeatherCondition("night", "ground", illumination="lime").key
    conditions = [
        WeatherCondition("fog"),
        WeatherCondition("fog:3"),
        WeatherCondition("fog", "ground"),
        WeatherCondition("fog", illumination="lime"),
    ]
    assert len({condition.key for condition in conditions}) == 4


def test_weather_name_accepts_upper_case_and_a_space_before_the_severity(tmp_path):
    (tmp_path / "study.yaml").write_text("grid:\n  dataset: cars\n  method: adasp\n  weather: [Fog: 4, rain:2]\n")
    trials = run_cli("sweep", "study.yaml", "--dry-run", "--json").json["trials"]
    assert [trial["train_weather"] for trial in trials] == ["fog:4", "rain:2"]
