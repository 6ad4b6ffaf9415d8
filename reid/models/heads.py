"""Pooling, neck and classifier layers."""

import torch
from torch import Tensor, nn


def neck(width: int) -> nn.BatchNorm1d:
    """Create a batch norm for features (B, `width`), with its bias frozen at zero (Luo et al., 2019)."""
    norm = nn.BatchNorm1d(width)
    norm.bias.requires_grad_(False)
    return norm


def classifier(width: int, identities: int, std: float = 0.001, bias: bool = False) -> nn.Linear:
    """Create a linear layer from `width` features to `identities` logits, with weights from N(0, `std`^2)."""
    layer = nn.Linear(width, identities, bias)
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class GeneralisedMean(nn.Module):
    """GeM pooling from (B, C, H, W) to (B, C), with one learned power that starts at 3."""

    def __init__(self) -> None:
        super().__init__()
        self.p = nn.Parameter(torch.tensor([3.0]))

    def forward(self, maps: Tensor) -> Tensor:
        return maps.to(self.p.dtype).clamp(min=1e-6).pow(self.p).mean((2, 3)).pow(1 / self.p)
