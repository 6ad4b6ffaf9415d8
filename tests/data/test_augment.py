import numpy as np
import pytest
import torch

from reid.data.augment import Augmentation, RandomEraser, flip_and_shift
from reid.data.auto_augment import OPERATIONS, apply_auto_augment, get_policy
from tests.helpers import create_image


def sample_parameters(augmentation, count, size):
    return torch.from_numpy(augmentation.sample_parameters(count, size, np.random.default_rng(0)))


def erase_blank_images(augmentation, count, shape):
    eraser = RandomEraser(augmentation, torch.device("cpu"))
    return eraser(torch.zeros(count, 3, *shape), sample_parameters(augmentation, count, shape))


@pytest.mark.parametrize(("height", "width"), [(52, 52), (52, 20), (20, 52)])
def test_flip_and_shift_matches_pad_flip_and_crop(height, width):
    padding = 2
    pixels = np.random.default_rng(1).integers(1, 256, (300, height, width, 3), np.uint8)
    outputs = flip_and_shift(torch.from_numpy(pixels), sample_parameters(Augmentation(), 300, (height, width)))
    transforms = []
    for image, output in zip(pixels, outputs.numpy(), strict=True):
        padded = np.pad(image, ((padding, padding), (padding, padding), (0, 0)))
        (transform,) = [
            (direction, top, left)
            for direction in (1, -1)
            for top in range(2 * padding + 1)
            for left in range(2 * padding + 1)
            if np.array_equal(padded[:, ::direction][top : top + height, left : left + width], output)
        ]
        transforms.append(transform)
    assert len({transform[1:] for transform in transforms}) == 25
    assert abs(np.mean([transform[0] for transform in transforms])) < 0.15


@pytest.mark.parametrize("shape", [(64, 64), (128, 32)])
def test_eraser_fills_one_rectangle_in_half_of_the_images(shape):
    erased = erase_blank_images(Augmentation(erase_area=(0.05, 0.3), erase_fill=(1, 2, 3)), 400, shape)
    assert torch.equal(erased[:, 2], 3 * erased[:, 0])
    masks = erased[:, 0].bool()
    area, height, width = masks.sum((1, 2)), masks.any(2).sum(1), masks.any(1).sum(1)
    assert torch.equal(area, height * width)
    assert 170 < (area > 0).sum() < 230
    assert 0.045 < area[area > 0].min() / 64**2 < area.max() / 64**2 < 0.32


def test_eraser_fills_with_standard_normal_noise():
    erased = erase_blank_images(Augmentation(erase=1, erase_fill="noise"), 20, (64, 64))
    assert abs(erased[erased != 0].std() - 1) < 0.05


def test_auto_augment_implements_policy_and_is_seeded():
    assert {step[0] for steps in get_policy() for step in steps} == OPERATIONS.keys()
    image = create_image("car", (40, 30))
    first, second = ([apply_auto_augment(image, np.random.default_rng(seed)) for seed in range(60)] for _ in range(2))
    assert first == second
    assert all(output.size == image.size for output in first)
    assert len({output.tobytes() for output in first}) > 15
