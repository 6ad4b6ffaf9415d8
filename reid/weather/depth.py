"""Expand a batch's depth maps, or the ground plane, to the resolution of its pixels."""

import numpy as np
from torch import Tensor

from reid.weather.batch import HEIGHT_AXIS, WIDTH_AXIS, BatchMetadata, DeviceTensors, HostArrays, to_per_image

GROUND_TOP_METERS, GROUND_BOTTOM_METERS = 65, 22  # The ground plane's depth in the top and the bottom row.
MAX_DEPTH_METERS = 255


def get_row_fractions(metadata: BatchMetadata) -> np.ndarray:
    """Return float32 (B, 1, H, 1) that runs from 0 in each image's top row to 1 in its bottom row."""
    rows = metadata.get_source_indices(HEIGHT_AXIS).astype(np.float32)[:, None, :, None]
    return rows / to_per_image(np.maximum(metadata.sizes[:, HEIGHT_AXIS] - 1, 1))


def build_depth_arrays(metadata: BatchMetadata) -> HostArrays:
    """Return the arrays that `expand_depth` reads."""
    if metadata.depth_maps is None:
        slope = 1 / GROUND_BOTTOM_METERS - 1 / GROUND_TOP_METERS
        return {"ground_depth": 1 / (1 / GROUND_TOP_METERS + slope * get_row_fractions(metadata))}
    indices = []
    for axis in (HEIGHT_AXIS, WIDTH_AXIS):
        centers = metadata.get_source_indices(axis).astype(np.float32) + 0.5
        fractions = centers / metadata.sizes[:, [axis]].astype(np.float32)
        indices.append((fractions * metadata.depth_maps.shape[1 + axis]).astype(np.int64))
    return {
        "depth_maps": metadata.depth_maps,
        "depth_images": to_per_image(np.arange(len(metadata)), np.int64),
        "depth_rows": indices[HEIGHT_AXIS][:, None, :, None],
        "depth_columns": indices[WIDTH_AXIS][:, None, None, :],
    }


def expand_depth(tensors: DeviceTensors) -> Tensor:
    """Return float32 meters: (B, 1, H, W) by nearest-neighbor lookup, or (B, 1, H, 1) for the ground plane."""
    if "ground_depth" in tensors:
        return tensors["ground_depth"]
    return tensors["depth_maps"].float()[tensors["depth_images"], tensors["depth_rows"], tensors["depth_columns"]]
