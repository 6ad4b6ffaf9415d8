"""Supervised contrastive loss, as CLIP-ReID uses it."""

from torch import Tensor

from reid.runtime.device import full_precision


@full_precision
def supervised_contrastive(anchors: Tensor, others: Tensor, labels: Tensor) -> Tensor:
    """Contrast `anchors` (B, D) with `others` (B, D) by raw dot products. Row i of both has the label `labels[i]`."""
    positive_mask = labels[:, None] == labels
    return -(((anchors @ others.T).log_softmax(1) * positive_mask).sum(1) / positive_mask.sum(1)).mean()
