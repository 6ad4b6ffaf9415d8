"""A run's artifacts, and how they reach the store without a second copy of the weights on disk."""

import os
import platform
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from reid.storage.hashing import compute_fingerprint
from reid.storage.paths import StoragePath
from reid.storage.workspace import Workspace
from reid.trial.sources import load_trial_sources
from reid.trial.store import CompletionRecord, TrialRecord, TrialStore

MODEL_DIRECTORY = "model"


@dataclass(frozen=True)
class TrainedModel:
    store: TrialStore
    trial: TrialRecord
    weights: StoragePath


@dataclass(frozen=True)
class RunArtifacts:
    files: dict[str, StoragePath] = field(default_factory=dict)  # Workspace files, by artifact path.
    model: TrainedModel | None = None

    def compute_fingerprint(self, artifact_uri: str) -> str:
        """Changes with the set of files, and when the store has moved, since a copy does not preserve hard links."""
        weights = self.model and self.model.weights.path.rpartition("/attempts/")[2]
        return compute_fingerprint(artifact_uri, {path: file.name for path, file in self.files.items()}, weights)


def collect_trial_artifacts(
    store: TrialStore, trial: TrialRecord, completion: CompletionRecord | None, evaluation_names: dict[str, str]
) -> RunArtifacts:
    """List a trial's artifacts. `evaluation_names` has the metric prefix of each finished evaluation's fingerprint."""
    files = {"settings.json": store.record_file}
    if completion is None:
        return RunArtifacts(files)
    for fingerprint, name in evaluation_names.items():
        files[f"rankings/{name.replace('/', '-')}.jpg"] = store.get_results_directory(completion) / f"{fingerprint}.jpg"
    return RunArtifacts(files, TrainedModel(store, trial, store.get_model_file(completion)))


def link_artifacts(artifacts: RunArtifacts, workspace: Workspace, directory: Path) -> None:
    """Write `artifacts` to a run's `directory` in the embedded store, as hard links where possible.

    Weights are never copied. If they cannot be linked, as from S3, the model refers to its trial in `workspace`.
    """
    for path, file in artifacts.files.items():
        if not _create_hard_link(file, directory / path):
            _write_file(directory / path, file.read_bytes())
    if model := artifacts.model:
        targets = (directory / MODEL_DIRECTORY / model.weights.name, directory / model.weights.name)
        has_weights = all(_create_hard_link(model.weights, target) for target in targets)
        _write_model_files(model, directory / MODEL_DIRECTORY, None if has_weights else workspace)


def upload_artifacts(artifacts: RunArtifacts, client: Any, run_id: str, include_weights: bool) -> None:
    """Upload `artifacts` with the MLflow `client`. Remote weights pass through a temporary file."""
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        for path, file in artifacts.files.items():
            _write_file(directory / path, file.read_bytes())
        if model := artifacts.model:
            _write_model_files(model, directory / MODEL_DIRECTORY, None)
            if include_weights and model.weights.is_remote:
                _write_file(directory / MODEL_DIRECTORY / model.weights.name, model.weights.read_bytes())
            elif include_weights:
                client.log_artifact(run_id, model.weights.path, MODEL_DIRECTORY)
        client.log_artifacts(run_id, temporary)


def write_files(directory: Path, files: dict[str, bytes]) -> None:
    for path, content in files.items():
        _write_file(directory / path, content)


def _write_model_files(model: TrainedModel, directory: Path, workspace: Workspace | None) -> None:
    """Write the MLmodel file and a user's method. With a `workspace`, the weights are loaded from there.

    There is no requirements.txt, because the package named `reid` on PyPI is an unrelated one.
    """
    config = {"device": "auto", "weights": model.weights.name}
    if workspace:
        config = {"device": "auto", "trial": model.trial.id, "workspace": str(workspace)}
    if model.trial.own_method and (bundle := load_trial_sources(model.store, model.trial.method)):
        config["method"] = f"source/{bundle.filename}"
        for path, text in (*bundle.modules, (bundle.filename, bundle.source)):
            _write_file(directory / "source" / path, text.encode())
    flavor = {"loader_module": "reid.pyfunc", "python_version": platform.python_version(), "config": config}
    content = {"artifact_path": MODEL_DIRECTORY, "flavors": {"python_function": flavor}}
    _write_file(directory / "MLmodel", yaml.safe_dump(content).encode())


def _create_hard_link(source: StoragePath, target: Path) -> bool:
    """Replace `target` with a hard link to `source`. Returns False if their file systems do not allow one."""
    if source.is_remote:
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    link = target.with_name(f".{target.name}.link")
    link.unlink(missing_ok=True)
    try:
        os.link(source.path, link)
    except FileNotFoundError:
        raise
    except OSError:
        return False
    link.replace(target)
    link.unlink(missing_ok=True)  # `replace` does nothing if both names already are the same file.
    return True


def _write_file(target: Path, content: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # Writing through a hard link would change the workspace's file.
    target.write_bytes(content)
