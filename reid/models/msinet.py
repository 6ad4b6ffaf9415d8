"""The searched network of Gu et al., MSINet (2023). Attribute names are the keys of the authors' checkpoints."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from reid.runtime.device import full_precision

Interaction = Literal["none", "swap", "gate", "cross"]
SEARCHED: tuple[Interaction, ...] = (
    *("gate", "gate", "swap", "gate"),
    *("cross", "gate", "gate", "none"),
    *("gate", "cross", "swap", "cross"),
)
WIDTHS = (64, 256, 384, 512)


def _build_conv_norm(in_channels: int, out_channels: int, kernel: int = 1, stride: int = 1, relu: bool = True) -> Any:
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
    activation = nn.ReLU(inplace=True) if relu else nn.Identity()
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(out_channels), relu=activation))


class LightConv(nn.Module):
    """A pointwise convolution, a depthwise 3x3 convolution, batch norm and ReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 1, bias=False)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, maps: Tensor) -> Tensor:
        return self.bn(self.conv2(self.conv1(maps))).relu_()


class BranchRouter(nn.Module):
    """Passes the two branches through, optionally swapped."""

    def __init__(self, swap: bool) -> None:
        super().__init__()
        self.swap = swap

    def forward(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return (second, first) if self.swap else (first, second)


class ChannelGate(nn.Module):
    """Squeeze-and-excitation on each branch, with shared weights."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(channels, channels // 16, 1)
        self.fc2 = nn.Conv2d(channels // 16, channels, 1)

    def forward(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return self._apply_gate(first), self._apply_gate(second)

    def _apply_gate(self, maps: Tensor) -> Tensor:
        return maps * self.fc2(self.fc1(maps.mean((2, 3), keepdim=True)).relu()).sigmoid()


class CrossAttention(nn.Module):
    """Channel attention on each branch, weighted by the correlation between the two branches' channels."""

    def __init__(self) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return _compute_cross_attention(first, second, self.gamma)


@full_precision
def _compute_cross_attention(first: Tensor, second: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    """The energy is an unscaled sum over all positions, which overflows half precision."""
    energy = -first.flatten(2) @ second.flatten(2).mT

    def apply_attention(maps: Tensor, energy: Tensor) -> Tensor:
        return maps + gamma * (energy.softmax(2) @ maps.flatten(2)).view(maps.shape)

    return apply_attention(first, energy), apply_attention(second, energy.mT)


def _build_interaction(name: Interaction, channels: int) -> nn.Module:
    if name == "gate":
        return ChannelGate(channels)
    return CrossAttention() if name == "cross" else BranchRouter(swap=name == "swap")


class Cell(nn.Module):
    """Two branches with a small and a large receptive field, which interact twice."""

    def __init__(self, in_channels: int, out_channels: int, interactions: Sequence[Interaction]) -> None:
        super().__init__()
        width = out_channels // 4
        self.conv1a, self.conv1b = _build_conv_norm(in_channels, width), _build_conv_norm(in_channels, width)
        self.conv2a, self.conv3a = LightConv(width), LightConv(width)
        self.conv2b, self.conv3b = (nn.Sequential(*(LightConv(width) for _ in range(3))) for _ in range(2))
        self._op2, self._op3 = (_build_interaction(name, width) for name in interactions)
        self.conv4a, self.conv4b = (_build_conv_norm(width, out_channels, relu=False) for _ in range(2))
        changes_width = in_channels != out_channels
        self.downsample: Any = (
            _build_conv_norm(in_channels, out_channels, relu=False) if changes_width else nn.Identity()
        )

    def run_branches(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return both branches before they are widened, each (B, out_channels / 4, H, W)."""
        small, large = self._op2(self.conv2a(self.conv1a(maps)), self.conv2b(self.conv1b(maps)))
        return self._op3(self.conv3a(small), self.conv3b(large))

    def forward(self, maps: Tensor) -> Tensor:
        small, large = self.run_branches(maps)
        return (self.conv4a(small) + self.conv4b(large) + self.downsample(maps)).relu_()


class MsiNetwork(nn.Module):
    """Maps images (B, 3, H, W) to the input and output of the last two cells, (B, 384 and 512, H / 16, W / 16)."""

    def __init__(self, interactions: Sequence[Interaction]) -> None:
        super().__init__()
        self.conv1 = _build_conv_norm(3, WIDTHS[0], kernel=7, stride=2)
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)
        self.cells = nn.Sequential()
        for stage, width in enumerate(WIDTHS[1:]):
            names = interactions[4 * stage : 4 * stage + 4]
            self.cells.extend([Cell(WIDTHS[stage], width, names[:2]), Cell(width, width, names[2:])])
            if width != WIDTHS[-1]:
                self.cells.append(nn.Sequential(_build_conv_norm(width, width), nn.AvgPool2d(2)))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        inner = self.cells[:-2](self.pool(self.conv1(images)))
        return inner, self.cells[-2:](inner)
