"""Compare with the outputs of the published generator."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from reid.weather import fog, rain
from reid.weather.haze import AIRLIGHT_RANGES, HazeParameters, sample_noise_phases
from reid.weather.packing import upload_arrays
from reid.weather.streaks import build_streak_arrays, render_streaks, sample_layers
from tests.helpers import REFERENCE
from tests.weather.helpers import create_batch, create_crop, open_scene

DIRECTORY = REFERENCE / "weather"
PUBLISHED = json.loads((DIRECTORY / "cases.json").read_text())


@pytest.fixture(params=PUBLISHED["cases"], ids=lambda case: case["name"])
def case(request):
    return request.param


def create_case_batch(case, device):
    crop = create_crop(open_scene(case["name"]), "0", np.load(DIRECTORY / f"{case['name']}.depth.npy"))
    assert crop.brightness == case["brightness_class"]
    return create_batch([crop], device)


def assert_close_to_published(pixels, case, weather):
    expected = np.asarray(Image.open(DIRECTORY / f"{case['name']}.{weather}.png"))
    actual = pixels[0].permute(1, 2, 0)[: expected.shape[0], : expected.shape[1]].numpy()
    assert np.abs(actual - expected).mean() < (2.5 if case["reaches_fog_layer"] else 1.0)


def test_fog_matches_published_output(case, cpu):
    brightness_class, values, transform = case["brightness_class"], case["fog"], fog.PublishedFog()
    assert fog.VISIBILITY_BY_CLASS[brightness_class] == values["visibility"]
    assert AIRLIGHT_RANGES[brightness_class][0] <= values["airlight"] <= AIRLIGHT_RANGES[brightness_class][1]
    for seed in range(5):
        batch, phases = create_case_batch(case, cpu), sample_noise_phases(np.random.default_rng(seed))
        haze = HazeParameters(fog.DIMMING_BY_CLASS[brightness_class], values["visibility"], values["airlight"], phases)
        parameters = upload_arrays(transform.build_parameters(batch.metadata, [haze]), cpu)
        assert_close_to_published(transform.render(batch, parameters), case, "fog")


def test_rain_matches_published_output(case, cpu):
    brightness_class, values, transform = case["brightness_class"], case["rain"], rain.PublishedRain()
    batch, phases = create_case_batch(case, cpu), sample_noise_phases(np.random.default_rng(0))
    texture = torch.tensor(np.array(Image.open(DIRECTORY / f"{case['name']}.streaks.png").convert("L"))).float()
    height, width = batch.metadata.padded_size
    textures = F.pad(texture, (0, width - texture.shape[1], 0, height - texture.shape[0]))[None]
    # At night the visibility must come from the depth, not from the sampled value.
    visibility = values["visibility"] if brightness_class else 1500
    haze = HazeParameters(rain.DIMMING_BY_CLASS[brightness_class], visibility, values["airlight"], phases)
    parameters = upload_arrays(transform.build_parameters(batch.metadata, [haze], [values["opacity"]]), cpu)
    assert_close_to_published(transform.composite(batch, parameters, textures), case, "rain")


def test_render_streaks_matches_published_statistics(cpu):
    rng = np.random.default_rng(0)
    textures = render_streaks(upload_arrays(build_streak_arrays([sample_layers(rng) for _ in range(192)]), cpu))
    statistics = {
        "layer_mean": textures.mean(),
        "layer_std": textures.flatten(1).std(1).mean(),
        "share_above_32": (textures > 32).float().mean(),
        "abs_step_across": textures.diff(dim=2).abs().mean(),
        "abs_step_down": textures.diff(dim=1).abs().mean(),
    }
    for name, value in statistics.items():
        assert value.item() == pytest.approx(PUBLISHED["streak_statistics"][name]["mean"], rel=0.1), name
