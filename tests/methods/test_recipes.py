import math
import re

import numpy as np
import pytest
import torch

from reid.errors import UserError
from reid.methods import Clock, Recipe, TrainingLabels
from reid.methods.registry import METHODS
from tests.methods.helpers import build_small_method


def build_on_meta_device(name, **settings):
    with torch.device("meta"):
        return METHODS[name](METHODS[name].Settings(pretrained=False, **settings), 4)


def compute_learning_rates(stage, epochs, steps_per_epoch=629):
    base_lr = stage.optimizer().param_groups[0]["lr"]
    clocks = (Clock(epoch, stage.epochs, epoch * steps_per_epoch, stage.epochs * steps_per_epoch) for epoch in epochs)
    return [base_lr * stage.rate(clock) for clock in clocks]


@pytest.mark.parametrize(
    ("name", "stage", "expected"),
    [
        ("baseline", 0, {0: 3.5e-5, 5: 1.925e-4, 10: 3.5e-4, 39: 3.5e-4, 40: 3.5e-5, 70: 3.5e-6}),
        ("adasp", 0, {0: 3.5e-5, 1: 3.5e-4 * (0.1 + 0.9 * 629 / 1500), 3: 3.5e-4, 30: 3.5e-4, 45: (3.5e-4 + 7e-7) / 2}),
        ("clipreid_rn50", 0, {0: 7.8e-5, 3: 2.82e-4, 4: 1e-6 + 3.49e-4 * math.cos(math.pi / 24) ** 2, 59: 1e-6}),
        ("clipreid_rn50", 1, {0: 3.5e-4 * 0.109, 9: 3.5e-4, 38: 3.5e-4, 39: 3.5e-5, 69: 3.5e-6}),
        ("clipreid_vit", 1, {0: 5e-6 * 0.19, 28: 5e-6, 29: 5e-7, 49: 5e-8}),
        ("msinet", 0, {0: 6.5e-4, 149: 0.065, 150: 6.5e-3, 225: 6.5e-4, 300: 6.5e-5}),
    ],
)
def test_rate_matches_published_learning_rates(name, stage, expected):
    method = build_on_meta_device(name)
    assert compute_learning_rates(method.stages()[stage], expected) == pytest.approx(list(expected.values()))


def test_schedule_scales_with_epoch_count():
    short_run_rates = compute_learning_rates(build_on_meta_device("baseline", epochs=12).stages()[0], range(12))
    assert short_run_rates == compute_learning_rates(build_on_meta_device("baseline").stages()[0], range(0, 120, 10))
    recipe = METHODS["clipreid_rn50"].Settings
    assert [recipe(epochs=epochs).prompt_epochs for epochs in (120, 10, 1, 0)] == [60, 5, 1, 0]
    assert recipe(epochs=10, prompt_epochs=60).total_epochs == 70


@pytest.mark.parametrize(("steps", "frozen_steps"), [(146 * 60, 1500), (100, 20), (4, 0)])
def test_adasp_freezes_backbone_for_at_most_a_fifth_of_the_steps(steps, frozen_steps):
    method = build_on_meta_device("adasp", backbone="test_resnet")
    for step in (0, max(0, frozen_steps - 1), frozen_steps):
        method.train().before_step(Clock(0, 1, step, steps))
        is_trainable = step >= frozen_steps
        assert all(module.training == is_trainable for module in method.backbone.modules())
        assert all(tensor.requires_grad == is_trainable for tensor in method.backbone.parameters())
        assert method.neck.training


def test_clip_optimizer_doubles_bias_lr_and_excludes_text_tower():
    method = build_on_meta_device("clipreid_vit")
    names = {tensor: name for name, tensor in method.named_parameters()}
    lrs = {names[tensor]: group["lr"] for group in method.optimizer().param_groups for tensor in group["params"]}
    assert (lrs["image.trunk.blocks.0.attn.qkv.bias"], lrs["image.proj"]) == (1e-5, 5e-6)
    assert {name.partition(".")[0] for name in lrs} == {"image", "necks", "classifiers"}
    assert "necks.0.bias" not in lrs


def test_msinet_alignment_trains_its_projections():
    method = METHODS["msinet"](METHODS["msinet"].Settings(spatial_alignment=True, interactions=["cross"] * 12), 2)
    method.losses(torch.randn(4, 3, 32, 32), torch.tensor([0, 0, 1, 1]))["alignment"].backward()
    assert all(projection.weight.grad.any() for projection in method.query_and_key)


@pytest.mark.parametrize(("identities", "instances"), [(4, 2), (4, 5), (3, 4)])
def test_allweather_sampler_repeats_each_image_and_keeps_batch_size(identities, instances):
    settings = {"batch_identities": identities, "batch_instances": instances}
    allweather, adasp = (build_small_method(name, 9, **settings) for name in ("allweather", "adasp"))
    labels, rng = TrainingLabels(np.arange(90) % 9, np.zeros(90)), np.random.default_rng(0)
    batches = allweather.sampler()(labels, rng)
    assert list(map(len, batches)) == list(map(len, adasp.sampler()(labels, rng)))
    clean, weathered = np.split(batches[0], 2)
    assert clean.tolist() == weathered.tolist()
    weathers = allweather.weathers(("clean", "fog"), len(batches[0]), rng)
    assert [weather.partition(":")[0] for weather in weathers] == ["clean"] * len(clean) + ["fog"] * len(clean)


def test_msinet_ignores_float16_autocast():
    method, images, labels = build_small_method("msinet"), torch.randn(4, 3, 32, 32), torch.tensor([0, 0, 1, 1])
    losses, embeddings = method.losses(images, labels), method.embed(images)
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close((method.losses(images, labels), method.embed(images)), (losses, embeddings))


def compute_msinet_loss_after_one_step():
    method = build_small_method("msinet", image_size=64)
    images, labels = torch.randn(8, 3, 64, 64), torch.arange(8) // 2
    optimizer = method.optimizer()
    optimizer.param_groups[0]["lr"] *= method.rate(Clock(0, 2, 0, 2))
    sum(method.losses(images, labels).values()).backward()
    optimizer.step()
    return sum(method.losses(images, labels).values()).item()


def test_msinet_optimizer_step_is_pinned_in_float64():
    # At initialization its gradient is so sensitive to rounding that float32 gives no stable value.
    torch.set_default_dtype(torch.float64)
    try:
        assert compute_msinet_loss_after_one_step() == pytest.approx(3.339540, rel=1e-5)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("size", "expected"), [(64, 64), ([64, 64], 64), ([64, 32], (64, 32))])
def test_recipe_parses_image_size(size, expected):
    assert Recipe.parse({"image_size": size}, "test").image_size == expected


@pytest.mark.parametrize(
    ("size", "message"),
    [([64], "or [height, width]"), ([64, 64, 3], "or [height, width]"), ("64x32", "64x32"), ([64, 8], "at least 32")],
)
def test_recipe_rejects_invalid_image_size(size, message):
    with pytest.raises(UserError, match=re.escape(message)):
        Recipe.parse({"image_size": size}, "test")
