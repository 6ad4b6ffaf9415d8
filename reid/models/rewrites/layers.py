"""The rewritten forward passes, and the modules that each one matches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from reid.models import clip, msinet
from reid.models.ibn import InstanceBatchNorm
from reid.models.rewrites.folded_norm import sum_normalized_branches, update_running_statistics
from reid.models.rewrites.products import CrossProduct, get_accumulation_dtype

type RewrittenForward = Callable[..., Any]


class Rewrite(NamedTuple):
    find_forward: Callable[[Any], RewrittenForward | None]  # Returns None for a module that it does not apply to.
    is_default: bool = False  # Whether it is measured to pay on a GPU. Otherwise it needs `resources.experimental`.


def _match_class(module_class: type, forward: RewrittenForward) -> Callable[[Any], RewrittenForward | None]:
    return lambda module: forward if type(module) is module_class else None


def _run_dense_convolution(self: msinet.LightConv, maps: Tensor) -> Tensor:
    """A pointwise and a depthwise convolution with nothing between them are one dense 3x3 convolution."""
    weight = self.conv2.weight * self.conv1.weight
    return self.bn(F.conv2d(maps, weight.contiguous(memory_format=torch.channels_last), padding=1)).relu()


def _run_folded_cell(self: msinet.Cell, maps: Tensor) -> Tensor:
    small, large = self.run_branches(maps)
    branches = [(small, self.conv4a.conv, self.conv4a.bn), (large, self.conv4b.conv, self.conv4b.bn)]
    if isinstance(self.downsample, nn.Identity):
        return (sum_normalized_branches(branches) + maps).relu()
    return sum_normalized_branches([*branches, (maps, self.downsample.conv, self.downsample.bn)]).relu()


def _run_folded_bottleneck(self: Any, maps: Tensor) -> Tensor:
    """For timm's `resnet.Bottleneck`."""
    narrow = self.act1(self.bn1(self.conv1(maps)))
    branch = (self.aa(self.act2(self.drop_block(self.bn2(self.conv2(narrow))))), self.conv3, self.bn3)
    if self.downsample is None:
        return self.act3(sum_normalized_branches([branch]) + maps)
    return self.act3(sum_normalized_branches([branch, (maps, self.downsample[0], self.downsample[1])]))


def _run_folded_clip_bottleneck(self: Any, maps: Tensor) -> Tensor:
    """For timm's `byobnet.BottleneckBlock`, as CLIP's ResNet configures it."""
    branch = (self.conv2_kxk(self.conv1_1x1(maps)), self.conv3_1x1.conv, self.conv3_1x1.bn)
    if isinstance(self.shortcut, nn.Identity):
        return self.act(sum_normalized_branches([branch]) + maps)
    shortcut = (self.shortcut.pool(maps), self.shortcut.conv.conv, self.shortcut.conv.bn)
    return self.act(sum_normalized_branches([branch, shortcut]))


def _is_foldable(conv: Any, norm: Any) -> bool:
    is_pointwise = type(conv) is nn.Conv2d and conv.kernel_size == (1, 1) and conv.groups == 1 and conv.bias is None
    if not (is_pointwise and isinstance(norm, nn.BatchNorm2d)):
        return False
    has_activation = not isinstance(getattr(norm, "act", nn.Identity()), nn.Identity)
    return norm.affine and norm.track_running_stats and norm.momentum is not None and not has_activation


def _find_folded_forward(module: Any) -> RewrittenForward | None:
    from timm.models.byobnet import BottleneckBlock, DownsampleAvg
    from timm.models.resnet import Bottleneck

    if type(module) is msinet.Cell:
        return _run_folded_cell
    if type(module) is Bottleneck and module.se is None and module.drop_path is None:
        pairs: list[Any] = [(module.conv3, module.bn3), *([module.downsample] if module.downsample else [])]
        return _run_folded_bottleneck if all(len(pair) == 2 and _is_foldable(*pair) for pair in pairs) else None
    if type(module) is BottleneckBlock and isinstance(module.shortcut, nn.Identity | DownsampleAvg):
        unused_layers = (module.conv2b_kxk, module.attn, module.attn_last, module.drop_path)
        units = [module.conv3_1x1, *([module.shortcut.conv] if isinstance(module.shortcut, DownsampleAvg) else [])]
        is_plain = all(isinstance(layer, nn.Identity) for layer in unused_layers)
        if is_plain and all(_is_foldable(unit.conv, unit.bn) for unit in units):
            return _run_folded_clip_bottleneck
    return None


def _run_fused_ibn(self: InstanceBatchNorm, maps: Tensor) -> Tensor:
    """Per-image moments give the statistics of both halves, so one scale and shift replaces the split and concat."""
    values, half = maps.to(get_accumulation_dtype(maps)), maps.shape[1] // 2
    variance, mean = torch.var_mean(values, (2, 3), correction=0)
    if self.BN.training:
        batch_mean = mean[:, half:].mean(0)
        batch_variance = (variance[:, half:] + (mean[:, half:] - batch_mean).square()).mean(0)
        update_running_statistics(self.BN, batch_mean, batch_variance, maps.numel() // maps.shape[1])
    else:
        batch_mean, batch_variance = self.BN.running_mean, self.BN.running_var  # type: ignore[assignment]
    mean = torch.cat([mean[:, :half], batch_mean.expand(len(maps), -1)], dim=1)
    variance = torch.cat(
        [variance[:, :half] + self.IN.eps, (batch_variance + self.BN.eps).expand(len(maps), -1)], dim=1
    )
    scale = torch.cat([self.IN.weight, self.BN.weight]) * variance.rsqrt()
    shift = torch.cat([self.IN.bias, self.BN.bias]) - mean * scale
    return (values * scale[..., None, None] + shift[..., None, None]).to(maps.dtype)


def _run_half_cross_attention(self: msinet.CrossAttention, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Only the energy and its softmax need float32. The maps stay in half precision and channels-last."""
    first_rows, second_rows = (maps.flatten(2).mT for maps in (first, second))
    energy = -CrossProduct.apply(first_rows, second_rows)

    def apply_attention(maps: Tensor, rows: Tensor, energy: Tensor) -> Tensor:
        attended = rows @ energy.softmax(2).to(rows.dtype).mT
        return (maps + self.gamma * attended.mT.unflatten(2, maps.shape[2:])).to(maps.dtype)

    return apply_attention(first, first_rows, energy), apply_attention(second, second_rows, energy.mT)


def _run_space_to_depth_stem(self: nn.Conv2d, images: Tensor) -> Tensor:
    """A 7x7 convolution of stride 2 on 3 channels is a 4x4 one of stride 1 on 2x2 blocks, padded to 16 channels."""
    if images.shape[2] % 2 or images.shape[3] % 2:
        return self._conv_forward(images, self.weight, self.bias)

    def group_blocks(tensor: Tensor, before: int, after: int) -> Tensor:
        padded = F.pad(tensor, (before, after, before, after, 0, 1))
        return F.pixel_unshuffle(padded, 2).contiguous(memory_format=torch.channels_last)

    return F.conv2d(group_blocks(images, 4, 2), group_blocks(self.weight, 1, 0), self.bias)


def _run_patch_product(self: nn.Conv2d, images: Tensor) -> Tensor:
    """A convolution whose stride is its kernel size is one matrix product over the flattened patches."""
    size = self.stride[0]
    patches = images.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 4, 5, 1).flatten(3)
    return F.linear(patches, self.weight.movedim(1, 3).flatten(1), self.bias).movedim(3, 1)


def _find_stem_forward(module: Any) -> RewrittenForward | None:
    """cuDNN's tensor-core kernels need a multiple of 8 input channels, and an image has 3."""
    if type(module) is not nn.Conv2d or (module.in_channels, module.groups, module.dilation) != (3, 1, (1, 1)):
        return None
    geometry = (module.kernel_size, module.stride, module.padding)
    if geometry == ((7, 7), (2, 2), (3, 3)) and module.padding_mode == "zeros":
        return _run_space_to_depth_stem
    return _run_patch_product if geometry == ((module.stride[0],) * 2, (module.stride[0],) * 2, (0, 0)) else None


def _run_with_cudnn_attention(self: clip.VisionTower, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends, set_priority=True):
        return clip.VisionTower.forward(self, images)


REWRITES = {
    "dense_conv": Rewrite(_match_class(msinet.LightConv, _run_dense_convolution)),
    "folded_norm": Rewrite(_find_folded_forward),
    "fused_ibn": Rewrite(_match_class(InstanceBatchNorm, _run_fused_ibn)),
    "half_cross_attention": Rewrite(_match_class(msinet.CrossAttention, _run_half_cross_attention)),
    "wide_stem": Rewrite(_find_stem_forward),
    "cudnn_attention": Rewrite(_match_class(clip.VisionTower, _run_with_cudnn_attention)),
}
