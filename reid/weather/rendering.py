"""Apply weather to a batch in two steps: `prepare_weather` on the host, then `apply_weather` on the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from reid.errors import UserError, get_first_line
from reid.runtime.device import Device
from reid.storage.source_bundle import format_error_location
from reid.weather.batch import BatchMetadata, Generators, HostArrays
from reid.weather.builtin import BuiltinWeather
from reid.weather.packing import PackedArrays
from reid.weather.transform import WeatherContext, WeatherTransform


class WeatherGroup(NamedTuple):
    """The images of a batch that one call of a transform processes."""

    transform_class: type[WeatherTransform]
    indices: np.ndarray  # (N,): positions in the batch, ascending.
    metadata: BatchMetadata
    generators: Generators

    @property
    def is_builtin(self) -> bool:
        """Whether `render` can replace `forward`. A user's subclass of a built-in weather may override either."""
        return self.transform_class.__module__.startswith("reid.weather.")

    def create_builtin(self) -> BuiltinWeather:
        return cast(BuiltinWeather, self.transform_class())

    def select_images(self, positions: np.ndarray) -> "WeatherGroup":
        """Return the subgroup at `positions`, without padding. Its images must have the same size."""
        metadata = self.metadata.select_images(positions)
        metadata = replace(metadata, padded_size=tuple(metadata.sizes[0].tolist()))
        generators = [self.generators[position] for position in positions]
        return WeatherGroup(self.transform_class, self.indices[positions], metadata, generators)


@dataclass(frozen=True)
class PreparedWeather:
    groups: list[WeatherGroup]
    arrays: PackedArrays  # One dictionary per group.
    use_lime: bool
    is_sampled: bool  # Whether `arrays` includes the built-in weathers' parameters.


def prepare_weather(groups: Sequence[WeatherGroup], use_lime: bool, device: Device) -> PreparedWeather:
    """Sample the parameters of `groups`, in order, into one pinned buffer. It is safe to call from any thread."""
    # With LIME, the brightness classes are computed on the device, and they shift all later samples of a generator.
    is_sampled = not use_lime or not any(
        group.create_builtin().uses_brightness_class for group in groups if group.is_builtin
    )
    dictionaries, prepared_groups = [], []
    for group in groups:
        arrays: HostArrays = {"image_indices": group.indices}
        if not group.is_builtin:
            # `forward` samples later, and needs a separate generator for each image.
            generators = [np.random.default_rng(rng.integers(2**63)) for rng in group.generators]
            prepared_groups.append(group._replace(generators=generators))
        else:
            prepared_groups.append(group)
            if is_sampled:
                arrays |= group.create_builtin().sample_parameters(group.metadata, group.generators)
        dictionaries.append(arrays)
    return PreparedWeather(prepared_groups, PackedArrays.pack(dictionaries, device), use_lime, is_sampled)


@torch.no_grad()
def apply_weather(pixels: Tensor, prepared: PreparedWeather, device: Device) -> Tensor:
    """Return a weathered copy of the uint8 `pixels` (B, H, W, 3) on `device`. Images in no group are unchanged."""
    output = pixels.clone()
    for group, parameters in zip(prepared.groups, prepared.arrays.upload(device), strict=True):
        height, width = group.metadata.padded_size
        region, indices = output[:, :height, :width], parameters["image_indices"]
        planes = region.index_select(0, indices).permute(0, 3, 1, 2)
        planes = planes.to(torch.float32, memory_format=torch.contiguous_format)
        if group.is_builtin:
            transform = group.create_builtin()
            batch = transform.create_batch(planes, group.metadata, prepared.use_lime)
            if prepared.is_sampled:
                weathered = transform.render(batch, parameters)
            else:
                weathered = transform.sample_and_render(batch, group.generators, device)
        else:
            weathered = _run_forward(group, planes.div_(255), prepared.use_lime, device).mul(255).round_()
        clamped = weathered.clamp_(0, 255).permute(0, 2, 3, 1)
        region.index_copy_(0, indices, clamped.to(torch.uint8, memory_format=torch.contiguous_format))
    return output


def _run_forward(group: WeatherGroup, images: Tensor, use_lime: bool, device: Device) -> Tensor:
    """Call a user's transform, and check its result."""
    transform_class, expected_shape = group.transform_class, images.shape
    context = WeatherContext(group.metadata, group.generators, device, transform_class.requires_depth, use_lime)
    transform = _get_transform(transform_class, device.target)
    call = f"{transform_class.__name__}.forward at severity {context.severity}"
    with _report_user_errors(f"{call}, on images of shape {tuple(expected_shape)},"):
        result = transform(images, context)
    if not (isinstance(result, Tensor) and result.is_floating_point() and result.shape == expected_shape):
        actual = f"{result.dtype} {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise UserError(f"{call} must return a float tensor of shape {tuple(expected_shape)}, but returned {actual}.")
    if result.isnan().any():
        raise UserError(f"{call} returned NaN.")
    return result.float()


def _get_transform(transform_class: type[WeatherTransform], target: torch.device) -> WeatherTransform:
    """Return the shared instance of `transform_class` on `target`. Random initial weights are the same everywhere."""
    # The class holds its instances, so their GPU memory is freed when a worker unloads the user's module.
    instances = transform_class._instances
    if target not in instances:
        with _report_user_errors(f"{transform_class.__name__}()"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            instances[target] = transform_class().to(target).eval()
    return instances[target]


@contextmanager
def _report_user_errors(call: str) -> Iterator[None]:
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        location = format_error_location(error)
        cause = f"{type(error).__name__}: {get_first_line(error)}"
        raise UserError(f"{call} failed: {cause}" + (f" ({location})" if location else "")) from error
