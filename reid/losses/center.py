"""Center loss (Wen et al., 2016), with each center computed from the batch."""

from torch import Tensor

from reid.runtime.device import full_precision


@full_precision
def centre(features: Tensor, labels: Tensor) -> Tensor:
    """Return the mean squared distance from each row of `features` (B, D) to the mean of the rows with its label."""
    positive_mask = (labels[:, None] == labels).to(features.dtype)
    centers = positive_mask @ features / positive_mask.sum(1, keepdim=True)
    return (features - centers).square().sum(1).mean()
