"""Estimate scene depth with MiDaS DPT-Large."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch

from reid.data.batches import Normalizer, Preprocessing, load_resized_batches
from reid.data.shards import ImageSource
from reid.runtime.device import Device
from reid.storage.downloads import HubFile
from reid.utils.logging import get_logger, track_progress

logger = get_logger(__name__)

DPT_FILES = (HubFile("Intel/dpt-large", "config.json"), HubFile("Intel/dpt-large", "model.safetensors"))
INPUT_SIDE = 384
STORED_SIDE = 96
METERS_TIMES_DISPARITY = 1.2 * 0.54 * 721.09
CPU_SECONDS_PER_IMAGE = 5


def warn_if_slow(image_count: int, core_count: int) -> None:
    """Log the estimated duration of depth estimation for `image_count` images on `core_count` CPU cores."""
    minutes = image_count * CPU_SECONDS_PER_IMAGE / core_count / 60
    estimate = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{max(1, round(minutes))} min"
    logger.warning(
        f"DPT depth for {image_count:,} images will take about {estimate} on {core_count} CPU cores. The depth "
        "source `ground` takes no time, but is not the published protocol."
    )


def estimate_depth(images: ImageSource, count: int, device: Device, network: Any = None) -> list[np.ndarray]:
    """Return a (96, 96) float16 depth map in meters for each of the first `count` of `images`.

    `network` replaces the pretrained model, so that benchmarks need no download.
    """
    normalize = Normalizer(Preprocessing(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)), device)
    # On a CPU, batching is no faster, and batch size 1 makes the result independent of the other images.
    batches = load_resized_batches(images, range(count), 32 if device.is_gpu else 1, INPUT_SIDE, "bilinear", device)
    depth_maps = []
    with (
        nullcontext(network) if network else _use_pretrained_network(device) as network,
        track_progress("Depth", count) as advance,
        torch.no_grad(),
        device.autocast(),
    ):
        for pixels in batches:
            depth_maps.append(convert_to_meters(network(pixel_values=normalize(pixels)).predicted_depth.float()))
            advance(len(pixels))
    return list(torch.cat(depth_maps).cpu().numpy())


def unpack_depth(stored: bytes) -> np.ndarray:
    """Convert a value of a depth shard to a (96, 96) float16 map in meters."""
    return np.frombuffer(stored, np.float16).reshape(STORED_SIDE, STORED_SIDE)


def convert_to_meters(disparity: torch.Tensor) -> torch.Tensor:
    """Subsample `disparity` (B, 384, 384), and convert it to float16 depth (B, 96, 96) of at most 255 meters."""
    step = INPUT_SIDE // STORED_SIDE
    sampled = disparity[:, step // 2 :: step, step // 2 :: step]
    return (METERS_TIMES_DISPARITY / (sampled.clamp(min=0) + 0.001)).clamp(max=255).half()


@contextmanager
def _use_pretrained_network(device: Device) -> Iterator[Any]:
    """Between calls the network stays in host memory, so that a worker's next task has the whole GPU."""
    network = _load_network()
    yield network.to(device.target)
    network.cpu()


@cache
def _load_network() -> Any:
    from transformers import DPTConfig, DPTForDepthEstimation, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    config, weights = (file.fetch() for file in DPT_FILES)
    network = DPTForDepthEstimation.from_pretrained(weights.parent, config=DPTConfig.from_json_file(config))
    return network.eval()
