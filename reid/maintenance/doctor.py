"""Check that each node can run trials."""

import os
import platform
import shutil
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

import torch

from reid.errors import get_first_line
from reid.execution import cluster
from reid.storage.downloads import Download
from reid.storage.hashing import generate_token
from reid.storage.paths import get_node_cache_directory
from reid.storage.workspace import Workspace
from reid.tracking.store import get_database_file, get_server_uri, get_tracking_uri, strip_credentials

PACKAGES = ("torch", "torchvision", "timm", "kornia", "pyarrow", "pillow", "pydantic", "safetensors")
MIN_FREE_DISK_BYTES = 2 * 2**30


class DiagnosticResult(NamedTuple):
    check: str
    ok: bool
    detail: str


def run_diagnostics(
    workspace: Workspace, address: str | None, downloads: list[Download]
) -> dict[str, list[DiagnosticResult]]:
    """Return the results by node name, for this machine and for the Ray cluster at `address`, if given.

    `downloads` are the weights that each node must be able to read. Only the driver connects to MLflow, so only this
    machine is checked for that.
    """
    versions = _get_versions()
    results = {"this machine": [*check_node(workspace, downloads, versions, 0), _check_tracking(workspace)]}
    if not address:
        return results
    with cluster.open_ray_session(address) as nodes:
        problems = cluster.find_workspace_problems(workspace, nodes)
        # Otherwise Ray hides the GPUs from a task that reserves none.
        runtime_env = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        responses = cluster.run_on_each_node(
            nodes, _check_ray_node, workspace, downloads, versions, runtime_env=runtime_env
        )
    for node, response in responses.items():
        results[node.name] = [
            DiagnosticResult("shared workspace", node not in problems, problems.get(node, "sees the driver's files")),
            *(response if isinstance(response, list) else [DiagnosticResult("reid", False, str(response))]),
        ]
    return results


def _check_ray_node(
    workspace: Workspace, downloads: list[Download], expected_versions: dict[str, str]
) -> list[DiagnosticResult]:
    node = next(node for node in cluster.list_live_nodes() if node.id == cluster.get_current_node_id())
    return check_node(workspace, downloads, expected_versions, node.gpu)


def check_node(
    workspace: Workspace, downloads: list[Download], expected_versions: dict[str, str], expected_gpu_count: float
) -> list[DiagnosticResult]:
    """Check this process's package versions, GPUs, storage and access to `downloads`."""
    results = [_check_versions(expected_versions), _check_gpus(expected_gpu_count), _check_storage(workspace)]
    for download in downloads:
        is_available = download.is_available(workspace)
        detail = str(download) if is_available else f"{download}: run `reid fetch`"
        results.append(DiagnosticResult("weights", is_available, detail))
    return results


def _get_package_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "missing"


def _get_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {package: _get_package_version(package) for package in PACKAGES}


def _check_versions(expected_versions: dict[str, str]) -> DiagnosticResult:
    actual = _get_versions()
    mismatches = [
        f"{name} {actual[name]}, not {expected}"
        for name, expected in expected_versions.items()
        if actual[name] != expected
    ]
    detail = "; ".join(mismatches) or f"Python {actual['python']}, torch {actual['torch']}"
    return DiagnosticResult("versions", not mismatches, detail)


def _check_gpus(expected_count: float) -> DiagnosticResult:
    count = torch.cuda.device_count()
    if count < expected_count:
        return DiagnosticResult("GPUs", False, f"Ray offers {expected_count:g}, but PyTorch sees {count}")
    if not count:
        if shutil.which("nvidia-smi") and "CUDA_VISIBLE_DEVICES" not in os.environ:
            return DiagnosticResult("GPUs", False, "nvidia-smi is installed, but PyTorch sees no GPU")
        return DiagnosticResult("GPUs", True, "none")
    try:
        for index in range(count):
            (torch.ones(8, 8, device=index) @ torch.ones(8, 8, device=index)).sum().item()
    except RuntimeError as error:
        return DiagnosticResult("GPUs", False, get_first_line(error))
    return DiagnosticResult("GPUs", True, f"{count} x {torch.cuda.get_device_name()}")


def _check_storage(workspace: Workspace) -> DiagnosticResult:
    probe_file = workspace.scratch_directory / generate_token()
    try:
        probe_file.write_bytes(b"?")
        probe_file.delete()
    except OSError as error:
        return DiagnosticResult("storage", False, str(error))
    directory = get_node_cache_directory() if workspace.is_remote else workspace.get_local_path()
    free_bytes = shutil.disk_usage(directory).free
    detail = f"writable; {free_bytes / 2**30:,.1f} GiB free at {directory}"
    return DiagnosticResult("storage", free_bytes > MIN_FREE_DISK_BYTES, detail)


def _check_tracking(workspace: Workspace) -> DiagnosticResult:
    from reid.tracking.experiment import probe_store

    uri = strip_credentials(get_tracking_uri(workspace))
    problem = probe_store(workspace) if get_server_uri() or get_database_file(workspace).exists() else None
    return DiagnosticResult("tracking", problem is None, f"{uri}: {problem}" if problem else uri)
