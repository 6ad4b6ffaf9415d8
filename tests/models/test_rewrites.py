"""Each rewrite must compute the plain layer's function: outputs, gradients and running statistics, in float64."""

import copy
from dataclasses import replace

import pytest
import torch
from timm.models.byobnet import ByobNet, model_cfgs
from timm.models.resnet import Bottleneck, downsample_avg, downsample_conv
from torch import nn

from reid.models import clip, msinet
from reid.models.ibn import InstanceBatchNorm
from reid.models.rewrites import LayerRewriter, select_rewrites
from reid.models.rewrites.layers import REWRITES


def build_clip_stages():
    config = model_cfgs["resnet50_clip_gap"]
    blocks = tuple(replace(block, d=2, c=32) for block in config.blocks[:2])
    return ByobNet(replace(config, blocks=blocks, stem_chs=(8, 8, 16)), num_classes=0).stages


def build_vision_tower():
    tower = clip.VisionTower.__new__(clip.VisionTower)
    nn.Module.__init__(tower)
    from timm.models.vision_transformer import VisionTransformer

    tower.trunk = VisionTransformer((12, 8), 4, 16, embed_dim=64, depth=2, num_heads=1, pre_norm=True, num_classes=0)
    tower.proj = nn.Parameter(torch.randn(64, 4))
    return tower


# The rewrite, the number of input channels, and a function that builds a network with matching layers.
CASES = {
    "light_conv": ("dense_conv", 16, lambda: msinet.LightConv(16)),
    "widening_cell": ("folded_norm", 16, lambda: msinet.Cell(16, 64, ("gate", "swap"))),
    "residual_cell": ("folded_norm", 16, lambda: msinet.Cell(16, 16, ("none", "cross"))),
    "bottleneck": ("folded_norm", 16, lambda: Bottleneck(16, 4)),
    "strided_bottleneck": ("folded_norm", 16, lambda: Bottleneck(16, 8, 2, downsample_conv(16, 32, 1, 2))),
    "clip_bottlenecks": ("folded_norm", 16, build_clip_stages),
    "ibn": ("fused_ibn", 16, lambda: InstanceBatchNorm(16)),
    "cross_attention": ("half_cross_attention", 16, lambda: msinet.Cell(16, 16, ("cross", "cross"))),
    "resnet_stem": ("wide_stem", 3, lambda: nn.Conv2d(3, 8, 7, 2, 3)),
    "patch_stem": ("wide_stem", 3, lambda: nn.Conv2d(3, 8, 4, 4)),
    "vision_tower": ("cudnn_attention", 16, build_vision_tower),
}


def run_forward_backward(network, inputs):
    inputs = inputs.clone().requires_grad_()
    output = network(inputs)
    output = output[-1] if isinstance(output, tuple) else output
    (output * torch.linspace(-1, 2, output.numel(), dtype=output.dtype).view(output.shape)).sum().backward()
    gradients = {name: parameter.grad for name, parameter in network.named_parameters() if parameter.grad is not None}
    return {"output": output, "input gradient": inputs.grad, "gradients": gradients, "state": network.state_dict()}


@pytest.mark.parametrize("mode", ["training", "frozen", "one_frozen_norm"])
@pytest.mark.parametrize("case", CASES)
def test_rewrite_matches_the_plain_layer(case, mode):
    name, channel_count, build_network = CASES[case]
    torch.manual_seed(0)
    plain = build_network().double().to(memory_format=torch.channels_last)
    for tensor in plain.state_dict().values():
        if tensor.ndim == 1:  # Scales, biases and running statistics start at constants, which would hide mistakes.
            tensor.uniform_(0.5, 1.5)
    if mode == "frozen":
        plain.eval().requires_grad_(False)
    if mode == "one_frozen_norm":
        for norm in [module for module in plain.modules() if isinstance(module, nn.BatchNorm2d)][-1:]:
            norm.eval().requires_grad_(False)
    rewritten = copy.deepcopy(plain)
    inputs = (torch.randn(4, channel_count, 12, 8, dtype=torch.float64) + 1).to(memory_format=torch.channels_last)
    rewriter = LayerRewriter(rewritten, [name])

    with rewriter.apply():
        assert any(type(module).__name__.startswith("Rewritten") for module in rewritten.modules())
        actual = run_forward_backward(rewritten, inputs)
    torch.testing.assert_close(actual, run_forward_backward(plain, inputs), rtol=1e-9, atol=1e-9)
    assert [type(module) for module in rewritten.modules()] == [type(module) for module in plain.modules()]


def test_folded_norm_skips_blocks_that_it_cannot_express():
    blocks = nn.Sequential(Bottleneck(16, 4, attn_layer="se"), Bottleneck(16, 8, 2, downsample_avg(16, 32, 1, 2)))
    assert LayerRewriter(blocks, ["folded_norm"]).matches == []


def test_rewrites_are_never_selected_on_a_cpu(cpu):
    assert select_rewrites(replace(cpu, experimental=True)) == []
    assert {name for name, _, _ in CASES.values()} == set(REWRITES)
