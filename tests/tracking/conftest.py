import shutil

import pytest

from reid.tracking.experiment import MlflowClient


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """A SQLite store to copy, because creating one takes two seconds."""
    file = tmp_path_factory.mktemp("mlflow") / "empty.db"
    MlflowClient(f"sqlite:///{file}").search_experiments()
    return file


@pytest.fixture(autouse=True)
def _create_embedded_store(empty_store, workspace):
    workspace.mkdir()
    shutil.copy(empty_store, workspace / "mlflow.db")


@pytest.fixture
def shared_store(empty_store, tmp_path, monkeypatch):
    """The URI of a store outside the workspace. reid uses it through the client alone, as it does a server."""
    shutil.copy(empty_store, tmp_path / "shared.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/shared.db")
    return uri
