"""Turn stored images into normalized network inputs, and run a network over them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from reid.data.codec import Resize, decode_resized
from reid.data.decode_pool import get_decode_pool
from reid.data.image_size import ImageSize
from reid.data.prefetch import HostArrays, prefetch_batches
from reid.data.shards import ImageSource, read_images
from reid.runtime.device import Device
from reid.utils.logging import track_progress

type Color = tuple[float, float, float]

IMAGENET_MEAN: Color = (0.485, 0.456, 0.406)
IMAGENET_STD: Color = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """How images are resized and normalized.

    Attributes:
        mean: Subtracted from RGB values in [0, 1].
        std: Divides the result. If neither it nor `mean` is given, a pretrained `Backbone`'s own values are used.
        train_resize: Interpolation for training images.
        test_resize: Interpolation for all other images.
    """

    mean: Color = IMAGENET_MEAN
    std: Color = IMAGENET_STD
    train_resize: Resize = "bilinear"
    test_resize: Resize = "bilinear"

    @property
    def has_default_normalization(self) -> bool:
        """Whether `mean` and `std` were omitted. Passing ImageNet's numbers explicitly does not count."""
        return self.mean is IMAGENET_MEAN and self.std is IMAGENET_STD


class Normalizer:
    """Converts uint8 (B, H, W, C) to normalized, channels-last float (B, C, H, W). A mask channel is not scaled."""

    def __init__(self, preprocessing: Preprocessing, device: Device) -> None:
        mean, std = device.create_tensor([(*preprocessing.mean, 0), (*preprocessing.std, 1)])
        self._scale, self._offset = 1 / (device.create_tensor([255, 255, 255, 1]) * std), -mean / std

    def __call__(self, pixels: Tensor) -> Tensor:
        channel_count = pixels.shape[3]
        return torch.addcmul(self._offset[:channel_count], pixels, self._scale[:channel_count]).permute(0, 3, 1, 2)


def load_resized_batches(
    images: ImageSource,
    rows: Sequence[int] | np.ndarray,
    batch_size: int,
    size: ImageSize,
    mode: Resize,
    device: Device,
    masks: ImageSource | None = None,
) -> Iterator[Tensor]:
    """Yield `rows` of `images` on `device`, as uint8 (batch_size, H, W, 3), or with 4 channels if `masks` is given."""
    decode_pool = get_decode_pool(device)

    def load_batch(start: int) -> tuple[None, HostArrays]:
        batch_rows = list(rows[start : start + batch_size])
        encoded, encoded_masks = read_images(images, batch_rows), read_images(masks, batch_rows)
        return None, [decode_pool(decode_resized, encoded, size, mode, encoded_masks)]

    return prefetch_batches(range(0, len(rows), batch_size), load_batch, lambda _, pixels: pixels, device)


def map_images(
    network: Callable[..., Tensor],
    images: ImageSource,
    rows: np.ndarray,
    size: ImageSize,
    preprocessing: Preprocessing,
    device: Device,
    masks: ImageSource | None = None,
    cameras: np.ndarray | None = None,
) -> Tensor:
    """Run `network` over the unaugmented `rows` of `images`, without gradients.

    Args:
        network: Called with normalized images (B, C, H, W), and also with int64 cameras (B,) if `cameras` is given.
        images: The encoded images.
        rows: Indices into `images`, (N,).
        size: The network's input size.
        preprocessing: Interpolation and normalization.
        device: Where `network` is.
        masks: View masks, indexed like `images`, to append as a fourth channel.
        cameras: The camera label of each of `rows`, (N,).

    Returns:
        The outputs as float32 (N, ...) on `device`.
    """
    normalize = Normalizer(preprocessing, device)
    batch_size = 128 if device.is_gpu else 32
    extra_inputs = [] if cameras is None else [device.create_tensor(cameras, np.int64)]
    outputs = torch.empty(0)
    with track_progress("Embedding", len(rows)) as advance, torch.no_grad(), device.autocast():
        batches = load_resized_batches(images, rows, batch_size, size, preprocessing.test_resize, device, masks)
        for start, pixels in zip(range(0, len(rows), batch_size), batches, strict=True):
            batch = slice(start, start + batch_size)
            output = network(normalize(pixels), *(tensor[batch] for tensor in extra_inputs))
            if start == 0:
                outputs = output.new_empty((len(rows), *output.shape[1:]), dtype=torch.float32)
            outputs[batch] = output
            advance(len(pixels))
    return outputs
