"""The example methods in the documentation, taken from its pages."""

import inspect
import re
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import pytest
import torch

import reid.losses
import reid.models
from reid.methods import Stage, TrainingBatch
from reid.methods.validation import HOOK_PARAMETERS
from reid.runtime.device import Device
from reid.training.checkpoints import Checkpoint
from tests.helpers import ROOT, run_cli
from tests.methods.helpers import create_config, create_trainer, run_train

REFERENCE_PAGE = (ROOT / "docs" / "extending.md").read_text()


@pytest.fixture(autouse=True)
def _write_examples():
    Path("cosface.py").write_text(re.search("```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.S)[1])
    for name, source in re.findall("```python\n# (\\w+\\.py)\n(.*?)```", REFERENCE_PAGE, re.S):
        Path(name).write_text(source)


@pytest.mark.parametrize(
    ("name", "backbone", "term"), [("cosface.py", "test_resnet", "cosface"), ("camera.py", "test_vit", "identity")]
)
def test_example_lowers_its_loss(name, backbone, term, dataset, cpu):
    trainer = create_trainer(create_config(name, backbone=backbone, epochs=30, lr=3e-3), dataset, cpu)
    losses = [epoch.losses[term] for epoch in trainer.run_epochs()]
    assert sum(losses[-5:]) < 0.9 * sum(losses[:5])


def test_camera_example_learns_training_cameras_and_keeps_unknown_row_zero():
    trained = run_train("camera.py", backbone="test_vit", image_size=[48, 32], lr=1e-2).json
    method = reid.load_model(trained["trial"], method="camera.py").method
    table = method.camera_table.weight
    assert table[:-1].any(1).all()
    assert not table[-1].any()
    images = torch.randn(1, 3, 48, 32).expand(2, -1, -1, -1)
    first, second = method.compute_embeddings(images, torch.tensor([0, 1]))
    assert not torch.allclose(first, second)
    assert run_cli("eval", trained["trial"], "--method", "camera.py", "--weather", "night", "--json").json["results"]


def test_bank_example_fills_bank_averages_teacher_and_resumes_exactly(dataset, cpu):
    config = create_config("bank.py", backbone="test_vit", momentum=0.75, lr=1e-2)
    trainer = create_trainer(config, dataset, cpu)
    method, epochs = trainer.method, trainer.run_epochs()
    initial = method.student.network.pos_embed.clone()
    next(epochs)
    assert not torch.equal(method.student.network.pos_embed, initial)
    expected = 0.75 * initial + 0.25 * method.student.network.pos_embed
    torch.testing.assert_close(method.teacher.network.pos_embed, expected)
    assert method.bank_labels.tolist() == trainer.data.labels.identities.tolist()
    torch.testing.assert_close(method.bank.norm(dim=1), torch.ones(8))

    resumed = create_trainer(config, dataset, cpu, Checkpoint.from_bytes(trainer.capture_checkpoint().to_bytes(), ""))
    assert [epoch.losses for epoch in epochs] == [epoch.losses for epoch in resumed.run_epochs()]
    torch.testing.assert_close(resumed.method.state_dict(), method.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_bank_example_runs_on_pretrained_dinov2():
    pretrained, random = (run_train("bank.py", pretrained=flag, image_size=56).json for flag in (True, False))
    assert pretrained["results"][0]["mAP"] > random["results"][0]["mAP"]
    assert "Use 56 or 70 in place of 64" in run_train("bank.py", image_size=64).err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["camera.py", "bank.py"])
def test_example_compiles_to_one_graph_with_same_losses(name, dataset, cpu, monkeypatch):
    torch.compiler.reset()
    compile_function = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_function(function))
    assert_matches_eager(name, dataset, replace(cpu, compiles=True), "compiled")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["camera.py", "bank.py"])
def test_example_replays_as_cuda_graph_with_same_losses(name, dataset):
    assert_matches_eager(name, dataset, Device.select("cuda", mixed=False, experimental=True), "graph")


def assert_matches_eager(name, dataset, device, expected_execution):
    config = create_config(name, backbone="test_vit", epochs=5)
    eager, tuned = (
        list(create_trainer(config, dataset, replace(device, eager_only=flag)).run_epochs()) for flag in (True, False)
    )
    assert (eager[-1].execution, tuned[-1].execution) == ("eager", expected_execution)
    expected = [epoch.losses["total"] for epoch in eager]
    assert [epoch.losses["total"] for epoch in tuned] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_non_square_camera_model_exports_to_onnx():
    trial_id = run_train("camera.py", backbone="test_vit", image_size=[48, 32]).json["trial"]
    run_cli("export", trial_id, "--method", "camera.py", "--out", "model.onnx").check()
    assert "48" in Path("model.card.md").read_text()


def test_reference_page_lists_every_hook_field_and_function():
    names = [*HOOK_PARAMETERS, *TrainingBatch._fields, *(field.name for field in fields(Stage)), *reid.models.__all__]
    assert [name for name in names if f"`{name}" not in REFERENCE_PAGE] == []
    for name in reid.losses.__all__:
        documented = re.search(rf"`{name}\((.*?)\)`", REFERENCE_PAGE)[1]
        assert re.findall(r"(?:^|, )(\w+)", documented) == list(
            inspect.signature(getattr(reid.losses, name)).parameters
        )
