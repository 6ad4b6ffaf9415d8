"""The batch-hard triplet loss (Hermans et al., 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from reid.runtime.device import full_precision


@full_precision
def triplet(features: Tensor, labels: Tensor, margin: float | None = 0.3, squared: bool = False) -> Tensor:
    """Return `hardest_triplets` on the Euclidean distances, or `squared` distances, between `features` (B, D)."""
    squared_norms = features.square().sum(1)
    squared_distances = (squared_norms[:, None] + squared_norms - 2 * features @ features.T).clamp(min=1e-12)
    return hardest_triplets(squared_distances if squared else squared_distances.sqrt(), labels, margin)


def hardest_triplets(distances: Tensor, labels: Tensor, margin: float | None, usable: Tensor | None = None) -> Tensor:
    """Return the mean loss of each anchor's farthest positive and nearest negative.

    Args:
        distances: Pairwise distances (B, B).
        labels: Identity labels (B,).
        margin: The hinge's margin. None uses softplus instead.
        usable: Boolean (B, B), the pairs to consider. An anchor with no usable positive or negative is ignored.
    """
    is_same = labels[:, None] == labels
    positive_mask, negative_mask = (is_same, ~is_same) if usable is None else (is_same & usable, ~is_same & usable)
    is_anchor = positive_mask.any(1) & negative_mask.any(1)
    farthest_positives = distances.masked_fill(~positive_mask, -torch.inf).amax(1)
    gaps = farthest_positives - distances.masked_fill(~negative_mask, torch.inf).amin(1)
    return (F.softplus(gaps) if margin is None else F.relu(gaps + margin)).sum() / is_anchor.sum().clamp(min=1)
