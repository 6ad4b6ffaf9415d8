from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from reid.data.codec import decode_padded, resize_images
from reid.data.images import classify_brightness, decode_image, encode_png
from reid.preprocessing.weather_jpegs import Crop, prepare_crops, render_weather_jpegs
from reid.training.online_weather import OnlineWeatherAugmentation
from reid.weather.batch import WeatherBatch, get_bucket_size
from reid.weather.conditions import WeatherCondition
from reid.weather.rendering import apply_weather
from tests.helpers import REFERENCE, create_two_camera_rows, run_cli, write_csv


def open_scene(name):
    return Image.open(REFERENCE / f"weather/{name}.png").convert("RGB")


def create_crop(image, content_hash="1", depth=None):
    return Crop(encode_png(image), image.size[::-1], classify_brightness(image), content_hash, depth)


def decode_crop(crop):
    return np.asarray(decode_image(crop.encoded))


def _decode_batch(crops):
    return decode_padded([crop.encoded for crop in crops], *get_bucket_size(*crops[0].size))


def create_batch(crops, device):
    (group,) = prepare_crops(crops, WeatherCondition("night"), device).groups
    return WeatherBatch(_decode_batch(crops).permute(0, 3, 1, 2).contiguous().float(), group.metadata)


def render_pixels(crops, condition, device):
    """Return the weathered uint8 pixels of `crops`, which share one bucket, before JPEG encoding."""
    pixels = device.copy_to_device(_decode_batch(crops))
    images = apply_weather(pixels, prepare_crops(crops, condition, device), device).cpu().numpy()
    return [image[: crop.size[0], : crop.size[1]] for image, crop in zip(images, crops, strict=True)]


def render_jpegs(crops, condition, device):
    jpegs = dict(render_weather_jpegs([crop.size for crop in crops], crops.__getitem__, condition, device))
    return [jpegs[index] for index in range(len(crops))]


def import_cars(directory, **counts):
    labels_file = write_csv(directory / "labels.csv", create_two_camera_rows(directory, **counts))
    run_cli("data", "import", labels_file, "--name", "cars").check()


def prepare_batch(weathers, size, device, rng=None, brightness_class=2, sources=()):
    """Prepare weather for a batch whose source crops are all 96 x 128."""
    index = pa.table({"height": [96], "width": [128], "brightness": [brightness_class]})
    condition = WeatherCondition("mixed", "ground", mix=tuple(weathers), sources=sources)
    augmentation = OnlineWeatherAugmentation(SimpleNamespace(index=index), condition)
    return augmentation.prepare(np.zeros(len(weathers), int), weathers, rng or np.random.default_rng(0), size, device)


def create_pixels(count, size):
    return torch.from_numpy(resize_images([open_scene("day")] * count, size, "bilinear"))
