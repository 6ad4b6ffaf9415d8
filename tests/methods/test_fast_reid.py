"""fast-reid checkpoints, against a direct implementation of its forward pass on the state dict."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision

from reid.errors import UserError
from reid.methods.registry import MethodCode
from reid.trial.model_file import open_model
from tests.helpers import DATA, format_set_options, run_cli
from tests.methods.helpers import create_reference_tensor, read_layout

NON_LOCAL_BLOCKS = {"layer2.2": "NL_2.0", "layer2.3": "NL_2.1", "layer3.5": "NL_3.0"}


def list_norm_shapes(prefix, width):
    return {f"{prefix}.{name}": [width] for name in ("weight", "bias", "running_mean", "running_var")}


def create_state(shapes):
    return {key: create_reference_tensor(key, shape) for key, shape in shapes.items()}


def create_resnet18_state(neck="bottleneck.0"):
    with torch.device("meta"):
        tensors = torchvision.models.resnet18().state_dict()
    shapes = {f"backbone.{key}": list(tensor.shape) for key, tensor in tensors.items() if not key.startswith("fc.")}
    return create_state(shapes | list_norm_shapes(f"heads.{neck}", 512) | {"heads.classifier.weight": [7, 512]})


def create_sbs_state():
    """ResNet-50-IBN with non-local blocks and a learned GeM power."""
    shapes = read_layout("adasp")["state_dict"]
    for name in NON_LOCAL_BLOCKS.values():
        prefix, width = f"backbone.{name}", 512 if name.startswith("NL_2") else 1024
        for projection in ("g", "theta", "phi"):
            shapes |= {f"{prefix}.{projection}.weight": [1, width, 1, 1], f"{prefix}.{projection}.bias": [1]}
        shapes |= {f"{prefix}.W.0.weight": [width, 1, 1, 1], f"{prefix}.W.0.bias": [width]}
        shapes |= list_norm_shapes(f"{prefix}.W.1", width)
    state = create_state(shapes)
    return state | {key: 0.01 * value for key, value in state.items() if key.endswith("W.1.weight")}


def compute_expected_embeddings(state, images, power, neck="bottleneck.0"):
    def convolve(x, name, stride=1):
        weight = state[f"backbone.{name}.weight"]
        return F.conv2d(x, weight, state.get(f"backbone.{name}.bias"), stride, weight.shape[2] // 2)

    def normalize(x, name, root="backbone"):
        if f"{root}.{name}.IN.weight" in state:
            first, second = x.chunk(2, dim=1)
            affine = {key: state[f"{root}.{name}.IN.{key}"] for key in ("weight", "bias")}
            return torch.cat([F.instance_norm(first, **affine), normalize(second, f"{name}.BN")], dim=1)
        keys = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(state[f"{root}.{name}.{key}"] for key in keys))

    x = F.max_pool2d(normalize(convolve(images, "conv1", 2), "bn1").relu(), 3, 2, ceil_mode=True)
    for block in sorted({key[9:17] for key in state if key.startswith("backbone.layer")}):
        stride = 2 if block in ("layer2.0", "layer3.0") else 1
        convolution_count = 3 if f"backbone.{block}.conv3.weight" in state else 2
        y = x
        for index in range(1, convolution_count + 1):
            y = convolve(y, f"{block}.conv{index}", stride if index == convolution_count - 1 else 1)
            y = normalize(y, f"{block}.bn{index}")
            y = y.relu() if index < convolution_count else y
        if f"backbone.{block}.downsample.0.weight" in state:
            x = normalize(convolve(x, f"{block}.downsample.0", stride), f"{block}.downsample.1")
        x = (x + y).relu()
        if f"backbone.{(name := NON_LOCAL_BLOCKS.get(block))}.g.weight" in state:
            theta, phi, g = (convolve(x, f"{name}.{projection}").flatten(2) for projection in ("theta", "phi", "g"))
            y = ((theta.mT @ phi / phi.shape[2]) @ g.mT).mT.unflatten(2, x.shape[2:])
            x = x + normalize(convolve(y, f"{name}.W.0"), f"{name}.W.1")
    return normalize(x.clamp(min=1e-6).pow(power).mean((2, 3)).pow(1 / power), neck, "heads")


def load_checkpoint(state, workspace_root, **settings):
    torch.save({"model": state, "epoch": 59}, "model_final.pth")
    return open_model(workspace_root, "model_final.pth", MethodCode("baseline"), settings).method.eval()


def assert_embeddings_match(method, state, power, neck="bottleneck.0"):
    images = torch.randn(2, 3, 64, 48, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        actual, expected = method.embed(images), compute_expected_embeddings(state, images, power, neck)
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("neck", "pooling", "power"), [("bottleneck.0", None, 1), ("bnneck", "gem", 3)])
def test_resnet_checkpoint_matches_direct_forward_pass(neck, pooling, power, workspace_root):
    state = create_resnet18_state(neck)
    assert_embeddings_match(load_checkpoint(state, workspace_root, pooling=pooling), state, power, neck)


def test_ibn_checkpoint_with_non_local_blocks_matches_direct_forward_pass(workspace_root):
    state = create_sbs_state()
    assert_embeddings_match(load_checkpoint(state, workspace_root), state, state["heads.pool_layer.p"])


def test_checkpoint_normalization_is_used(workspace_root):
    state = create_resnet18_state() | {key: torch.full((1, 3, 1, 1), 127.5) for key in ("pixel_mean", "pixel_std")}
    assert load_checkpoint(state, workspace_root).preprocessing.mean == (0.5, 0.5, 0.5)


def test_unsupported_layer_is_rejected(workspace_root):
    with pytest.raises(UserError, match=r"unexpected: backbone\.layer1\.0\.se\.fc\.0\.weight"):
        load_checkpoint(create_resnet18_state() | {"backbone.layer1.0.se.fc.0.weight": torch.ones(1)}, workspace_root)


def test_eval_scores_checkpoint_and_states_assumed_pooling():
    torch.save({"model": create_resnet18_state()}, "model_final.pth")
    options = format_set_options(DATA | {"image_size": [64, 32]})
    result = run_cli("eval", "model_final.pth", "--method", "baseline", "--dataset", "synthetic", "--json", *options)
    assert result.json["results"][0]["queries"] == 18
    assert "--set pooling=gem" in result.err


def test_subclass_of_baseline_does_not_load_checkpoint_as_another_network(workspace_root):
    Path("ours.py").write_text("from reid.methods.baseline import Baseline\nclass Ours(Baseline): ...")
    torch.save({"model": {"backbone.conv1.weight": torch.ones(1)}}, "model_final.pth")
    with pytest.raises(UserError, match="Ours has no authors' checkpoints"):
        open_model(workspace_root, "model_final.pth", MethodCode.find("ours.py", Path()), {})
