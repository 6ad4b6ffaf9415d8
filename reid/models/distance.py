"""Distances between embeddings."""

from collections.abc import Callable

import torch
from torch import Tensor

from reid.runtime.device import full_precision

MIN_SQUARED_DISTANCE = 1e-5  # Near zero, the square root would amplify rounding errors enough to change a ranking.

# Maps gallery embeddings (G, ...) to a function from query embeddings (Q, ...) to distances (Q, G).
type Distance = Callable[[Tensor], Callable[[Tensor], Tensor]]


def prepare_cosine_distance(gallery: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function from queries (Q, D) to 1 - cosine similarity with `gallery` (G, D), as (Q, G)."""
    # The gallery may take gigabytes, so the products are scaled instead of normalizing a copy of it.
    scale, one = -_compute_inverse_norms(gallery), gallery.new_ones(())

    def compute_distances(queries: Tensor) -> Tensor:
        products = (queries * _compute_inverse_norms(queries)[:, None]) @ gallery.T
        return torch.addcmul(one, products, scale, out=products)

    return compute_distances


def _compute_inverse_norms(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=1).clamp(min=1e-30).reciprocal()


def prepare_common_view_distance(gallery: Tensor) -> Callable[[Tensor], Tensor]:
    """Return TVRVI's distance from queries (Q, 1 + views, D) to `gallery` (G, 1 + views, D).

    It is the distance between the global features, plus the mean distance over the views that both images show. With
    no view in common the global distance counts twice, since adding zero would favor such pairs.
    """

    def compute_distances(queries: Tensor) -> Tensor:
        global_distances = _compute_unit_distances(queries[:, 0], gallery[:, 0])
        if gallery.shape[1] == 1:
            return global_distances
        view_distances, shared_counts = compute_view_distances(queries[:, 1:], gallery[:, 1:])
        return view_distances.add_(global_distances.addcmul_(global_distances, shared_counts.eq_(0)))

    return compute_distances


@full_precision
def compute_view_distances(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Compare `first` (M, views, D) with `second` (N, views, D). A view is a unit vector, or zeros if it is absent.

    Returns:
        The mean distance over the views that each pair shares, and the number of those views, both (M, N).
    """
    first_present, second_present = (
        (torch.linalg.vector_norm(views, dim=2) > 0.5).to(views.dtype) for views in (first, second)
    )
    totals = first.new_zeros(len(first), len(second))
    for view in range(first.shape[1]):
        distances = _compute_unit_distances(first[:, view], second[:, view])
        totals.addcmul_(distances * first_present[:, view, None], second_present[:, view])
    shared_counts = first_present @ second_present.T
    return totals.div_(shared_counts.clamp(min=1)), shared_counts


def _compute_unit_distances(first: Tensor, second: Tensor) -> Tensor:
    """Return the Euclidean distances (M, N) between the unit vectors `first` (M, D) and `second` (N, D)."""
    return torch.addmm(first.new_full((), 2), first, second.T, alpha=-2).clamp_(min=MIN_SQUARED_DISTANCE).sqrt_()
