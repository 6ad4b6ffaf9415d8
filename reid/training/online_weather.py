"""Online weather augmentation: new weather for each training batch, rendered on the device at the network's size."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from reid.data.dataset import Dataset
from reid.preprocessing.depth import unpack_depth
from reid.preprocessing.weather_shards import open_depth_reader
from reid.runtime.device import Device
from reid.weather.batch import BatchMetadata
from reid.weather.conditions import WeatherCondition
from reid.weather.names import CLEAN, split_weather
from reid.weather.rendering import PreparedWeather, WeatherGroup, prepare_weather


class OnlineWeatherAugmentation:
    def __init__(self, dataset: Dataset, condition: WeatherCondition) -> None:
        self.mix, self._condition = condition.mix, condition
        self._source_sizes = np.stack([dataset.index[column].to_numpy() for column in ("height", "width")], axis=1)
        self._brightness_classes = dataset.index["brightness"].to_numpy()
        self._depth_reader = open_depth_reader(dataset) if condition.needs_dpt else None

    def prepare(
        self, rows: np.ndarray, weathers: Sequence[str], rng: np.random.Generator, size: tuple[int, int], device: Device
    ) -> PreparedWeather:
        """Do the host's part of the work, in a loader thread. Pass the result to `apply_weather`.

        Args:
            rows: The dataset row of each image of the batch.
            weathers: The weather name of each image.
            rng: The step's generator, which all images share.
            size: The (height, width) of the batch.
            device: The device that will render the weather.
        """
        parsed_weathers = {name: split_weather(name) for name in set(weathers)}
        severities = np.array([parsed_weathers[name][1] or 0 for name in weathers])
        # A GPU's cost is per call, so the severities of a built-in weather share a group.
        members = defaultdict(list)
        for index, name in enumerate(weathers):
            if name != CLEAN:
                kind, severity = parsed_weathers[name]
                members[kind, severity is not None].append(index)

        groups = []
        for indices in (np.array(members[key]) for key in sorted(members)):
            transform_class = self._condition.get_transform_class(weathers[int(indices[0])])
            metadata = BatchMetadata(
                padded_size=size,
                sizes=np.tile(size, (len(indices), 1)),
                source_sizes=self._source_sizes[rows[indices]],
                brightness_classes=self._brightness_classes[rows[indices]],
                severities=severities[indices],
                depth_maps=self._read_depth_maps(rows[indices]) if transform_class.requires_depth else None,
            )
            group = WeatherGroup(transform_class, indices, metadata, [rng] * len(indices))
            if group.is_builtin:
                groups.append(group)
            else:
                for severity in np.unique(metadata.severities):
                    groups.append(group.select_images(np.flatnonzero(metadata.severities == severity)))
        return prepare_weather(groups, self._condition.uses_lime, device)

    def _read_depth_maps(self, rows: np.ndarray) -> np.ndarray | None:
        if self._depth_reader is None:
            return None
        return np.stack([unpack_depth(self._depth_reader[row]) for row in rows])
