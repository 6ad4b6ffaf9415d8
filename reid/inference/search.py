"""Exact nearest-neighbor search over a gallery that arrives in blocks, so that its size does not bound memory."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reid.evaluation.scoring import validate_finite
from reid.models.distance import Distance
from reid.runtime.device import Device
from reid.utils.logging import track_progress

BLOCK_VALUES = 2**24  # The size of a gallery block, in float32 values.
MAX_BLOCK_ROWS = 2**14
QUERY_CHUNK_ROWS = {"cpu": 512, "cuda": 4096}


class Matches(NamedTuple):
    """The nearest gallery images of each query, nearest first. Both arrays have shape (queries, top)."""

    positions: np.ndarray  # Gallery indices, or -1 for a match that was rejected.
    distances: np.ndarray  # Infinity where the position is -1.

    def reject(self, is_rejected: np.ndarray) -> "Matches":
        """Drop the matches where `is_rejected` is true, moving the remaining ones to the front of their row."""
        order = np.argsort(is_rejected, axis=1, kind="stable")
        positions, distances = np.where(is_rejected, -1, self.positions), np.where(is_rejected, np.inf, self.distances)
        return Matches(np.take_along_axis(positions, order, 1), np.take_along_axis(distances, order, 1))


def get_block_row_count(embedding_size: int) -> int:
    """Return how many embeddings of `embedding_size` values make up a gallery block."""
    return max(1, min(MAX_BLOCK_ROWS, BLOCK_VALUES // embedding_size))


def find_nearest(
    queries: np.ndarray,
    gallery_blocks: Iterable[np.ndarray],
    gallery_size: int,
    distance: Distance,
    top: int,
    device: Device,
) -> Matches:
    """Return the `top` nearest gallery rows for each of `queries` (queries, ...).

    `gallery_blocks` yields `gallery_size` embeddings in consecutive blocks, and is read once.
    """
    chunks = _upload_embeddings(queries, "query", device).split(QUERY_CHUNK_ROWS[device.target.type])
    distances = [chunk.new_empty((len(chunk), 0)) for chunk in chunks]
    positions = [chunk_distances.long() for chunk_distances in distances]
    offset = 0
    with track_progress("Searching the gallery", gallery_size) as advance:
        for block in gallery_blocks:
            compute_distances = distance(_upload_embeddings(block, "gallery", device))
            for index, chunk in enumerate(chunks):
                nearest, columns = compute_distances(chunk).topk(min(top, len(block)), largest=False)
                candidates = torch.cat([distances[index], nearest], dim=1)
                distances[index], order = candidates.topk(min(top, candidates.shape[1]), largest=False)
                positions[index] = torch.cat([positions[index], columns + offset], dim=1).gather(1, order)
            offset += len(block)
            advance(len(block))
    return Matches(torch.cat(positions).cpu().numpy(), torch.cat(distances).cpu().numpy())


def _upload_embeddings(embeddings: np.ndarray, name: str, device: Device) -> Tensor:
    tensor = torch.from_numpy(np.require(embeddings, np.float32, ["C", "W"])).to(device.target)
    validate_finite(tensor, name)
    return tensor
