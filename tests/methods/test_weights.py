import argparse
import functools
import hashlib
import http.server
import os
import threading

import numpy as np
import pytest
import timm
import torch

from reid.errors import UserError
from reid.methods.registry import METHODS
from reid.models import Backbone, backbone
from reid.models.clip import resize_positions
from reid.models.weights import extract_prefix, read_state_dict
from reid.storage.downloads import HubFile, UrlFile
from tests.methods.helpers import create_reference_tensor, read_layout


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()


def test_backbone_loads_ibn_weights_from_a_file_or_one_checked_download(tmp_path, server, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    shapes = extract_prefix(read_layout("adasp")["state_dict"], "backbone.") | {
        "fc.weight": [1000, 2048],
        "fc.bias": [1000],
    }
    state = {key: create_reference_tensor(key, shape) for key, shape in shapes.items()}
    torch.save(state, "ibn.pth", _use_new_zipfile_serialization=False)
    expected = {key: value for key, value in state.items() if not key.startswith("fc.")}
    torch.testing.assert_close(dict(Backbone("resnet50_ibn_a", 64, "ibn.pth").network.state_dict()), expected)

    monkeypatch.setattr(backbone, "IBN_WEIGHTS", UrlFile(f"{server}/ibn.pth", "00000000"))
    with pytest.raises(UserError, match=r"Could not download.*hash.*set `pretrained` to its path"):
        Backbone("resnet50_ibn_a", 64, True)
    digest = hashlib.sha256((tmp_path / "ibn.pth").read_bytes()).hexdigest()
    monkeypatch.setattr(backbone, "IBN_WEIGHTS", UrlFile(f"{server}/ibn.pth", digest[:8]))
    Backbone("resnet50_ibn_a", 64, True)
    (tmp_path / "ibn.pth").unlink()
    torch.testing.assert_close(dict(Backbone("resnet50_ibn_a", 64, True).network.state_dict()), expected)


class PickledCall:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    "payload", [PickledCall(os.mkdir, "ran"), PickledCall(exec, "open('ran', 'w')")], ids=["os", "exec"]
)
def test_read_state_dict_runs_no_code(tmp_path, payload, zipped):
    torch.save(
        {"model": {"weight": torch.ones(1)}, "extra": payload}, "payload.pth", _use_new_zipfile_serialization=zipped
    )
    try:
        assert read_state_dict(tmp_path / "payload.pth").keys() == {"weight"}
    except UserError as error:
        assert "without running code" in str(error)
    assert not (tmp_path / "ran").exists()


def test_read_state_dict_reads_the_legacy_format(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    state = {"transposed": matrix.T, "slice": matrix[1:, 2], "half": matrix.half(), "count": torch.tensor(7)}
    state |= {"parameter": torch.nn.Parameter(matrix + 1), "empty": torch.empty(0)}
    content = {"state_dict": state, "mAP": np.float64(0.5), "arguments": argparse.Namespace(lr=0.1)}
    torch.save(content, "legacy.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_state_dict(tmp_path / "legacy.pth"), state, rtol=0, atol=0)

    (tmp_path / "legacy.pth").write_bytes((tmp_path / "legacy.pth").read_bytes()[:-4])
    with pytest.raises(UserError, match="cut off"):
        read_state_dict(tmp_path / "legacy.pth")


@pytest.mark.parametrize("content", [b"", b"<html>Quota exceeded</html>", b"PK\x03\x04cut off"])
def test_read_state_dict_rejects_a_failed_download(tmp_path, content):
    (tmp_path / "weights.pth").write_bytes(content)
    with pytest.raises(UserError, match="not a weight file"):
        read_state_dict(tmp_path / "weights.pth")


def test_backbone_ignores_the_head_and_rejects_another_networks_weights():
    source = timm.create_model("test_resnet", num_classes=7)
    torch.save(source.state_dict(), "own.pth")
    assert torch.equal(
        Backbone("test_resnet", 32, "own.pth").network.layer4[0].conv1.weight, source.layer4[0].conv1.weight
    )
    with pytest.raises(UserError, match="do not fit test_convnext"):
        Backbone("test_convnext", 32, "own.pth")


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("resnet18", 4),
        ("resnetaa50d", 4),
        ("test_vit", 4),
        ("test_convnext", 2),
        ("test_efficientnet", 2),
        ("swin_tiny_patch4_window7_224", 2),
    ],
)
def test_backbone_returns_a_map_for_any_timm_network(name, side):
    network = Backbone(name, 64, False)
    assert network(torch.zeros(2, 3, 64, 64)).shape == (2, network.width, side, side)


def test_backbone_suggests_a_similar_name():
    with pytest.raises(UserError, match="Did you mean 'resnet18'"):
        Backbone("resnet-18", 64, False)


def test_resize_positions_resamples_the_grid_after_the_first():
    grid = torch.tensor([[9.0, 9], [0, 0], [0, 4], [4, 0], [4, 4]])  # each position holds its row and column
    resized = resize_positions(grid, [4, 4])
    assert resized[0].tolist() == [9, 9]
    assert resized[1:].tolist() == [[row, column] for row in (0, 1, 3, 4) for column in (0, 1, 3, 4)]


@pytest.mark.slow
@torch.no_grad()
def test_clip_towers_reproduce_clip_features_from_openai_weights():
    from transformers import CLIPTextConfig, CLIPTextModelWithProjection

    vit = METHODS["clipreid_vit"]
    method = vit(vit.Settings(image_size=224, noun="vehicle"), 2).eval()
    state = read_state_dict(vit.weights.fetch())
    reference = timm.create_model("vit_base_patch16_clip_quickgelu_224.openai").eval()
    reference.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn(state, reference))
    images = torch.randn(1, 3, 224, 224)
    torch.testing.assert_close(method.image(images)[2], reference(images), atol=1e-3, rtol=1e-3)

    # transformers' text model, given the same weights and the whole padded sentence.
    text = CLIPTextModelWithProjection(CLIPTextConfig(eos_token_id=49407)).eval()
    embeddings = text.text_model.embeddings
    embeddings.token_embedding.weight.copy_(state["token_embedding.weight"])
    embeddings.position_embedding.weight.copy_(state["positional_embedding"])
    text.text_model.final_layer_norm.load_state_dict(extract_prefix(state, "ln_final."))
    text.text_projection.weight.copy_(state["text_projection"].T)
    for index, layer in enumerate(text.text_model.encoder.layers):
        block, attention = extract_prefix(state, f"transformer.resblocks.{index}."), layer.self_attn
        parts = {"ln_1": layer.layer_norm1, "ln_2": layer.layer_norm2, "attn.out_proj": attention.out_proj}
        for name, module in (parts | {"mlp.c_fc": layer.mlp.fc1, "mlp.c_proj": layer.mlp.fc2}).items():
            module.load_state_dict(extract_prefix(block, f"{name}."))
        for third, module in enumerate((attention.q_proj, attention.k_proj, attention.v_proj)):
            module.load_state_dict({kind: block[f"attn.in_proj_{kind}"].chunk(3)[third] for kind in ("weight", "bias")})
    tokens = torch.tensor([[49406, 320, 1125, 539, 320, *[343] * 4, 5299, 269, 49407, *[0] * 65]])
    prompts = state["token_embedding.weight"][[343] * 4][None].float()
    torch.testing.assert_close(method.text(prompts), text(tokens).text_embeds, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "repository"), [("clipreid_rn50", None), ("baseline", "timm/resnet18.a1_in1k")])
def test_method_loads_downloaded_weights(name, repository):
    settings = METHODS[name].Settings(image_size=64, **({"backbone": "resnet18.a1_in1k"} if repository else {}))
    method = METHODS[name](settings, 2)
    if repository:
        reference, layer = (
            read_state_dict(HubFile(repository, "model.safetensors").fetch())["conv1.weight"],
            method.backbone.network.conv1,
        )
    else:
        reference, layer = (
            read_state_dict(method.weights.fetch())["visual.conv1.weight"],
            method.image.trunk.stem.conv1.conv,
        )
    assert torch.equal(layer.weight, reference.float())
