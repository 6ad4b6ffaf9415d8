"""Loads a stage's batches ahead of the training step. All randomness derives from (seed, stage, epoch, step)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from reid.data.augment import RandomEraser, flip_and_shift
from reid.data.batches import Normalizer, map_images
from reid.data.codec import decode_augmented
from reid.data.dataset import Dataset
from reid.data.decode_pool import get_decode_pool
from reid.data.prefetch import HostArrays, prefetch_batches
from reid.data.protocol import encode_labels
from reid.data.sampling import TrainingLabels
from reid.data.shards import ImageReader, read_images
from reid.methods import Clock, Method, Stage, TrainingBatch
from reid.methods.stage import create_training_batch
from reid.preprocessing.weather_shards import open_image_reader
from reid.runtime.device import Device
from reid.training.online_weather import OnlineWeatherAugmentation
from reid.weather.conditions import WeatherCondition
from reid.weather.names import split_weather
from reid.weather.rendering import PreparedWeather, apply_weather


@dataclass(frozen=True)
class TrainingSet:
    """The N training images of a dataset in one weather condition.

    Attributes:
        images: Encoded images, indexed by dataset row.
        rows: The dataset row of each training image, (N,).
        labels: The labels of each training image.
        online_weather: Applies weather to each batch, if the condition is `mixed`.
        masks: Precomputed view masks, indexed like `images`.
    """

    images: ImageReader
    rows: np.ndarray
    labels: TrainingLabels
    online_weather: OnlineWeatherAugmentation | None = None
    masks: ImageReader | None = None

    @classmethod
    def from_dataset(cls, dataset: Dataset, condition: WeatherCondition, attribute_columns: Sequence[str] = ()) -> Self:
        rows = dataset.train_rows
        labels = TrainingLabels(
            identities=encode_labels(dataset.index["identity"].take(rows)),
            cameras=encode_labels(dataset.index["camera"].take(rows)),
            attributes={name: dataset.encode_attribute(name)[rows] for name in attribute_columns},
        )
        online_weather = OnlineWeatherAugmentation(dataset, condition) if condition.mix else None
        return cls(open_image_reader(dataset, condition), rows, labels, online_weather)


class BatchPlan(NamedTuple):
    clock: Clock
    indices: np.ndarray  # Indices into the training set.
    ends_epoch: bool


class BatchContext(NamedTuple):
    """What a loader thread passes to the device step, besides its arrays."""

    plan: BatchPlan
    weather_indices: list[int]  # Indices into the mix.
    weather: PreparedWeather | None = None


class LoadedBatch(NamedTuple):
    clock: Clock
    data: TrainingBatch
    ends_epoch: bool


class TrainLoader:
    """Samples, decodes, uploads and augments the batches of `stage`. `seed` identifies the trial and the stage."""

    def __init__(self, method: Method, stage: Stage, data: TrainingSet, seed: list[int], device: Device) -> None:
        self._method, self._stage, self._data, self._seed, self._device = method, stage, data, seed, device
        self._shape = method.settings.image_shape
        self._normalize = Normalizer(method.preprocessing, device)
        self._erase = RandomEraser(method.augmentation, device.target)
        self._decode_pool = get_decode_pool(device)
        self._append_channels: Callable[[Tensor], Tensor] = method.append_input_channels
        if device.uses_tuned_path and device.experimental and device.compiles is not False:
            # A view parser runs on every batch of online weather. Compiling fuses its norms and activations.
            self._append_channels = torch.compile(method.append_input_channels, dynamic=False)
        # A user's hook may read state that earlier steps change, so it cannot run ahead in a loader thread.
        self._prefetches_weather = method.weathers.__module__.startswith("reid.methods.")
        self._precomputed = None
        if stage.precompute:
            self._precomputed = map_images(
                stage.precompute, data.images, data.rows, self._shape, method.preprocessing, device
            )

    def iterate_batches(self, epoch: int, step: int) -> Iterator[LoadedBatch]:
        """Yield the batches from the start of `epoch`, whose first step is `step`, to the end of the stage."""
        return prefetch_batches(self._iterate_plans(epoch, step), self._load_batch, self._prepare_batch, self._device)

    def _iterate_plans(self, first_epoch: int, step: int) -> Iterator[BatchPlan]:
        # An estimate if epochs differ in length, as PKSampler's do by a step or two.
        step_count = self._stage.epochs * len(self._sample_epoch(0))
        for epoch in range(first_epoch, self._stage.epochs):
            batches = self._sample_epoch(epoch)
            for index, indices in enumerate(batches):
                clock = Clock(epoch, self._stage.epochs, step, step_count)
                yield BatchPlan(clock, np.asarray(indices), ends_epoch=index == len(batches) - 1)
                step += 1

    def _sample_epoch(self, epoch: int) -> list[np.ndarray]:
        return self._stage.sampler(self._data.labels, np.random.default_rng([*self._seed, epoch]))

    def _create_step_rng(self, clock: Clock, *stream: int) -> np.random.Generator:
        # NumPy ignores a seed's trailing zeros, so without the + 1, step 0 would repeat the sampler's stream.
        return np.random.default_rng([*self._seed, clock.epoch, clock.step + 1, *stream])

    def _load_batch(self, plan: BatchPlan) -> tuple[BatchContext, HostArrays]:
        if self._precomputed is not None:
            return BatchContext(plan, [0] * len(plan.indices)), []
        rows, augmentation = self._data.rows[plan.indices], self._method.augmentation
        pixels, rng = self._decode_pool(
            decode_augmented,
            read_images(self._data.images, rows),
            self._shape,
            self._method.preprocessing.train_resize,
            read_images(self._data.masks, rows),
            augmentation.auto_augment,
            self._create_step_rng(plan.clock),
        )
        context = self._sample_weather(plan) if self._prefetches_weather else BatchContext(plan, [0] * len(rows))
        return context, [pixels, augmentation.sample_parameters(len(rows), self._shape, rng)]

    def _sample_weather(self, plan: BatchPlan) -> BatchContext:
        rows = self._data.rows[plan.indices]
        if not (online_weather := self._data.online_weather):
            return BatchContext(plan, [0] * len(rows))
        rng = self._create_step_rng(plan.clock, 1)
        weathers = self._method.weathers(online_weather.mix, len(rows), rng)
        prepared = online_weather.prepare(rows, weathers, rng, self._shape, self._device)
        return BatchContext(plan, [find_mix_index(weather, online_weather.mix) for weather in weathers], prepared)

    def _prepare_batch(self, context: BatchContext, *tensors: Tensor) -> LoadedBatch:
        if self._precomputed is None and not self._prefetches_weather:
            context = self._sample_weather(context.plan)
        plan, weather_indices, weather = context
        if self._precomputed is not None:
            images = self._precomputed.index_select(0, self._device.create_tensor(plan.indices, np.int64))
        else:
            pixels, parameters = tensors
            if weather:
                pixels = apply_weather(pixels, weather, self._device)
                with self._device.autocast():
                    pixels = self._append_channels(pixels)
            images = self._erase(self._normalize(flip_and_shift(pixels, parameters)), parameters)
        batch = create_training_batch(images, self._data.labels, plan.indices, weather_indices, self._device)
        return LoadedBatch(plan.clock, batch, plan.ends_epoch)


def find_mix_index(weather: str, mix: tuple[str, ...]) -> int:
    """Return the index in `mix` of `weather`, or else of its kind at any severity, or else -1."""
    if weather in mix:
        return mix.index(weather)
    kinds, kind = [split_weather(entry)[0] for entry in mix], split_weather(weather)[0]
    return kinds.index(kind) if kind in kinds else -1
