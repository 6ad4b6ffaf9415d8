"""Detect a GPU that is installed but that this PyTorch build cannot use."""

import os
import re
import shutil
import subprocess
import warnings
from collections.abc import Sequence

import torch

NVIDIA_SMI_TIMEOUT_SECONDS = 30
OLDER_WHEEL = "PyTorch's CUDA 12.6 wheels (cu126) of torch and torchvision"


def find_cuda_problem() -> str | None:
    """Return the cause and the fix if a visible GPU is unusable, and None if all are usable or there is none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles"):
        return None
    build = f"torch {torch.__version__}"
    with warnings.catch_warnings(action="ignore"):  # PyTorch reports the same problems, but only as warnings.
        if not torch.cuda.is_available():
            return _explain_missing_cuda(build)
        for index in range(torch.cuda.device_count() if torch.version.cuda else 0):
            major, minor = torch.cuda.get_device_capability(index)
            architectures = _parse_architectures(torch.cuda.get_arch_list())
            if not any(_can_run(kind, target, (major, minor)) for kind, target in architectures):
                is_too_old = all((major, minor) < target for _, target in architectures)
                return (
                    f"{build} has no kernels for the {torch.cuda.get_device_name(index)} (compute capability "
                    f"{major}.{minor}). Install {OLDER_WHEEL if is_too_old else 'the newest CUDA wheel of torch'}."
                )
    return None


def _parse_architectures(names: Sequence[str]) -> list[tuple[str, tuple[int, int]]]:
    """Parse names such as 'sm_86' and 'compute_120' into their kind and compute capability."""
    matches = (re.match(r"(sm|compute)_(\d+)(\d)", name) for name in names)
    return [(match[1], (int(match[2]), int(match[3]))) for match in matches if match]


def _can_run(kind: str, target: tuple[int, int], capability: tuple[int, int]) -> bool:
    """Machine code ('sm') runs on later minor versions only; PTX ('compute') runs on every later GPU."""
    return target <= capability and (kind == "compute" or target[0] == capability[0])


def _explain_missing_cuda(build: str) -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        query = subprocess.run(command, capture_output=True, text=True, timeout=NVIDIA_SMI_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"nvidia-smi did not answer within {NVIDIA_SMI_TIMEOUT_SECONDS} s. The GPU driver may be hung."
    if "mismatch" in query.stdout + query.stderr:
        return "The NVIDIA driver was updated while it was loaded, so no GPU is usable. Reboot the machine."
    if query.returncode or not query.stdout.strip():  # A login node can have the driver's tools and no GPU.
        return None
    name, _, driver_version = query.stdout.splitlines()[0].rpartition(", ")
    if torch.version.cuda is None:
        return f"This machine has a {name}, but {build} was built without CUDA. Install a CUDA wheel of torch."
    return (
        f"This machine has a {name}, but {build} (CUDA {torch.version.cuda}) cannot use it with driver "
        f"{driver_version}. CUDA 13 needs driver 580 or later: update the driver, or install {OLDER_WHEEL}."
    )
