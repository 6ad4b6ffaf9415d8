"""The identity classification loss."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from reid.runtime.device import full_precision


@full_precision
def cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float = 0.1, spread: Literal["all", "others"] = "all"
) -> Tensor:
    """Return the mean cross-entropy of `logits` (B, C) against `labels` (B,), with label smoothing.

    `spread` says whether the probability `smoothing` goes to all classes, or only to the wrong ones.
    """
    class_count = logits.shape[1]
    if spread == "others":
        smoothing *= class_count / (class_count - 1)
    return F.cross_entropy(logits, labels, label_smoothing=smoothing)
