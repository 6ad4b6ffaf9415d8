import copy

import numpy as np
import pytest
import torch
from timm.layers import ConvNormAct
from torch import nn

from reid.data.batches import map_images
from reid.data.images import encode_png
from reid.evaluation import embedder
from reid.methods.registry import MethodCode
from reid.models.folding import fold_batch_norms
from reid.runtime.device import Device
from tests.helpers import create_image


class SkipFromConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)

    def forward(self, images):
        maps = self.conv(images)
        return self.norm(maps) + maps


def randomize_batch_norms(network):
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                tensor.data.uniform_(0.5, 1.5)
            for tensor in (module.bias, module.running_mean):
                tensor.data.normal_(0, 0.2)
    return network.eval()


@pytest.mark.parametrize(
    ("build_network", "expected_pair_count"),
    [
        (lambda: nn.Sequential(nn.Conv2d(3, 6, 3, 2, 1, groups=3, padding_mode="reflect"), nn.BatchNorm2d(6)), 1),
        (lambda: nn.Sequential(ConvNormAct(3, 4, 3), ConvNormAct(4, 4, 1)), 2),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.BatchNorm2d(4)), 0),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(inplace=True), nn.BatchNorm2d(4)), 0),
        (SkipFromConvolution, 0),
    ],
)
def test_fold_batch_norms_preserves_outputs_and_restores_network(build_network, expected_pair_count):
    torch.manual_seed(0)
    network = randomize_batch_norms(build_network())
    probe, images = torch.randn(1, 3, 8, 8), torch.randn(5, 3, 8, 8)
    expected, state = network(images), copy.deepcopy(network.state_dict())
    with fold_batch_norms(network, lambda: network(probe)) as pair_count:
        assert pair_count == expected_pair_count
        torch.testing.assert_close(network(images), expected, atol=1e-5, rtol=1e-5)
    assert not any("forward" in vars(module) for module in network.modules())
    torch.testing.assert_close(network.state_dict(), state, atol=0, rtol=0)


@pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_embed_images_matches_unfolded_network(device_name, monkeypatch):
    monkeypatch.setattr(embedder, "CPU_BATCH_PIXELS", 3 * 32 * 48)
    monkeypatch.setattr(embedder, "MIN_IMAGES_FOR_FOLDING", {device_name: 0})
    device, code = Device.select(device_name, mixed=False), MethodCode("baseline")
    recipe = code.parse_recipe({"backbone": "test_resnet", "pretrained": False, "image_size": [32, 48]})
    method = device.move_module(randomize_batch_norms(code.method(recipe, 4)))
    images, rows = [encode_png(create_image(index)) for index in range(7)], np.arange(7)
    expected = map_images(method.embed, images, rows, (32, 48), method.preprocessing, device)

    is_folded, conv = [], method.backbone.network.get_submodule("layer1.0.conv1")
    conv.register_forward_hook(lambda module, *_: is_folded.append("forward" in vars(module)))
    rng_state = torch.get_rng_state()
    torch.testing.assert_close(embedder.embed_images(method, images, rows, device), expected, atol=1e-4, rtol=1e-4)
    assert is_folded[-1]
    assert torch.equal(torch.get_rng_state(), rng_state)
