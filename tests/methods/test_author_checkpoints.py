"""Checkpoints with the authors' names and shapes, filled by a rule, must give the authors' outputs."""

import argparse

import numpy as np
import pytest
import torch

from reid.data.batches import Normalizer
from reid.methods.registry import METHODS, MethodCode
from reid.trial.model_file import open_model
from tests.helpers import DATA, format_set_options, run_cli
from tests.methods.helpers import create_reference_tensor, read_layout

SLOW = pytest.mark.slow


def save_checkpoint(name):
    state = {key: create_reference_tensor(key, shape) for key, shape in read_layout(name)["state_dict"].items()}
    if name == "adasp":
        state = {"model": state, "optimizer": {"state": {}}, "metric": np.float64(0.9), "cfg": argparse.Namespace(a=1)}
    elif name == "msinet":
        state = {f"module.{key}": value for key, value in state.items()}
    torch.save(state, "authors.pth")


def create_reference_pixels():
    rngs = map(np.random.default_rng, (0, 1))
    images = [0.7 * rng.random((3, 4, 4)).repeat(64, 1).repeat(64, 2) + 0.3 * rng.random((3, 256, 256)) for rng in rngs]
    return 255 * torch.tensor(np.stack(images), dtype=torch.float32).permute(0, 2, 3, 1)


def assert_matches_layout(actual, layout, output):
    tolerance, expected = layout["tolerance"]["float32"], layout["outputs"][output]
    assert actual.shape == (2, expected["size"])
    for row, expected_row in zip(actual.numpy(), expected["rows"], strict=True):
        assert np.linalg.norm(row) == pytest.approx(expected_row["norm"], rel=tolerance)
        errors = np.abs(np.r_[row[:16], row[-16:]] - (expected_row["first16"] + expected_row["last16"]))
        assert errors.max() < tolerance * expected_row["norm"] / len(row) ** 0.5


@pytest.mark.parametrize(
    "name", ["adasp", "msinet", pytest.param("clipreid_rn50", marks=SLOW), pytest.param("clipreid_vit", marks=SLOW)]
)
@torch.no_grad()
def test_from_authors_reproduces_recorded_outputs(name, workspace_root, cpu, tmp_path):
    save_checkpoint(name)
    layout = read_layout(name)
    method = cpu.move_module(open_model(workspace_root, "authors.pth", MethodCode(name), {}).method).eval()
    (tmp_path / "authors.pth").unlink()
    embeddings = method.embed(Normalizer(method.preprocessing, cpu)(create_reference_pixels()))
    assert_matches_layout(embeddings, layout, "embedding")
    if "text_feature" in layout["outputs"]:
        assert_matches_layout(method.text(method.prompts[:2]), layout, "text_feature")
    if "after_necks" in layout["outputs"]:
        parts = zip(method.heads, embeddings.split([512, 256], dim=1), strict=True)
        assert_matches_layout(torch.cat([head[:2](part) for head, part in parts], dim=1), layout, "after_necks")


@pytest.mark.parametrize("name", ["adasp", "msinet"])
def test_parameter_count_matches_authors(name):
    layout = read_layout(name)
    method = METHODS[name](METHODS[name].Settings(pretrained=False), layout["num_classes"])
    assert sum(tensor.numel() for tensor in method.parameters()) == layout["num_parameters"]


def test_eval_scores_authors_checkpoint_and_rejects_wrong_method():
    save_checkpoint("msinet")
    command = ("eval", "authors.pth", "--dataset", "synthetic", *format_set_options(DATA), "--json")
    (result,) = run_cli(*command, "--method", "msinet", "--set", "image_size=32").json["results"]
    assert (result["queries"], result["test_weather"]) == (18, "clean")
    assert "add --method" in run_cli(*command).user_error
    assert "do not fit adasp" in run_cli(*command, "--method", "adasp").user_error
    assert (
        "do not fit msinet"
        in run_cli(*command, "--method", "msinet", *format_set_options({"interactions": ["none"] * 12})).user_error
    )
