"""MSINet's spatial alignment loss (Gu et al., 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from reid.runtime.device import full_precision


@full_precision
def spatial_alignment(maps: Tensor, queries: Tensor, keys: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positive and the negative term.

    Args:
        maps: Feature maps (B, C, H, W).
        queries: A projection of `maps`, (B, C', H, W).
        keys: Another projection of `maps`, (B, C', H, W).
        labels: Identity labels (B,).
    """
    positions = maps.flatten(2).mT.contiguous()
    # All pairs of positions would take gigabytes. So loop over anchors, and use `max`, which saves only its indices.
    responses = F.normalize(torch.stack([(positions @ anchor.T).max(2).values for anchor in positions]), dim=2)
    attention = F.normalize((queries.flatten(2).mT @ keys.flatten(2)).max(2).values)

    positive_mask = (labels[:, None] == labels).to(maps.dtype)
    positive = 1 - (positive_mask * (responses * attention[:, None]).sum(2)).sum() / positive_mask.sum()
    # The sum of the cosines of all pairs of unit vectors is the squared norm of their sum.
    negative_mask = 1 - positive_mask
    negative = 1 - (negative_mask[..., None] * responses).sum(1).square().sum() / negative_mask.sum(1).square().sum()
    return positive, negative
