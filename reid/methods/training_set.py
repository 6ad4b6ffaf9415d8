"""What a method knows about its training set while it is built."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class TrainingSetInfo:
    """The sizes and label names of a training set. It is stored with the model, which rebuilds without the data.

    Attributes:
        identity_count: Number of identities. `TrainingBatch.labels` is below it.
        image_count: Number of images. `TrainingBatch.indices` is below it.
        cameras: The name of each value of `TrainingBatch.cameras`. A dataset without cameras has one.
        weathers: The name of each value of `TrainingBatch.weathers`.
        attributes: For each requested text column, the name of each value of its tensor. Empty for numeric columns.
        dataset: Name of the dataset.
    """

    identity_count: int
    image_count: int = 1
    cameras: tuple[str, ...] = ("",)
    weathers: tuple[str, ...] = ("clean",)
    attributes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    dataset: str = ""

    @property
    def camera_count(self) -> int:
        """The number of training cameras, which is also the label of an unknown camera."""
        return len(self.cameras)

    def encode_cameras(self, dataset: str, cameras: Iterable[str]) -> np.ndarray:
        """Return the int64 label of each name in `cameras`.

        The label is `camera_count` for a camera that is not in the training set, and for every camera of another
        `dataset`, where the same name means a different camera.
        """
        labels = {name: label for label, name in enumerate(self.cameras)} if dataset == self.dataset else {}
        return np.array([labels.get(name, self.camera_count) for name in cameras], np.int64)
