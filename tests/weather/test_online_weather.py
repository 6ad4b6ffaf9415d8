import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torch.utils._python_dispatch import TorchDispatchMode

from reid.data.codec import resize_images
from reid.runtime.device import Device
from reid.weather.conditions import WeatherCondition
from reid.weather.registry import WEATHERS
from reid.weather.rendering import WeatherGroup, apply_weather, prepare_weather
from tests.helpers import TINY, format_set_options, run_cli
from tests.weather.helpers import create_crop, create_pixels, open_scene, prepare_batch, render_jpegs

ALL_WEATHERS = ["clean", "fog", "rain", "fog:2", "rain:1", "rain:5", "snow", "night", "motion"]


@pytest.mark.parametrize("size", [(48, 48), (256, 256), (64, 160)])
@pytest.mark.parametrize("weather", WEATHERS)
def test_online_weather_approximates_stored_weather(weather, size, cpu):
    image = open_scene("day").resize((128, 96))
    crop, clean = create_crop(image), resize_images([image], size, "bilinear")
    (jpeg,) = render_jpegs([crop], WeatherCondition(weather, "ground"), cpu)
    stored = resize_images([Image.open(io.BytesIO(jpeg))], size, "bilinear").astype(float)
    prepared = prepare_batch([weather], size, cpu, np.random.default_rng([1, 0, *weather.encode()]), crop.brightness)
    online = apply_weather(torch.from_numpy(clean), prepared, cpu).numpy()
    errors = [np.abs(ndimage.uniform_filter(stored - pixels, (1, 3, 3, 1))).mean() for pixels in (online, clean)]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("kind", WEATHERS)
def test_mixed_severities_in_one_group_match_separate_calls(kind, cpu):
    def render_severities(severities):
        (group,) = prepare_batch([f"{kind}:{severity}" for severity in severities], (40, 40), cpu).groups
        group = WeatherGroup(*group[:3], [np.random.default_rng(severity) for severity in severities])
        return apply_weather(create_pixels(len(severities), (40, 40)), prepare_weather([group], False, cpu), cpu)

    severities = (5, 1, 4, 2, 3)
    assert torch.equal(render_severities(severities), torch.cat([render_severities([level]) for level in severities]))


def test_apply_weather_changes_only_the_weathered_images(cpu):
    pixels = create_pixels(3, (32, 32))
    output = apply_weather(pixels, prepare_batch(["night", "clean", "fog"], (32, 32), cpu), cpu)
    assert torch.equal(pixels, create_pixels(3, (32, 32)))
    assert (output != pixels).flatten(1).any(1).tolist() == [True, False, True]


def test_apply_weather_uploads_once_and_never_reads_from_the_device():
    """A meta tensor takes the GPU's code path, and raises if the host reads its values."""
    uploads = []

    class UploadRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if operator is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
                uploads.append(result)
            return result

    device, pixels = Device(torch.device("meta")), create_pixels(len(ALL_WEATHERS), (32, 48)).to("meta")
    prepared = prepare_batch(ALL_WEATHERS, (32, 48), device)
    apply_weather(pixels, prepared, device)  # Uploads the cached constants.
    with UploadRecorder():
        apply_weather(pixels, prepared, device)
    assert len(uploads) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(64, 96), (256, 256)])
def test_online_weather_is_the_same_on_a_gpu(size, cpu):
    weathers, gpu = ALL_WEATHERS * 2, Device.select("cuda")
    pixels = create_pixels(len(weathers), size)
    expected = apply_weather(pixels, prepare_batch(weathers, size, cpu), cpu)
    actual = apply_weather(pixels.cuda(), prepare_batch(weathers, size, gpu), gpu).cpu()
    assert (actual.float() - expected).abs().mean((1, 2, 3)).max() < 0.5


def test_mixed_weather_is_evaluated_clean_and_in_each_weather():
    def run_training(**overrides):
        options = format_set_options(TINY | overrides)
        return run_cli("train", "--dataset=synthetic", "--method=baseline", "--weather=mixed", "--json", *options)

    first = run_training(mix=["snow:2", "motion"]).json
    assert [row["test_weather"] for row in first["results"]] == ["clean", "snow:2", "motion"]
    assert run_training(mix=["motion", "snow:2"]).json["trial"] == first["trial"] != run_training().json["trial"]
    assert "a weather besides clean" in run_training(mix=["clean"]).user_error
    assert "take 1 to 5" in run_training(mix=["fog:6"]).user_error
    assert "Did you mean 'fog'" in run_training(mix=["fgo"]).user_error
    assert "only for training" in run_training(**{"evaluate.weather": "mixed"}).user_error
