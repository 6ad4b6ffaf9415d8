"""Run a method's network for inference, as fast as its device allows."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from reid.data.batches import map_images
from reid.data.shards import ImageSource
from reid.methods import Method
from reid.models.folding import fold_batch_norms
from reid.runtime.device import Device

# Larger batches make activations that miss the cache, and that the allocator maps and unmaps at every layer.
CPU_BATCH_PIXELS = 2**18
MIN_IMAGES_FOR_FOLDING = {"cpu": 64, "cuda": 2048}  # Below this, tracing the network costs more than folding saves.


def embed_images(
    method: Method,
    images: ImageSource,
    rows: np.ndarray,
    device: Device,
    masks: ImageSource | None = None,
    cameras: np.ndarray | None = None,
) -> Tensor:
    """Return the float32 embeddings (N, ...) of `rows` (N,) of `images`, on `device`.

    Args:
        method: On `device` and in eval mode. It is unchanged afterwards.
        images: The encoded images.
        rows: Indices into `images`.
        device: Sets the precision and the batch size.
        masks: View masks, indexed like `images`, for a method that has a parser.
        cameras: The camera label of each of `rows`, for a method that embeds cameras. By default all are unknown.
    """
    height, width = method.settings.image_shape
    batch_size = len(rows) if device.is_gpu else max(1, CPU_BATCH_PIXELS // (height * width))

    def run_network(*inputs: Tensor) -> Tensor:
        batches = zip(*(tensor.split(batch_size) for tensor in inputs), strict=True)
        return torch.cat([method.compute_embeddings(*batch) for batch in batches])

    with _fold_if_worthwhile(method, len(rows), device):
        return map_images(run_network, images, rows, (height, width), method.preprocessing, device, masks, cameras)


def _fold_if_worthwhile(method: Method, image_count: int, device: Device) -> AbstractContextManager[object]:
    has_batch_norm = any(isinstance(module, torch.nn.BatchNorm2d) for module in method.modules())
    if not has_batch_norm or image_count < MIN_IMAGES_FOR_FOLDING[device.target.type]:
        return nullcontext()
    probe = method.create_example_images(1)
    probe[:, :3] = torch.randn(probe[:, :3].shape, generator=torch.Generator().manual_seed(0))
    return fold_batch_norms(method, lambda: method.compute_embeddings(probe))
