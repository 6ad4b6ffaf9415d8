"""The soft nearest neighbor loss (Frosst et al., 2019), as TVRVI uses it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from reid.runtime.device import full_precision

MASKED_LOGIT = -1e9  # Finite, so that a fully masked row gives no NaN.


@full_precision
def soft_nearest_neighbour(features: Tensor, classes: Tensor, counted: Tensor) -> Tensor:
    """Return the smallest loss over 13 temperatures from 0.01 to 10.

    Args:
        features: (N, D). Distances are cosine distances.
        classes: Class labels (N,).
        counted: Boolean (N,). Rows that are False are ignored.
    """
    unit_features = F.normalize(features)
    temperatures = torch.logspace(-2, 1, 13, device=features.device, dtype=features.dtype)
    logits = -((1 - unit_features @ unit_features.T) ** 2) / temperatures[:, None, None]
    pair_mask = counted[:, None] & counted & ~torch.eye(len(features), dtype=torch.bool, device=features.device)
    positive_mask = pair_mask & (classes[:, None] == classes)
    log_total, log_positive = (
        logits.masked_fill(~mask, MASKED_LOGIT).logsumexp(2) for mask in (pair_mask, positive_mask)
    )
    has_positive = positive_mask.any(1)
    return (((log_total - log_positive) * has_positive).sum(1) / has_positive.sum().clamp(min=1)).amin()
