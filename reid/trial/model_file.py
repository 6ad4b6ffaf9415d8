"""Saves and loads a trained model as one self-describing safetensors file."""

import copy
import json
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from reid.errors import UserError
from reid.methods import Method, Preprocessing, TrainingSetInfo
from reid.methods.build import build_method
from reid.methods.onnx_model import OnnxModel, resolve_onnx_settings
from reid.methods.registry import STORED_METHODS, MethodCode
from reid.models.onnx_file import is_onnx_file
from reid.models.weights import copy_to_host, load_state_strictly, read_state_dict
from reid.storage.paths import StoragePath
from reid.storage.workspace import Workspace
from reid.trial.sources import load_trial_sources
from reid.trial.store import TrialRecord, TrialStore
from reid.utils.logging import get_logger

logger = get_logger(__name__)

TRAINED_ON = "reid.trained_on"  # The tensor of the training images' digests, which prevents scoring on them.
STORED_SOURCE_HINT = "The trial's directory has the original as method.py, or under source/ if it has several files."


class ModelRecord(TrialRecord):
    """The metadata of a model file."""

    preprocessing: Preprocessing
    environment: dict[str, str]
    training_set: TrainingSetInfo | None = None


@dataclass(frozen=True)
class StoredModel:
    """A loaded model.

    Attributes:
        method: The network with its trained weights.
        record: How it was trained. None for a checkpoint of the authors' code.
        trained_on: The digests of its training images, uint64 (N,).
        store: The trial that holds its results. None if there is no such trial, or if `edited_code` is set.
        edited_code: The fingerprint of the user's source files, if they differ from the ones it was trained with.
    """

    method: Method
    record: TrialRecord | None = None
    trained_on: np.ndarray | None = None
    store: TrialStore | None = None
    edited_code: str | None = None

    def copy(self) -> Self:
        return replace(self, method=copy.deepcopy(self.method))


def serialize_model(method: Method, record: TrialRecord, environment: dict[str, str], trained_on: np.ndarray) -> bytes:
    """Return the content of the model file. `trained_on` has the uint64 digest of each training image."""
    metadata = record.model_dump() | {
        "preprocessing": asdict(method.preprocessing),
        "environment": environment,
        "training_set": asdict(method.training_set),
    }
    tensors = copy_to_host(method.state_dict()) | {TRAINED_ON: torch.from_numpy(trained_on.view(np.int64))}
    return safetensors.torch.save(tensors, {"reid": json.dumps(metadata)})


def open_model(workspace: Workspace, name: str, code: MethodCode | None, settings: dict[str, Any]) -> StoredModel:
    """Load a model.

    Args:
        workspace: Where to look for trials.
        name: A weight file, an ONNX file, a trial's directory, or all or part of a trial id.
        code: The method. Required for a user's method and for a checkpoint of the authors' code.
        settings: The settings that a checkpoint of the authors' code, or an ONNX model, was trained with.
    """
    path = Path(name).expanduser()
    if is_onnx_file(path):
        if code is not None:
            raise UserError(f"{path} contains its own network. Remove --method.")
        return StoredModel(OnnxModel(OnnxModel.Settings.parse(resolve_onnx_settings(path, settings), name), 0))
    record = _read_model_record(path) if path.is_file() else None
    if path.is_file() and record is None:
        if code is None:
            raise UserError(
                f"reid did not write {path}. For an author's checkpoint add --method, such as adasp, or baseline for "
                "fast-reid's ResNets."
            )
        recipe = code.method.get_checkpoint_settings().parse(settings | {"pretrained": False}, code.name)
        return StoredModel(code.method.from_authors(recipe, read_state_dict(path)))
    if settings:
        raise UserError(f"'{next(iter(settings))}' cannot be set: a model that reid trained carries its own settings.")
    if record:
        return _load_model_file(path, code, _find_source_trial(workspace, record, path))
    directory_store = TrialStore(StoragePath.from_uri(path))
    store = (
        directory_store if path.is_dir() and directory_store.record_file.exists() else TrialStore.find(workspace, name)
    )
    if store is None:
        raise UserError(f"'{name}' is neither a file nor a trial in {workspace}. `reid status SWEEP` lists trials.")
    return load_trial(store, code)


def load_trial(store: TrialStore, code: MethodCode | None) -> StoredModel:
    """Load the final weights of the trial in `store`. `code` is required for a user's method."""
    completion = store.load_completion()
    if completion is None:
        raise UserError(f"The trial {store.root.name} has not finished training. Run its command again.")
    file = store.get_model_file(completion)
    if not file.exists() or zlib.crc32(file.get_local_path().read_bytes()) != completion.weights_crc32:
        raise UserError(f"{file} is missing or damaged. Delete {store.root} to train the trial again.")
    return _load_model_file(file.get_local_path(), code, store)


def _find_source_trial(workspace: Workspace, record: ModelRecord, file: Path) -> TrialStore | None:
    """Return the trial in `workspace` whose final weights `file` is a copy of."""
    store = TrialStore.from_id(workspace, Path(record.id).name)
    completion = store.load_completion()
    return store if completion and completion.weights_crc32 == zlib.crc32(file.read_bytes()) else None


def _read_model_record(file: Path) -> ModelRecord | None:
    """Return the metadata of `file`, or None if reid did not write it."""
    try:
        with safe_open(file, "pt") as reader:
            text = (reader.metadata() or {}).get("reid")
    except SafetensorError:
        if file.suffix == ".safetensors":
            raise UserError(f"{file} is cut off or damaged. Copy it again.") from None
        return None
    return ModelRecord.from_json(text, file) if text else None


def _load_model_file(file: Path, code: MethodCode | None, store: TrialStore | None) -> StoredModel:
    record = _read_model_record(file)
    assert record
    code = _select_code(record, code)
    edited_code = code.bundle.fingerprint if code.bundle and not _is_same_code(record, code, store) else None
    fields = code.method.Settings.model_fields
    values = {key: value for key, value in record.recipe.items() if key in fields or not edited_code}
    training_set = record.training_set or TrainingSetInfo(record.identities, record.images)
    tensors = safetensors.torch.load_file(file)
    trained_on = tensors.pop(TRAINED_ON).numpy().view(np.uint64)
    try:
        method = build_method(code.method, code.parse_recipe(values | {"pretrained": False}), training_set)
        if isinstance(method, OnnxModel):
            method.graph = tensors["graph"]  # The settings do not determine its length.
        load_state_strictly(method, tensors, record.method)
    except UserError as error:
        if not edited_code:
            raise
        raise UserError(
            f"{code.name}.py differs from the code that trained this model. {error} {STORED_SOURCE_HINT}"
        ) from None
    method.preprocessing = record.preprocessing
    if edited_code:
        logger.warning(
            f"{code.name}.py, or a module that it imports, differs from the code that trained {record.id}. The weights "
            "fit, so the edited code runs, with the stored settings. The trial's scores are neither reused nor changed."
        )
    return StoredModel(method, record, trained_on, None if edited_code else store, edited_code)


def _select_code(record: ModelRecord, code: MethodCode | None) -> MethodCode:
    if record.own_method:
        if code is None or code.bundle is None:
            raise UserError(
                f"This model needs {record.method}.py, and reid runs no code that you do not name. Add --method with "
                f"that file. {STORED_SOURCE_HINT}"
            )
        return code
    if record.method not in STORED_METHODS or (code and code != MethodCode(record.method)):
        raise UserError(f"This is a {record.method} model. Leave out --method, or upgrade reid if it lacks that one.")
    return MethodCode(record.method)


def _is_same_code(record: ModelRecord, code: MethodCode, store: TrialStore | None) -> bool:
    """Return whether `code` is the code that trained `record`, apart from comments and formatting."""
    if code.version == record.method_version:
        return True
    stored_bundle = load_trial_sources(store, record.method) if store else None
    if stored_bundle is None or code.bundle is None or stored_bundle.fingerprint != code.bundle.fingerprint:
        return False
    return code.compute_version(stored_bundle) == record.method_version
