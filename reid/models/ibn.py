"""ResNets as fast-reid builds them, with optional IBN-a layers and non-local blocks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class InstanceBatchNorm(nn.Module):
    """IBN-a (Pan et al., 2018): instance norm on the first half of the channels, and batch norm on the second."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.IN = nn.InstanceNorm2d(channels // 2, affine=True)
        self.BN = nn.BatchNorm2d(channels // 2)

    def forward(self, maps: Tensor) -> Tensor:
        first_half, second_half = maps.chunk(2, dim=1)
        # Group norm with one group per channel equals instance norm, and keeps the channels-last layout.
        normalized = F.group_norm(first_half, first_half.shape[1], self.IN.weight, self.IN.bias)
        return torch.cat([normalized.to(maps.dtype), self.BN(second_half)], dim=1)


class NonLocalBlock(nn.Module):
    """The dot-product non-local block of Wang et al. (2018), on (B, `channels`, H, W)."""

    def __init__(self, channels: int, inner_channels: int) -> None:
        super().__init__()
        self.theta, self.phi, self.g = (nn.Conv2d(channels, inner_channels, 1) for _ in range(3))
        self.W = nn.Sequential(nn.Conv2d(inner_channels, channels, 1), nn.BatchNorm2d(channels))

    def forward(self, maps: Tensor) -> Tensor:
        queries, keys, values = (layer(maps).flatten(2) for layer in (self.theta, self.phi, self.g))
        # There is no softmax, so the product is associative, and the (HW, HW) matrix is never formed.
        context = (values / keys.shape[2]) @ keys.mT
        return maps + self.W((context @ queries).unflatten(2, maps.shape[2:]))


def create_fast_reid_resnet(name: str, use_ibn: bool) -> Any:
    """Create timm's ResNet `name` with fast-reid's unpadded max pool and, if `use_ibn`, IBN-a in stages 1 to 3."""
    import timm

    network: Any = timm.create_model(name, num_classes=0, zero_init_last=False)
    network.maxpool = nn.MaxPool2d(3, stride=2, ceil_mode=True)
    if use_ibn:
        for block in (*network.layer1, *network.layer2, *network.layer3):
            block.bn1 = InstanceBatchNorm(block.bn1.num_features)
    return network
