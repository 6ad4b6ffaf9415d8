"""A method's auxiliary input: a per-pixel label map that a frozen network predicts for each image.

TVRVI's view masks are the only one. The planner, the runner and the evaluator use it through this module, and do not
know what the network is.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from reid.data.dataset import Dataset
from reid.data.shards import ImageReader, Shard, write_shard
from reid.methods import Method
from reid.models.view_parser import ViewParser
from reid.preprocessing.view_masks import predict_masks
from reid.preprocessing.weather_shards import open_image_reader
from reid.runtime.device import Device
from reid.runtime.task import Task
from reid.storage.hashing import compute_fingerprint
from reid.storage.paths import StoragePath
from reid.view_parsing.source import ParserSource
from reid.weather.conditions import WeatherCondition


class AuxiliarySource(Protocol):
    """Where the frozen network comes from: a `ParserSource`, or a trained model that contains it."""

    @property
    def key(self) -> str: ...

    def load(self, device: Device) -> ViewParser: ...


@dataclass(frozen=True)
class LoadedAuxiliarySource:
    """The network of a method that is in memory."""

    network: ViewParser

    @property
    def key(self) -> str:
        return self.network.key

    def load(self, device: Device) -> ViewParser:
        return device.move_module(self.network)


def find_auxiliary_source(method: Method) -> AuxiliarySource | None:
    return LoadedAuxiliarySource(method.parser) if method.parser else None


def load_auxiliary_weights(method: Method, source: AuxiliarySource | None, device: Device) -> None:
    """Fill in the frozen network of a newly built `method`."""
    if source and method.parser:
        method.parser.load_state_dict(source.load(device).state_dict())


def open_auxiliary_reader(method: Method, dataset: Dataset, condition: WeatherCondition) -> ImageReader | None:
    """Return a reader of the precomputed label maps, or None if `method` has no auxiliary input."""
    if method.parser is None:
        return None
    return open_image_reader(dataset, condition).with_directory(_get_mask_directory(method.parser, dataset, condition))


def extract_view_features(method: Method, embeddings: Tensor) -> Tensor | None:
    """Return the per-view part (N, views, D) of `embeddings` (N, 1 + views, D), if `method` parses views."""
    return embeddings[:, 1:] if method.parser and embeddings.ndim == 3 else None


@dataclass(frozen=True, eq=False, repr=False)
class ParserTask(Task):
    """Trains the view parser on the dataset's own view labels."""

    source: ParserSource

    @property
    def key(self) -> str:
        return self.source.dataset.workspace.get_relative_path(self.source.file)

    def is_complete(self) -> bool:
        # A parser file that the user gave is copied into the workspace before any task starts.
        return bool(self.source.settings.parser) or self.source.file.exists()

    def run(self, device: Device, attempt_id: str) -> None:
        if not self.is_complete():
            self.source.train_and_save(device)


@dataclass(frozen=True, eq=False, repr=False)
class MaskTask(Task):
    """Parses `rows` of `dataset` in `condition`. Masks of the clean images would reveal what the weather hides."""

    source: AuxiliarySource
    dataset: Dataset
    condition: WeatherCondition
    rows: np.ndarray

    @property
    def key(self) -> str:
        shard_names = [file.name for file in self._list_image_shards()]
        return f"masks/{self.source.key}/{self.condition.key}/{compute_fingerprint(shard_names)}"

    def is_complete(self) -> bool:
        if isinstance(self.source, ParserSource) and not self.source.file.exists():
            return False
        return not self._list_missing_shards(self.source.load(Device(torch.device("cpu"))))

    def run(self, device: Device, attempt_id: str) -> None:
        parser = self.source.load(device)
        for image_file, mask_file in self._list_missing_shards(parser):
            shard = Shard(image_file)
            write_shard(mask_file, predict_masks(parser, shard, len(shard), device), {})

    def _list_image_shards(self) -> list[StoragePath]:
        return open_image_reader(self.dataset, self.condition).list_shard_files(self.rows)

    def _list_missing_shards(self, parser: ViewParser) -> list[tuple[StoragePath, StoragePath]]:
        directory = _get_mask_directory(parser, self.dataset, self.condition)
        present = {file.name for file in directory.list_directory()}
        return [(file, directory / file.name) for file in self._list_image_shards() if file.name not in present]


def _get_mask_directory(parser: ViewParser, dataset: Dataset, condition: WeatherCondition) -> StoragePath:
    return dataset.workspace.derived_directory / f"views-{parser.key}-{condition.key}"
