"""Zhou et al., Adaptive Sparse Pairwise Loss for Object Re-Identification (2023)."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from reid.runtime.device import full_precision

Positive = Literal["adasp", "sp-h", "sp-lh"]


@full_precision
def sparse_pairwise(features: Tensor, labels: Tensor, temperature: float, positive: Positive = "adasp") -> Tensor:
    """Contrast one soft positive similarity with one soft negative similarity for each identity.

    Args:
        features: (B, D). Similarities are cosines.
        labels: Identity labels (B,).
        temperature: Of the soft minimum and maximum.
        positive: "sp-h" takes the hardest positive, "sp-lh" the least hard, and "adasp" an adaptive blend of the two.
    """
    unit_features = F.normalize(features)
    logits = unit_features @ unit_features.T / temperature
    positive_mask = labels[:, None] == labels

    def logsumexp_within_identity(values: Tensor) -> Tensor:
        return torch.where(positive_mask, values, -torch.inf).logsumexp(1)

    negative = temperature * logsumexp_within_identity(logits.masked_fill(positive_mask, -torch.inf).logsumexp(1))
    farthest_positives = logsumexp_within_identity(-logits)
    hardest = -temperature * logsumexp_within_identity(farthest_positives)
    least_hard = temperature * logsumexp_within_identity(-farthest_positives)
    if positive == "adasp":
        blend = torch.where(hardest > 0, 2 * hardest * least_hard / (hardest + least_hard), 0).detach()
        positive_similarity = torch.lerp(least_hard, hardest, blend)
    else:
        positive_similarity = hardest if positive == "sp-h" else least_hard
    # Every row holds its identity's value, so weighting by 1 / (images of the identity) averages over identities.
    weights = positive_mask.sum(1).to(features.dtype).reciprocal()
    return (weights * F.softplus((negative - positive_similarity) / temperature, threshold=50)).sum() / weights.sum()
