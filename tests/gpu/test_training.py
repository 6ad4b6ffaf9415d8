"""Every built-in method on a GPU."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from reid.methods.registry import METHODS
from reid.runtime.device import Device
from reid.training.train_step import TrainStep
from tests.training.methods import build_small_trainer

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", METHODS)]


def test_step_does_not_synchronize(name, monkeypatch):
    run_step = TrainStep.__call__

    def run_checked_step(step, batch):
        torch.cuda.set_sync_debug_mode("error" if batch.clock.step else "default")
        try:
            run_step(step, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainStep, "__call__", run_checked_step)
    trainer = build_small_trainer(name, replace(Device.select("cuda"), eager_only=True), epochs=3)
    assert all(np.isfinite(epoch.losses["total"]) for epoch in trainer.run_epochs())


def test_graph_replay_gives_the_eager_losses(name, monkeypatch):
    device = Device.select("cuda", mixed=False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    settings = {"epochs": 15, "lr": 1e-5, "weather": "mixed"}  # A low learning rate keeps rounding errors small.
    replayed, eager = (
        list(build_small_trainer(name, replace(device, eager_only=eager_only), **settings).run_epochs())
        for eager_only in (False, True)
    )
    assert (replayed[-1].execution, replayed[-1].fallback, eager[-1].execution) == ("graph", None, "eager")
    expected = [epoch.losses["total"] for epoch in eager]
    assert [epoch.losses["total"] for epoch in replayed] == pytest.approx(expected, rel=5e-3)


def test_default_settings_replay_a_graph_in_bf16(name):
    device = Device.select("cuda")
    if not device.has_gpu_bf16:
        pytest.skip("needs a GPU with bf16")
    *_, last_epoch = build_small_trainer(name, device, epochs=6).run_epochs()
    assert (last_epoch.execution, last_epoch.fallback) == ("graph", None)


@pytest.mark.parametrize("experimental", [False, True])
def test_card_without_bf16_trains_in_fp16_and_resumes(name, experimental, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    device = Device.select("cuda", experimental=experimental)
    trainer = build_small_trainer(name, device, epochs=40)
    initial_weights = flatten_weights(trainer.method)
    list(islice(trainer.run_epochs(), trainer.method.settings.total_epochs - 5))
    checkpoint = trainer.capture_checkpoint()
    assert device.precision == torch.float16 and checkpoint.scaler["scale"] > 0

    resumed = build_small_trainer(name, device, checkpoint, epochs=40)
    epochs = list(resumed.run_epochs())
    assert (len(epochs), epochs[-1].execution) == (5, "graph" if experimental else "eager")
    assert flatten_weights(resumed.method).isfinite().all()
    assert not torch.equal(initial_weights, flatten_weights(resumed.method))


def flatten_weights(method):
    # Detached, because a live autograd graph on the default stream invalidates a CUDA graph capture.
    return torch.cat([parameter.detach().flatten() for parameter in method.parameters()])
