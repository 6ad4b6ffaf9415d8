"""The input that a backbone expects: its normalization and its patch size."""

import re
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from reid.data.batches import IMAGENET_MEAN, IMAGENET_STD, Color
from reid.data.image_size import ImageSize, to_image_shape

# The patch sizes of common backbones with ImageNet's normalization. Planning a sweep of these does not import timm.
KNOWN_PATCH_SIZES = {
    r"resnet50_ibn_a|resnet(18|34|50|101|152)(\.(tv|a1)_in1k)?": 1,
    r"swin_tiny_patch4_window7_224(\.ms_in22k)?": 4,
}


class InputSpec(NamedTuple):
    mean: Color
    std: Color
    patch_size: int  # The stride of a stem whose patches do not overlap, and otherwise 1.

    def is_tiled(self, size: ImageSize) -> bool:
        """Return whether whole patches cover an image of `size`. Otherwise the stem drops the right and bottom."""
        return all(side % self.patch_size == 0 for side in to_image_shape(size))


@cache
def get_input_spec(name: str) -> InputSpec | None:
    """Return the input of the backbone `name`, or None if there is no such backbone."""
    for pattern, patch_size in KNOWN_PATCH_SIZES.items():
        if re.fullmatch(pattern, name):
            return InputSpec(IMAGENET_MEAN, IMAGENET_STD, patch_size)
    return read_timm_input_spec(name)


def read_timm_input_spec(name: str) -> InputSpec | None:
    """Like `get_input_spec`, but always ask timm."""
    import timm

    if not (re.fullmatch(r"[\w.-]+", name) and timm.is_model(name)):
        return None
    try:
        with torch.random.fork_rng([]), torch.device("meta"):
            network: Any = timm.create_model(name)
    except RuntimeError:  # An unknown pretrained tag.
        return None
    stem = next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)
    has_patches = stem is not None and stem.kernel_size == stem.stride and stem.padding == (0, 0)
    pads_input = getattr(getattr(network, "patch_embed", None), "dynamic_img_pad", False)
    config = network.pretrained_cfg
    return InputSpec(
        mean=tuple(config.get("mean", IMAGENET_MEAN)),
        std=tuple(config.get("std", IMAGENET_STD)),
        patch_size=stem.stride[0] if stem and has_patches and not pads_input else 1,
    )
