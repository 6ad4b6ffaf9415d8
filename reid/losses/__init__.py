"""Loss functions. They compute in float32 under autocast, and use masks so that no shape depends on the data."""

from reid.losses.alignment import spatial_alignment
from reid.losses.center import centre
from reid.losses.contrastive import supervised_contrastive
from reid.losses.identity import cross_entropy
from reid.losses.soft_neighbors import soft_nearest_neighbour
from reid.losses.sparse_pairwise import sparse_pairwise
from reid.losses.triplet import hardest_triplets, triplet

__all__ = [
    "centre",
    "cross_entropy",
    "hardest_triplets",
    "soft_nearest_neighbour",
    "sparse_pairwise",
    "spatial_alignment",
    "supervised_contrastive",
    "triplet",
]
