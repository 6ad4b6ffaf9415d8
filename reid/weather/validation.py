"""Check that a user's weather is a pure function of each image, before any shard or trial depends on it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reid.errors import UserError
from reid.runtime.device import Device
from reid.weather.batch import BatchMetadata
from reid.weather.names import SEVERITIES
from reid.weather.rendering import WeatherGroup, apply_weather, prepare_weather
from reid.weather.transform import WeatherTransform

PROBE_SIZE = (64, 96)
PROBE_MEANS = (30, 100, 160, 220)  # One probe image per brightness class.
MAX_ROUNDING_FRACTION = 0.01  # Batched kernels may round this fraction of the values differently.


def validate_transform(transform_class: type[WeatherTransform]) -> None:
    """Raise `UserError` if `forward` fails, is not deterministic, or depends on the batch, at any severity."""
    name = transform_class.__name__
    if transform_class.forward is WeatherTransform.forward:
        raise UserError(f"{name} must define forward(self, images, context).")
    all_indices = np.arange(len(PROBE_MEANS))
    for severity in SEVERITIES:
        batched = _render_probes(transform_class, severity, all_indices)
        if not torch.equal(batched, _render_probes(transform_class, severity, all_indices)):
            raise UserError(
                f"{name}.forward gave two different results for the same input at severity {severity}. Take random "
                "numbers only from context.sample_uniform and context.sample_noise, and keep no state between calls."
            )
        separate = torch.cat([_render_probes(transform_class, severity, index) for index in all_indices[:, None]])
        if (batched != separate).float().mean() > MAX_ROUNDING_FRACTION:
            raise UserError(
                f"{name}.forward depends on the batch: at severity {severity}, an image's result changes with the "
                "other images. Reduce over each image separately, as in images.mean((1, 2, 3), keepdim=True)."
            )


def _render_probes(transform_class: type[WeatherTransform], severity: int, indices: np.ndarray) -> Tensor:
    """Return the weathered probe images at `indices`, as uint8 (len(indices), H, W, 3)."""
    rng, device = np.random.default_rng(0), Device(torch.device("cpu"))
    coarse = np.reshape(PROBE_MEANS, (-1, 1, 1, 1)) + rng.uniform(-30, 30, (len(PROBE_MEANS), 3, 8, 8))
    pixels = F.interpolate(torch.from_numpy(coarse), PROBE_SIZE, mode="bilinear").byte().permute(0, 2, 3, 1)
    depth_maps = rng.uniform(0.2, 1, (len(PROBE_MEANS), 8, 8)) * np.reshape(PROBE_MEANS, (-1, 1, 1))
    sizes = np.tile(PROBE_SIZE, (len(indices), 1))
    severities = np.full(len(indices), severity)
    metadata = BatchMetadata(PROBE_SIZE, sizes, sizes, indices, severities, depth_maps[indices].astype(np.float16))
    generators = [np.random.default_rng(index) for index in indices]
    group = WeatherGroup(transform_class, np.arange(len(indices)), metadata, generators)
    return apply_weather(pixels[indices], prepare_weather([group], False, device), device)
