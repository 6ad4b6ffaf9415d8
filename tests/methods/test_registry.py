"""What every built-in method must do. A method that is added to the registry is tested here automatically."""

from pathlib import Path

import numpy as np
import pytest
import torch

from reid.benchmarks.reference_pipeline import copy_with_reference_layers
from reid.methods.registry import METHODS
from reid.runtime.device import Device
from reid.training.checkpoints import Checkpoint
from reid.training.trainer import VERSION as TRAINER_VERSION
from reid.trial.config import Trial
from reid.trial.model_file import open_model, serialize_model
from tests.methods.helpers import build_small_method, create_config, create_random_inputs, create_trainer

LARGE_METHODS = ("clipreid_rn50", "clipreid_vit")
pytestmark = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in LARGE_METHODS else name for name in METHODS]
)

# By (trainer version, method version): the loss terms of each stage's first step, and the totals of its second step.
# If a change moves these, stored trials are out of date: increment a version, and pin the new values under it.
PINNED_LOSSES = {
    "baseline": {(1, 1): ([1.3835, 0.4898], [2.317])},
    "adasp": {(1, 1): ([1.3635, 0.5736], [1.459])},
    "msinet": {(1, 1): ([2.8597, 0.547], None)},  # test_recipes.py pins its optimizer step in float64.
    "allweather": {(1, 2): ([1.4427, 1.444, 0.9026], [8.179])},
    "tvrvi": {(1, 1): ([1.3831, 0.654, 0.0195, 0.6736, 1.6912], [4.59])},
    "clipreid_rn50": {(1, 1): ([62.4969, 78.9811, 2.8097, 5.5604, 4.0451], [108.4, 70.956])},
    "clipreid_vit": {(1, 1): ([8.3598, 3.3982, 0.6909, 5.5691, 6.1029], [9.67, 7.965])},
}


def train_by_stage(trainer):
    """Return one list for each stage, with the losses of each of its epochs."""
    stages = {}
    for epoch in trainer.run_epochs():
        stages.setdefault(epoch.stage, []).append(epoch.losses)
    return list(stages.values())


def test_first_losses_are_pinned_to_code_version(name, dataset, cpu):
    stages = train_by_stage(create_trainer(create_config(name, image_size=64), dataset, cpu))
    first_terms = [loss for epochs in stages for term, loss in epochs[0].items() if term != "total"]
    expected_terms, expected_totals = PINNED_LOSSES[name][TRAINER_VERSION, METHODS[name].version]
    assert first_terms == pytest.approx(expected_terms, rel=2e-3, abs=1e-3)
    if expected_totals:
        assert [epochs[1]["total"] for epochs in stages] == pytest.approx(expected_totals, rel=2e-2)


def test_training_lowers_loss_and_reaches_every_trainable_parameter(name, dataset, cpu):
    lr = {"msinet": 0.01, "clipreid_vit": 2e-5}.get(name, 1e-3)
    trainer = create_trainer(create_config(name, epochs=30, lr=lr), dataset, cpu)
    trainable = {key: tensor for key, tensor in trainer.method.named_parameters() if tensor.requires_grad}
    without_gradient = set(trainable)
    for key, tensor in trainable.items():
        tensor.register_hook(lambda gradient, key=key: without_gradient.discard(key) if gradient.any() else None)
    for epochs in train_by_stage(trainer):
        totals = [losses["total"] for losses in epochs]
        assert np.mean(totals[-8:]) < np.mean(totals[:4])
    assert not without_gradient


@pytest.mark.parametrize("identical", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_losses_and_gradients_are_finite(name, autocast, identical, cpu):
    method = cpu.move_module(build_small_method(name))
    images, labels = create_random_inputs(method, 4, identical), torch.tensor([0, 0, 3, 3])
    for stage in method.stages():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            with torch.no_grad():
                method.eval()
                if stage.enter:
                    stage.enter()
                inputs = stage.precompute(images).float() if stage.precompute else images
            method.train()
            losses = stage.losses(inputs, labels)
        assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())
        sum(losses.values()).backward()
    assert all(tensor.grad.isfinite().all() for tensor in method.parameters() if tensor.grad is not None)


def test_resume_after_any_epoch_is_exact(name, dataset):
    config, cpu = create_config(name, batch_identities=2, batch_instances=4, weather="mixed"), Device.select("cpu")
    reference = create_trainer(config, dataset, cpu)
    files = [Path(f"epoch-{epoch}") for epoch in range(1, config.total_epochs)]
    for epoch, _ in enumerate(reference.run_epochs()):
        if epoch < len(files):
            files[epoch].write_bytes(reference.capture_checkpoint().to_bytes())
    assert len(reference.history) == config.total_epochs

    for epoch, file in enumerate(files, 1):
        resumed = create_trainer(config, dataset, cpu, Checkpoint.from_bytes(file.read_bytes(), file))
        file.unlink()
        assert len(list(resumed.run_epochs())) == config.total_epochs - epoch
        assert [metrics.losses for metrics in resumed.history] == [metrics.losses for metrics in reference.history]
        torch.testing.assert_close(resumed.method.state_dict(), reference.method.state_dict(), rtol=0, atol=0)


def test_non_square_model_trains_and_reloads_without_dataset(name, dataset, cpu, workspace_root):
    config, file = create_config(name, epochs=1, image_size=[48, 32], weather="mixed"), Path("model.safetensors")
    trainer = create_trainer(config, dataset, cpu)
    list(trainer.run_epochs())
    record = Trial(config, dataset).build_record()
    file.write_bytes(serialize_model(trainer.method, record, {}, dataset.compute_training_digests()))
    reloaded = cpu.move_module(open_model(workspace_root, str(file), None, {}).method)
    images = create_random_inputs(reloaded, 2)
    assert images.shape[2:] == (48, 32)
    assert torch.equal(reloaded.eval().embed(images), trainer.method.eval().embed(images))
    file.unlink()


def test_reference_layers_give_same_embeddings(name):
    method = build_small_method(name, **({"backbone": "resnet50_ibn_a"} if name == "adasp" else {})).eval()
    for key, bias in method.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(bias, std=0.1)
    images = create_random_inputs(method, 2)
    with torch.no_grad():
        expected = copy_with_reference_layers(method).embed(images)
        torch.testing.assert_close(method.embed(images), expected, rtol=1e-3, atol=1e-3)
