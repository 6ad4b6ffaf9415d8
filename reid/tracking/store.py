"""Where the MLflow store is: on the server in MLFLOW_TRACKING_URI, or else embedded as a SQLite file."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from urllib.parse import quote, urlsplit

import psutil

from reid.errors import get_first_line
from reid.storage.hashing import compute_fingerprint
from reid.storage.paths import StoragePath, get_node_cache_directory
from reid.storage.workspace import Workspace

ARTIFACT_DIRECTORY_NAME = "mlflow-artifacts"
MAX_ERROR_LENGTH = 200
# SQLite's file locks are unreliable on these.
NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "glusterfs", "wekafs", "9p", "fuse.")


def get_server_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def get_tracking_uri(workspace: Workspace) -> str:
    return get_server_uri() or f"sqlite:///{quote(str(get_database_file(workspace)))}"


def get_database_file(workspace: Workspace) -> Path:
    """Return the embedded store's SQLite file. It is in the node's cache unless `workspace` is on a local disk."""
    is_local = not workspace.is_remote and not _is_on_network_file_system(workspace.path)
    return (Path(workspace.path) if is_local else _get_cache_directory(workspace)) / "mlflow.db"


def get_artifact_directory(workspace: Workspace) -> Path:
    """Return the embedded store's artifact root. It is in any workspace but S3, so that it can hold hard links."""
    return (_get_cache_directory(workspace) if workspace.is_remote else Path(workspace.path)) / ARTIFACT_DIRECTORY_NAME


def get_run_artifact_directory(workspace: Workspace, run_id: str) -> Path:
    return get_artifact_directory(workspace) / run_id / "artifacts"


def find_model_links(workspace: Workspace, model_files: Iterable[StoragePath]) -> list[Path]:
    """Return the artifacts that are hard links to `model_files`. They keep a deleted model's disk space in use."""
    if workspace.is_remote:
        return []
    inodes = {Path(file.path).stat().st_ino for file in model_files}
    return [path for path in get_artifact_directory(workspace).rglob("model.*") if path.stat().st_ino in inodes]


def strip_credentials(uri: str) -> str:
    parts = urlsplit(uri)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()


def format_mlflow_error(error: Exception, workspace: Workspace) -> str:
    """Return the first line of `error`, without the credentials in the tracking URI."""
    uri = get_tracking_uri(workspace).rstrip("/")
    return get_first_line(str(error).replace(uri, strip_credentials(uri)))[:MAX_ERROR_LENGTH]


def _get_cache_directory(workspace: Workspace) -> Path:
    return get_node_cache_directory() / "mlflow" / compute_fingerprint(str(workspace))


@cache
def _is_on_network_file_system(path: str) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if Path(path).is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(mounts, key=lambda mount: len(mount.mountpoint)).fstype.startswith(NETWORK_FILE_SYSTEMS)
