import os
import signal

import pytest
import torch
from hypothesis import settings

from reid.runtime.device import Device
from reid.storage.workspace import Workspace

LONG_TEST_TIMEOUT_SECONDS = 1200

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# A shell starts background jobs with SIGINT ignored, and subprocesses that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# huggingface_hub passes this timeout to epoll, which raises OverflowError above 2**31 milliseconds (24 days).
if "HF_HUB_ETAG_TIMEOUT" in os.environ:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ["HF_HUB_ETAG_TIMEOUT"]), 2**31 // 1000))


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "REID_WORKSPACE"):
        os.environ.pop(name, None)
    os.environ["REID_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def workspace(request, tmp_path, monkeypatch):
    """Give each test its own working directory and workspace. Only slow tests may download."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REID_WORKSPACE", str(tmp_path / "workspace"))
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path / "workspace"


@pytest.fixture
def workspace_root(workspace):
    """The `workspace` directory as a `Workspace`."""
    return Workspace.from_uri(workspace)


@pytest.fixture
def cpu():
    return Device.select("cpu", mixed=False)


def pytest_collection_modifyitems(items):
    """pyproject.toml sets the default timeout. Tests that start clusters or train large networks get a longer one."""
    for item in items:
        is_long = any(item.get_closest_marker(name) for name in ("slow", "cluster", "gpu"))
        if is_long and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(LONG_TEST_TIMEOUT_SECONDS))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
