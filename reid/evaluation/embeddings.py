"""Embeddings of a dataset's images in one weather condition."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from reid.data.dataset import Dataset
from reid.evaluation.embedder import embed_images
from reid.methods import Method
from reid.preprocessing.auxiliary_inputs import open_auxiliary_reader
from reid.preprocessing.weather_shards import open_image_reader
from reid.runtime.device import Device
from reid.weather.conditions import WeatherCondition


@dataclass(frozen=True)
class DatasetEmbeddings:
    """Embeddings addressed by row of the dataset index. Rows with the same network input share one embedding."""

    rows: np.ndarray  # Sorted.
    indices: np.ndarray  # The embedding of `rows[i]` is `embeddings[indices[i]]`.
    embeddings: Tensor

    @classmethod
    def compute(
        cls,
        method: Method,
        dataset: Dataset,
        condition: WeatherCondition,
        rows: np.ndarray,
        device: Device,
        with_cameras: bool = True,
    ) -> Self:
        """Run `method`, which must be on `device` and in eval mode, over the sorted `rows` in `condition`.

        If `with_cameras` is false, a method that embeds cameras gets every camera as unknown.
        """
        reader = open_image_reader(dataset, condition)
        input_keys, cameras = reader.get_addresses(rows), None
        if method.embeds_cameras and with_cameras:
            cameras = method.training_set.encode_cameras(dataset.label, dataset.index["camera"].take(rows).to_pylist())
            input_keys = np.unique(input_keys, return_inverse=True)[1] << 32 | cameras
        _, first_indices, indices = np.unique(input_keys, return_index=True, return_inverse=True)
        cameras = None if cameras is None else cameras[first_indices]
        masks = open_auxiliary_reader(method, dataset, condition)
        return cls(rows, indices, embed_images(method, reader, rows[first_indices], device, masks, cameras))

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        """Return the float32 embeddings of `rows`, shape (len(rows), ...), on the device that computed them."""
        return self.embeddings[torch.from_numpy(self.indices[np.searchsorted(self.rows, rows)])]
