"""The Python API, for notebooks and scripts. Invalid input raises `UserError`."""

import dataclasses
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reid.errors import TrialsFailed

if TYPE_CHECKING:
    import pyarrow as pa
    from numpy.typing import ArrayLike

    from reid.evaluation.verification import OperatingPoint
    from reid.inference.model import Model

type AnyPath = str | PathLike[str]


def load_model(
    model: AnyPath,
    workspace: AnyPath | None = None,
    *,
    method: AnyPath | None = None,
    device: str = "auto",
    settings: Mapping[str, Any] | None = None,
) -> "Model":
    """Load a model for `embed`, `search` and `export`.

    Args:
        model: A trial id or a unique part of one, a weight file, an author's checkpoint, or an ONNX file.
        workspace: The workspace directory or URI. Defaults to that of the commands.
        method: The file that defines a user's method, or the method of an author's checkpoint.
        device: "auto", "cpu" or "cuda".
        settings: The method settings of an author's checkpoint or an ONNX file.
    """
    from reid.inference.model import Model
    from reid.methods.registry import MethodCode
    from reid.runtime.device import Device
    from reid.storage.workspace import open_workspace
    from reid.trial.model_file import open_model

    code = MethodCode.find(str(method), Path()) if method else None
    return Model(open_model(open_workspace(workspace), str(model), code, dict(settings or {})), Device.select(device))


def calibrate(
    model: "Model",
    far: float,
    workspace: AnyPath | None = None,
    *,
    weather: str | None = None,
    with_cameras: bool = False,
) -> "OperatingPoint":
    """Return `(threshold, true_accept_rate)` on validation identities. The threshold is `search`'s `max_distance`.

    Args:
        model: From `load_model`. It must have been trained with validation identities set aside.
        far: The fraction of pairs of different vehicles to accept, such as 0.01.
        workspace: Holds the training dataset.
        weather: The weather of the validation images. Defaults to the training weather, or to clean for `mixed`.
        with_cameras: For a method that embeds cameras, whether you will pass `cameras` to `embed`.
    """
    from reid.storage.workspace import open_workspace
    from reid.sweep.calibration import calibrate_threshold

    return calibrate_threshold(model.stored, open_workspace(workspace), far, weather, model.device, with_cameras)


def score(
    query: "ArrayLike",
    gallery: "ArrayLike",
    query_ids: "ArrayLike",
    gallery_ids: "ArrayLike",
    query_cameras: "ArrayLike | None" = None,
    gallery_cameras: "ArrayLike | None" = None,
    *,
    query_image_ids: "ArrayLike | None" = None,
    gallery_image_ids: "ArrayLike | None" = None,
    rerank: bool = False,
    device: str = "auto",
) -> dict[str, Any]:
    """Score embeddings by cosine distance, and return the fields of `RetrievalMetrics`.

    Args:
        query: Embeddings of shape (queries, width), as an array or a tensor.
        gallery: Embeddings of shape (images, width).
        query_ids: The identity of each query, as numbers or strings.
        gallery_ids: The identity of each gallery image.
        query_cameras: With `gallery_cameras`, excludes true matches from the query's own camera.
        gallery_cameras: The camera of each gallery image.
        query_image_ids: With `gallery_image_ids`, says which rows are the same image, since an image never matches
            itself. By default, rows with the same identity and embedding are.
        gallery_image_ids: An identifier for each gallery image, such as its path.
        rerank: Whether to apply k-reciprocal re-ranking.
        device: "auto", "cpu" or "cuda".
    """
    from reid.evaluation.arrays import CAMERA_ARRAYS, IMAGE_ID_ARRAYS, REQUIRED_ARRAYS, convert_to_array, score_arrays
    from reid.runtime.device import Device

    names = (*REQUIRED_ARRAYS, *CAMERA_ARRAYS, *IMAGE_ID_ARRAYS)
    values = (
        query,
        gallery,
        query_ids,
        gallery_ids,
        query_cameras,
        gallery_cameras,
        query_image_ids,
        gallery_image_ids,
    )
    arrays = {name: convert_to_array(value) for name, value in zip(names, values, strict=True) if value is not None}
    return score_arrays(arrays, Device.select(device), rerank).model_dump()


def run_sweep(
    sweep: AnyPath | Mapping[str, Any],
    workspace: AnyPath | None = None,
    *,
    address: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    replace: bool = False,
) -> "pa.Table":
    """Run the unfinished trials of a sweep, and return `results(sweep)`. Raises `TrialsFailed` if any trial fails.

    Args:
        sweep: A sweep file, the name of a shipped sweep, or the content of a sweep file as a mapping.
        workspace: The workspace directory or URI.
        address: The head of a running Ray cluster. By default, a local cluster is started.
        overrides: Settings to override, as with `--set`.
        replace: Discard the record of earlier launches under the sweep's name, as with `--replace`.
    """
    from reid.storage.workspace import open_workspace
    from reid.sweep import run
    from reid.sweep.config import Sweep

    if isinstance(sweep, Mapping):
        parsed_sweep = Sweep.from_mapping(dict(sweep), overrides or {}, Path(), "The sweep")
    else:
        parsed_sweep = Sweep.read(str(sweep), overrides or {})
    parsed_sweep = dataclasses.replace(parsed_sweep, replaces_record=replace)
    if failures := run.run_sweep(parsed_sweep, open_workspace(workspace), address).failures:
        raise TrialsFailed(failures)
    return results(parsed_sweep.config.name, workspace)


def results(sweep: AnyPath, workspace: AnyPath | None = None) -> "pa.Table":
    """Return the finished evaluations of a launched `sweep` (a name or a file), with the columns of results.csv."""
    from reid.storage.workspace import open_workspace
    from reid.sweep_results.sweep_record import open_sweep
    from reid.sweep_results.table import load_results_table

    workspace_root = open_workspace(workspace)
    return load_results_table(workspace_root, open_sweep(workspace_root, str(sweep)))
