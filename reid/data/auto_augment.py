"""AutoAugment's ImageNet policy (Cubuk et al., 2019), applied before resizing.

torchvision and timm sample from global generators, which decoding threads would share in a nondeterministic order.
This module takes only the policy table from torchvision, and samples from an explicit generator.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

GRAY = (128, 128, 128)

# Each operation takes an image and a strength from -1 to 1.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "AutoContrast": lambda image, _: ImageOps.autocontrast(image),
    "Equalize": lambda image, _: ImageOps.equalize(image),
    "Invert": lambda image, _: ImageOps.invert(image),
    "Posterize": lambda image, strength: ImageOps.posterize(image, 8 - round(4 * abs(strength))),
    "Solarize": lambda image, strength: ImageOps.solarize(image, round(255 * (1 - abs(strength)))),
    "Color": lambda image, strength: ImageEnhance.Color(image).enhance(1 + 0.9 * strength),
    "Contrast": lambda image, strength: ImageEnhance.Contrast(image).enhance(1 + 0.9 * strength),
    "Sharpness": lambda image, strength: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * strength),
    "Rotate": lambda image, strength: image.rotate(30 * strength, Image.Resampling.BILINEAR, fillcolor=GRAY),
    "ShearX": lambda image, strength: image.transform(
        image.size, Image.Transform.AFFINE, (1, 0.3 * strength, 0, 0, 1, 0), Image.Resampling.BILINEAR, fillcolor=GRAY
    ),
}


@cache
def get_policy() -> list[tuple[tuple[str, float, int | None], ...]]:
    """Return the sub-policies, each a sequence of `(operation, probability, level from 0 to 9)`."""
    from torchvision.transforms import AutoAugment

    return AutoAugment().policies


def apply_auto_augment(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Apply one random sub-policy to the RGB `image`."""
    for operation, probability, level in get_policy()[rng.integers(len(get_policy()))]:
        if rng.random() < probability:
            image = OPERATIONS[operation](image, float(rng.choice([-1, 1])) * (level or 0) / 9)
    return image
