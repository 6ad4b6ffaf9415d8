"""Samplers, which choose the training images of each batch of an epoch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class TrainingLabels:
    """The labels of the N training images.

    Attributes:
        identities: Identity labels from 0, int64 (N,).
        cameras: Camera labels from 0, int64 (N,).
        attributes: One array (N,) for each attribute column that the method requests.
    """

    identities: np.ndarray
    cameras: np.ndarray
    attributes: dict[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def by_identity(self) -> list[np.ndarray]:
        """The image indices of each identity."""
        order = np.argsort(self.identities, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.identities))[:-1])


# Returns the batches of one epoch, each an array of indices into the training set.
type Sampler = Callable[[TrainingLabels, np.random.Generator], list[np.ndarray]]


@dataclass(frozen=True)
class PKSampler:
    """Splits each identity's images into groups of `instances`, and batches one group each of `identities` identities.

    The epoch ends when fewer than `identities` identities have a group left.
    """

    identities: int
    instances: int

    def __call__(self, labels: TrainingLabels, rng: np.random.Generator) -> list[np.ndarray]:
        remaining_groups = [self._split_into_groups(indices, rng) for indices in labels.by_identity]
        batches = []
        while len(remaining_groups) >= self.identities:
            slots = rng.choice(len(remaining_groups), self.identities, replace=False)
            batches.append(np.concatenate([remaining_groups[slot].pop() for slot in slots]))
            for slot in sorted(slots, reverse=True):
                if not remaining_groups[slot]:
                    remaining_groups[slot] = remaining_groups[-1]
                    remaining_groups.pop()
        return batches

    def _split_into_groups(self, indices: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        if len(indices) < self.instances:
            return [rng.choice(indices, self.instances)]
        used_count = len(indices) - len(indices) % self.instances
        return list(rng.permutation(indices)[:used_count].reshape(-1, self.instances))


@dataclass(frozen=True)
class CrossCameraSampler:
    """AdaSP's sampler. For each of `identities` identities it takes one anchor image and `instances - 1` others.

    The others come from cameras other than the anchor's, if the identity has any.
    """

    identities: int
    instances: int

    def __call__(self, labels: TrainingLabels, rng: np.random.Generator) -> list[np.ndarray]:
        step_count = max(1, len(labels.identities) // (self.identities * self.instances))
        identity_count = len(labels.by_identity)
        used_count = identity_count - identity_count % self.identities
        if not used_count:
            raise ValueError(f"A batch needs {self.identities} identities, but there are only {identity_count}.")
        batches: list[np.ndarray] = []
        while len(batches) < step_count:
            identity_batches = rng.permutation(identity_count)[:used_count].reshape(-1, self.identities)
            for identities in identity_batches[: step_count - len(batches)].tolist():
                batches.append(np.concatenate([self._sample_group(labels, identity, rng) for identity in identities]))
        return batches

    def _sample_group(self, labels: TrainingLabels, identity: int, rng: np.random.Generator) -> np.ndarray:
        indices = labels.by_identity[identity]
        anchor = indices[rng.integers(len(indices))]
        candidates = indices[labels.cameras[indices] != labels.cameras[anchor]]
        if not len(candidates):
            candidates = indices[indices != anchor] if len(indices) > 1 else indices
        return np.append(anchor, rng.choice(candidates, self.instances - 1, replace=len(candidates) < self.instances))


@dataclass(frozen=True)
class ShuffleSampler:
    """Takes every image once, in batches of `size`. The last batch may be smaller."""

    size: int

    def __call__(self, labels: TrainingLabels, rng: np.random.Generator) -> list[np.ndarray]:
        order = rng.permutation(len(labels.identities))
        return np.split(order, range(self.size, len(order), self.size))
