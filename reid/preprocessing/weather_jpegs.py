"""Decode images, apply a weather condition at their own resolution, and encode them as JPEG."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
from torch import Tensor

from reid.data.codec import decode_padded, encode_unpadded
from reid.data.decode_pool import get_decode_pool
from reid.data.prefetch import prefetch_batches
from reid.runtime.device import Device
from reid.utils.concurrency import map_in_threads
from reid.weather.batch import BatchMetadata, get_bucket_size
from reid.weather.conditions import WeatherCondition
from reid.weather.limits import validate_image_sizes
from reid.weather.names import split_weather
from reid.weather.rendering import PreparedWeather, WeatherGroup, apply_weather, prepare_weather

JPEG_QUALITY = 75
MIN_PIXELS_PER_IMAGE = 2**15  # Limits the batch size of small crops, whose rain textures are still 256 x 256.


class Crop(NamedTuple):
    encoded: bytes
    size: tuple[int, int]  # (height, width)
    brightness: int
    hash: str
    depth: np.ndarray | None = None  # Meters, at any resolution. None selects the ground plane.


def prepare_crops(crops: Sequence[Crop], condition: WeatherCondition, device: Device) -> PreparedWeather:
    """Sample the weather of `crops`, which share one bucket.

    A crop's generator is seeded by its hash, the weather seed and the kind, so all severities share their samples.
    """
    kind, severity = split_weather(condition.weather)
    sizes = np.array([crop.size for crop in crops])
    depth_maps = [crop.depth for crop in crops if crop.depth is not None]
    metadata = BatchMetadata(
        padded_size=get_bucket_size(*crops[0].size),
        sizes=sizes,
        source_sizes=sizes,
        brightness_classes=np.array([crop.brightness for crop in crops]),
        severities=np.full(len(crops), severity or 0),
        depth_maps=np.array(depth_maps, np.float16) if depth_maps else None,
    )
    generators = [np.random.default_rng([int(crop.hash, 16), condition.seed, *kind.encode()]) for crop in crops]
    group = WeatherGroup(condition.get_transform_class(condition.weather), np.arange(len(crops)), metadata, generators)
    # A user's transform gets one unpadded image per call, so that not even rounding depends on the batch.
    groups = [group] if group.is_builtin else [group.select_images(index) for index in group.indices[:, None]]
    return prepare_weather(groups, condition.uses_lime, device)


def render_weather_jpegs(
    sizes: Sequence[tuple[int, int]], load: Callable[[int], Crop], condition: WeatherCondition, device: Device
) -> Iterator[tuple[int, bytes]]:
    """Yield `(index, jpeg)` for every image, ordered by bucket.

    Args:
        sizes: The (height, width) of each image.
        load: Returns the image at an index. It is called from decoding threads.
        condition: A condition for which `is_generated` is true.
        device: The device that renders the weather.
    """
    validate_image_sizes(sizes, condition.uses_lime)
    batches, decode_pool = _split_by_bucket(sizes, device.weather_batch_pixels), get_decode_pool(device)

    def decode_batch(indices: Sequence[int]) -> tuple[PreparedWeather, list[Tensor]]:
        crops = [load(index) for index in indices]
        pixels = decode_pool(decode_padded, [crop.encoded for crop in crops], *get_bucket_size(*crops[0].size))
        return prepare_crops(crops, condition, device), [pixels]

    def render_batch(prepared: PreparedWeather, pixels: Tensor) -> Callable[[], Tensor]:
        return device.copy_to_host_async(apply_weather(pixels, prepared, device))

    def encode_batch(batch: tuple[Sequence[int], Callable[[], Tensor]]) -> list[bytes]:
        indices, wait_for_pixels = batch
        return decode_pool(encode_unpadded, wait_for_pixels(), [sizes[index] for index in indices], JPEG_QUALITY)

    downloads = prefetch_batches(batches, decode_batch, render_batch, device)
    encoded_batches = map_in_threads(encode_batch, zip(batches, downloads, strict=True), device.decode_threads)
    for indices, jpegs in zip(batches, encoded_batches, strict=True):
        yield from zip(indices, jpegs, strict=True)


def _split_by_bucket(sizes: Sequence[tuple[int, int]], pixels_per_batch: int) -> list[Sequence[int]]:
    """Return batches of indices into `sizes`, each with one padded size."""
    buckets = defaultdict(list)
    for index, size in enumerate(sizes):
        buckets[get_bucket_size(*size)].append(index)
    batches: list[Sequence[int]] = []
    for padded_size, indices in buckets.items():
        batches += batched(indices, max(1, pixels_per_batch // max(math.prod(padded_size), MIN_PIXELS_PER_IMAGE)))
    return batches
