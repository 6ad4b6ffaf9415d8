import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from reid.data.augment import Augmentation, RandomEraser, flip_and_shift
from reid.data.batches import Normalizer, Preprocessing
from reid.data.masks import LEFT, RIGHT
from reid.models.distance import prepare_common_view_distance
from tests.methods.helpers import build_small_method, create_random_inputs


def build_tvrvi(**overrides):
    return build_small_method("tvrvi", 3, **{"image_size": 64} | overrides)


def create_view_embeddings(rng, count):
    present = np.concatenate([np.ones((count, 1)), rng.random((count, 5)) < 0.35], axis=1)
    return F.normalize(torch.from_numpy(rng.normal(size=(count, 6, 7))), dim=2) * torch.from_numpy(present)[..., None]


@given(st.integers(0, 10**6))
def test_common_view_distance_matches_loop(seed):
    rng = np.random.default_rng(seed)
    queries, gallery = create_view_embeddings(rng, 4), create_view_embeddings(rng, 6)
    queries[0, 1:] = 0
    for query, distances in zip(queries, prepare_common_view_distance(gallery)(queries), strict=True):
        for image, distance in zip(gallery, distances, strict=True):
            global_distance = math.dist(query[0], image[0])
            shared = [math.dist(a, b) for a, b in zip(query[1:], image[1:], strict=True) if a.any() and b.any()]
            assert distance == pytest.approx(global_distance + (np.mean(shared) if shared else global_distance))


def test_view_masks_follow_augmentation(cpu):
    rng, augmentation = np.random.default_rng(0), Augmentation(erase_fill=(-9, -9, -9))
    masks = torch.from_numpy(rng.integers(1, 6, (16, 64, 64, 1), np.uint8))
    parameters = torch.from_numpy(augmentation.sample_parameters(16, 64, rng))
    normalize = Normalizer(Preprocessing(mean=(0, 0, 0), std=(1 / 255,) * 3), cpu)
    images = RandomEraser(augmentation, cpu.target)(
        normalize(flip_and_shift(masks.expand(-1, -1, -1, 4), parameters)), parameters
    )
    flipped = (parameters[0, :, 64] > parameters[0, :, 65]).tolist()
    assert set(flipped) == {False, True}
    assert (images[:, 0] == -9).any()
    for (red, _, _, mask), is_flipped in zip(images.round().long(), flipped, strict=True):
        relabeling = {LEFT: RIGHT, RIGHT: LEFT, -9: 0} if is_flipped else {-9: 0}
        assert mask.flatten().tolist() == [relabeling.get(value, value) for value in red.flatten().tolist()]


@pytest.mark.parametrize("backbone", ["test_resnet", "swin_tiny_patch4_window7_224", "test_vit"])
def test_embed_zeroes_and_ignores_absent_views(backbone):
    method, images = build_tvrvi(backbone=backbone).eval(), torch.randn(1, 4, 64, 64).repeat(3, 1, 1, 1)
    images[:, 3] = 0
    images[:2, 3, :32], images[:2, 3, 40:] = 5, LEFT
    images[1, 3, 33, :9] = RIGHT  # Under 1% of the pixels.
    embeddings = method.embed(images)
    assert embeddings.norm(dim=2).round().tolist() == [[1, 0, 1, 0, 0, 1]] * 2 + [[1, 0, 0, 0, 0, 0]]
    torch.testing.assert_close(embeddings[0], embeddings[1])
    global_features = F.normalize(method.neck(method.backbone(images[:, :3]).mean((2, 3))))
    torch.testing.assert_close(embeddings[:, 0], global_features)


def test_view_branch_copies_last_two_swin_blocks():
    method = build_tvrvi(backbone="swin_tiny_patch4_window7_224")
    copied, original = (
        method.branch.blocks[1].mlp.fc1.weight,
        method.backbone.network.layers[3].blocks[1].mlp.fc1.weight,
    )
    assert torch.equal(copied, original)
    assert copied.data_ptr() != original.data_ptr()


@pytest.mark.parametrize(
    ("ablation", "loss_count"),
    [({"local": "none"}, 3), ({"local": "crops"}, 4), ({"view_embedding": "random"}, 5), ({"alpha": 0}, 5)],
)
def test_ablation_trains_and_embeds_deterministically(ablation, loss_count):
    method = build_tvrvi(image_size=[64, 48], **ablation)
    images = create_random_inputs(method, 4)
    losses = method.losses(images, torch.tensor([0, 0, 2, 2]))
    sum(losses.values()).backward()
    assert len(losses) == loss_count
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in method.trainable())
    assert torch.equal(method.eval().embed(images), method.embed(images))
