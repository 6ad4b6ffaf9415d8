"""Depth and weather as shards. Each is computed once, from one shard of a dataset, and has that shard's name."""

from dataclasses import dataclass

import numpy as np
import pyarrow.parquet as pq

from reid.data.dataset import Dataset
from reid.data.shards import ImageReader, Shard, write_shard
from reid.preprocessing import depth
from reid.preprocessing.weather_jpegs import Crop, render_weather_jpegs
from reid.runtime.device import Device
from reid.runtime.task import Task
from reid.storage.downloads import Download
from reid.storage.paths import StoragePath
from reid.storage.source_bundle import SourceBundle
from reid.storage.workspace import Workspace
from reid.utils.logging import track_progress
from reid.weather.conditions import WeatherCondition

DEPTH_DIRECTORY = "depth-dpt-v1"

type ImageRequirement = tuple[Dataset, WeatherCondition, np.ndarray]  # Rows of a dataset in a condition.


def get_depth_directory(workspace: Workspace) -> StoragePath:
    return workspace.derived_directory / DEPTH_DIRECTORY


def get_weather_directory(workspace: Workspace, condition: WeatherCondition) -> StoragePath:
    return workspace.derived_directory / condition.key


def list_derived_directories(workspace: Workspace, condition: WeatherCondition) -> list[StoragePath]:
    """Return the directories that hold the depth and the precomputed images of `condition`, where it has them."""
    directories = [get_depth_directory(workspace)] if condition.needs_dpt else []
    return [*directories, get_weather_directory(workspace, condition)] if condition.is_generated else directories


def open_image_reader(dataset: Dataset, condition: WeatherCondition) -> ImageReader:
    """Return a reader of the images of `dataset` in `condition`. Its shards must have been computed."""
    if condition.is_generated:
        return dataset.open_images().with_directory(get_weather_directory(dataset.workspace, condition))
    return dataset.open_weather_copy(condition.weather) if condition.copy else dataset.open_images()


def open_depth_reader(dataset: Dataset) -> ImageReader:
    return dataset.open_images().with_directory(get_depth_directory(dataset.workspace))


@dataclass(frozen=True, eq=False, repr=False)
class ShardTask(Task):
    """Computes the shard `output` from the clean shard `source`, row for row."""

    workspace: Workspace
    source: StoragePath

    @property
    def output(self) -> StoragePath:
        raise NotImplementedError

    @property
    def key(self) -> str:
        return self.workspace.get_relative_path(self.output)

    def is_complete(self) -> bool:
        return self.output.exists()

    def read_image_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the heights and the widths of the images in `source`, without reading the images."""
        with self.source.filesystem.open_input_file(self.source.path) as file:
            heights, widths = pq.ParquetFile(file).read(["height", "width"]).columns
        return heights.to_numpy(), widths.to_numpy()


@dataclass(frozen=True, eq=False, repr=False)
class DepthShardTask(ShardTask):
    @property
    def output(self) -> StoragePath:
        return get_depth_directory(self.workspace) / self.source.name

    def list_downloads(self) -> list[Download]:
        return list(depth.DPT_FILES)

    def run(self, device: Device, attempt_id: str) -> None:
        if self.is_complete():  # Another sweep has computed it since this task was planned.
            return
        shard = Shard(self.source)
        depth_maps = [depth_map.tobytes() for depth_map in depth.estimate_depth(shard, len(shard), device)]
        write_shard(self.output, depth_maps, {"source_hash": shard.read_column("hash")})


@dataclass(frozen=True, eq=False, repr=False)
class WeatherShardTask(ShardTask):
    condition: WeatherCondition

    @property
    def output(self) -> StoragePath:
        return get_weather_directory(self.workspace, self.condition) / self.source.name

    def list_source_bundles(self) -> list[SourceBundle]:
        return list(self.condition.sources)

    def run(self, device: Device, attempt_id: str) -> None:
        if self.is_complete():
            return
        shard = Shard(self.source)
        columns = {name: shard.read_column(name) for name in ("hash", "height", "width", "brightness")}
        sizes = list(zip(columns["height"], columns["width"], strict=True))
        depth_shard = Shard(DepthShardTask(self.workspace, self.source).output) if self.condition.needs_dpt else None

        def load_crop(row: int) -> Crop:
            depth_map = depth.unpack_depth(depth_shard[row]) if depth_shard else None
            return Crop(shard[row], sizes[row], columns["brightness"][row], columns["hash"][row], depth_map)

        jpegs = {}
        with track_progress(f"Making {self.condition.weather}", len(shard)) as advance:
            for row, jpeg in render_weather_jpegs(sizes, load_crop, self.condition, device):
                jpegs[row] = jpeg
                advance(1)
        write_shard(self.output, [jpegs[row] for row in range(len(shard))], {"source_hash": columns["hash"]})
