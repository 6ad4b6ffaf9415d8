"""Base class of the built-in weathers, which split their work between the host and the device."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from reid.runtime.device import Device
from reid.weather.batch import (
    HEIGHT_AXIS,
    WIDTH_AXIS,
    BatchMetadata,
    DeviceTensors,
    Generators,
    HostArrays,
    WeatherBatch,
    gather_pixels,
    get_bucket_size,
)
from reid.weather.lime import estimate_illumination
from reid.weather.packing import upload_arrays
from reid.weather.transform import WeatherContext, WeatherTransform


class BuiltinWeather(WeatherTransform):
    """A weather that also accepts padded batches of mixed sizes and severities, in two phases.

    `sample_parameters` runs on the host, ahead of time, in a loader thread. `render` only launches device kernels.
    Stored shards and trial ids depend on the order of the random samples and of the floating-point operations, so a
    change to either requires a new `conditions.VERSION`.
    """

    uses_brightness_class: ClassVar[bool] = False  # Whether `sample_parameters` reads `brightness_classes`.

    def sample_parameters(self, metadata: BatchMetadata, generators: Generators) -> HostArrays:
        """Return every array that `render` reads."""
        raise NotImplementedError

    def render(self, batch: WeatherBatch, parameters: DeviceTensors) -> Tensor:
        """Return weathered pixels (B, 3, H, W), which the caller clamps to [0, 255] and truncates to integers."""
        raise NotImplementedError

    def create_batch(self, pixels: Tensor, metadata: BatchMetadata, use_lime: bool) -> WeatherBatch:
        lime_map = estimate_illumination(pixels) if use_lime and self.requires_depth else None
        return WeatherBatch(pixels, metadata, lime_map)

    def sample_and_render(self, batch: WeatherBatch, generators: Generators, device: Device) -> Tensor:
        """Run both phases. With LIME, this waits for the device if sampling needs the brightness classes."""
        metadata = batch.metadata
        if batch.lime_map is not None and self.uses_brightness_class:
            masks = upload_arrays(metadata.get_valid_masks(), device)
            bins = (4 * batch.lime_map).byte().clamp_(max=3)
            is_valid = masks["valid_rows"] & masks["valid_columns"]
            counts = torch.stack([((bins == index) & is_valid).sum((1, 2)) for index in range(4)], dim=1)
            metadata = replace(metadata, brightness_classes=counts.argmax(1).cpu().numpy())
        return self.render(batch, upload_arrays(self.sample_parameters(metadata, generators), device))

    def forward(self, images: Tensor, context: WeatherContext) -> Tensor:
        if self.requires_depth:
            context.validate_has_depth()
        height, width = images.shape[2:]
        metadata = replace(context.metadata, padded_size=get_bucket_size(height, width))
        indices = {"rows": metadata.get_source_indices(HEIGHT_AXIS), "columns": metadata.get_source_indices(WIDTH_AXIS)}
        pixels = gather_pixels(images, *upload_arrays(indices, context.device).values())
        batch = self.create_batch(pixels.mul_(255).clamp_(0, 255).round_(), metadata, context.use_lime)
        weathered = self.sample_and_render(batch, context.generators, context.device)
        return weathered[..., :height, :width].clamp(0, 255).floor_().div_(255)
