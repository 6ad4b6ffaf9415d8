"""Score embeddings that were computed elsewhere, given as arrays or as an .npz file."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reid.errors import UserError, format_truncated_list, format_unknown_name
from reid.evaluation.metrics import RetrievalMetrics
from reid.evaluation.ranking import RetrievalLabels, average_metrics
from reid.evaluation.scoring import score_embeddings, validate_finite
from reid.evaluation.self_matches import infer_image_ids
from reid.runtime.device import Device

REQUIRED_ARRAYS = ("query", "gallery", "query_ids", "gallery_ids")
CAMERA_ARRAYS = ("query_cameras", "gallery_cameras")
IMAGE_ID_ARRAYS = ("query_image_ids", "gallery_image_ids")


def read_arrays(file: Path) -> dict[str, np.ndarray]:
    """Read the arrays that `score_arrays` uses from the .npz `file`, without unpickling anything."""
    if not zipfile.is_zipfile(file):
        problem = "is not an .npz file" if file.exists() else "does not exist"
        raise UserError(
            f"{file} {problem}. Create one with numpy.savez and the arrays {format_truncated_list(REQUIRED_ARRAYS)}."
        )
    with np.load(file, allow_pickle=False) as archive:
        # Ignoring a misnamed camera array would disable the camera rule and inflate the scores.
        misnamed = sorted(name for name in archive if "cam" in name.lower() and name not in CAMERA_ARRAYS)
        if misnamed and not set(CAMERA_ARRAYS) <= set(archive):
            raise UserError(f"{file}: " + format_unknown_name("array", misnamed[0], CAMERA_ARRAYS))
        arrays = {}
        for name in sorted(set(archive) & {*REQUIRED_ARRAYS, *CAMERA_ARRAYS, *IMAGE_ID_ARRAYS}):
            try:
                arrays[name] = archive[name]
            except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
                if "pickle" not in str(error):
                    raise UserError(f"{file}: array {name} is corrupt.") from None
                raise UserError(
                    f"{file}: array {name} contains pickled Python objects, which could run code. Save it with a "
                    "numeric dtype, or with .astype(str)."
                ) from None
    return arrays


def convert_to_array(values: Any) -> np.ndarray:
    """Convert an array-like, a tensor on any device, or a pandas or Arrow column to a NumPy array."""
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    array = np.asarray(values)
    if array.dtype != object:
        return array
    if all(isinstance(value, str | Path) for value in array.flat):
        return array.astype(str)
    return np.stack(list(array)) if np.ndim(array.flat[0]) else array


def score_arrays(arrays: Mapping[str, np.ndarray], device: Device, rerank: bool = False) -> RetrievalMetrics:
    """Score by cosine distance on `device`. An image that is in both query and gallery does not match itself.

    Args:
        arrays: `query` and `gallery` of shape (images, width), and one label per row in `query_ids` and `gallery_ids`.
            `CAMERA_ARRAYS` enable the camera rule. Without `IMAGE_ID_ARRAYS`, image ids are inferred from embeddings.
        device: Where distances are computed.
        rerank: Whether to apply k-reciprocal re-ranking.
    """
    optional_names = [name for pair in (CAMERA_ARRAYS, IMAGE_ID_ARRAYS) if arrays.keys() & pair for name in pair]
    if missing_names := [name for name in (*REQUIRED_ARRAYS, *optional_names) if name not in arrays]:
        raise UserError(f"These arrays are missing: {format_truncated_list(missing_names)}.")
    query, gallery = (_convert_embeddings(arrays[name], name) for name in ("query", "gallery"))
    if query.shape[1] != gallery.shape[1]:
        raise UserError(f"query has {query.shape[1]} columns, but gallery has {gallery.shape[1]}.")
    gallery = gallery.to(device.target)

    query_identities, gallery_identities = _encode_label_arrays(arrays, "ids")
    query_cameras = gallery_cameras = None
    if "query_cameras" in arrays:
        cameras = _encode_label_arrays(arrays, "cameras")
        if any(codes.any() for codes in cameras):  # With one camera, the rule would exclude every match.
            query_cameras, gallery_cameras = cameras
    if "query_image_ids" in arrays:
        query_image_ids, gallery_image_ids = _encode_label_arrays(arrays, "image_ids")
    else:
        query_image_ids, gallery_image_ids = infer_image_ids(query, gallery, query_identities, gallery_identities)

    query_labels = RetrievalLabels(query_identities, query_cameras, image_ids=query_image_ids)
    gallery_labels = RetrievalLabels(gallery_identities, gallery_cameras, image_ids=gallery_image_ids)
    result = score_embeddings(query, gallery, query_labels, gallery_labels, rerank=rerank)
    if not result.first_rank.any() and "query_image_ids" not in arrays and (query_image_ids >= 0).any():
        raise UserError(
            f"None of the {len(query):,} queries has a true match other than itself: a gallery row with a query's "
            "identity and embedding counts as the same image. If they are different images, add the arrays "
            f"{' and '.join(IMAGE_ID_ARRAYS)}, such as file names."
        )
    return average_metrics([result])


def _convert_embeddings(array: np.ndarray, name: str) -> Tensor:
    if array.ndim != 2 or not array.size or array.dtype.kind not in "fiub":
        raise UserError(
            f"{name} must be a numeric array with a row for each image, but has dtype {array.dtype} and shape "
            f"{array.shape}."
        )
    validate_finite(array, name)
    magnitudes = np.maximum(array.max(1).astype(float), -array.min(1).astype(float))
    magnitudes[magnitudes == 0] = 1
    # The squares of such values overflow or underflow float32. Rescaling a row does not change its cosines.
    if magnitudes.max() > 1e15 or magnitudes.min() < 1e-15:
        array = array / magnitudes[:, None]
    return torch.from_numpy(np.require(array, np.float32, ["C", "W"]))


def _encode_label_arrays(arrays: Mapping[str, np.ndarray], suffix: str) -> list[np.ndarray]:
    """Encode `query_{suffix}` and `gallery_{suffix}` as integers from 0, with one encoding for both."""
    labels = []
    for role in ("query", "gallery"):
        values, row_count = arrays[f"{role}_{suffix}"], len(arrays[role])
        if values.size != row_count or np.squeeze(values).ndim > 1:
            raise UserError(f"{role}_{suffix} has shape {values.shape}, but {role} has {row_count:,} rows.")
        if values.dtype == object or (values.dtype.kind == "f" and not np.isfinite(values).all()):
            raise UserError(f"{role}_{suffix} has values that are missing or not finite. Give every image a label.")
        values = values.ravel()
        labels.append(np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values)
    if (labels[0].dtype.kind == "U") != (labels[1].dtype.kind == "U"):
        raise UserError(
            f"query_{suffix} has dtype {labels[0].dtype}, but gallery_{suffix} has {labels[1].dtype}. Both must be "
            "strings, or both numbers."
        )
    return np.split(np.unique(np.concatenate(labels), return_inverse=True)[1], [len(labels[0])])
