from dataclasses import replace

import pytest
import torch

from reid.errors import UserError
from reid.runtime.cuda_check import find_cuda_problem
from reid.runtime.device import Device
from tests.helpers import TINY, format_set_options, run_cli

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def simulate_gpu(monkeypatch):
    def simulate(capability, architectures=CUDA_13_ARCHITECTURES):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        for name, value in {
            "is_available": True,
            "device_count": 1,
            "get_device_capability": capability,
            "get_device_name": "Test GPU",
            "get_arch_list": architectures,
            "is_bf16_supported": capability >= (8, 0),
        }.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
        torch.backends.cuda.matmul.allow_tf32 = True

    yield simulate
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def simulate_driver(monkeypatch, tmp_path):
    """Put an nvidia-smi on the path of a machine where PyTorch sees no GPU."""

    def simulate(output, exit_code=0, cuda_version="13.0"):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'\nexit {exit_code}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", cuda_version)

    return simulate


@pytest.mark.parametrize(
    ("capability", "experimental", "expected"), [((9, 0), False, True), ((7, 5), False, False), ((7, 5), True, True)]
)
def test_tuned_path_is_the_default_only_with_bf16(simulate_gpu, capability, experimental, expected):
    simulate_gpu(capability)
    device = Device.select("auto", experimental=experimental)
    assert (device.uses_tuned_path, bool(device.decode_processes)) == (expected, expected)
    assert not replace(device, eager_only=True).uses_tuned_path
    assert not Device.select("cpu", experimental=experimental).uses_tuned_path


def test_select_disables_tf32(simulate_gpu):
    simulate_gpu((9, 0))
    Device.select("cuda")
    assert not torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    ("capability", "extra", "advice"),
    [((8, 9), [], None), ((7, 0), [], "cu126"), ((13, 0), [], "newest"), ((13, 0), ["compute_120"], None)],
)
def test_find_cuda_problem_compares_the_card_with_the_wheel(simulate_gpu, capability, extra, advice):
    simulate_gpu(capability, CUDA_13_ARCHITECTURES + extra)
    problem = find_cuda_problem()
    assert problem is None if advice is None else advice in problem


def test_train_does_not_fall_back_to_the_cpu_with_an_old_driver(simulate_driver, workspace):
    simulate_driver("Tesla T4, 535.104.05")
    result = run_cli("train", "--dataset=synthetic", "--method=baseline", *format_set_options(TINY))
    assert result.code == 2
    assert all(text in result.err for text in ("Tesla T4", "535.104.05", "cu126", "--device cpu"))
    assert not (workspace / "trials").exists()
    assert not Device.select("cpu").is_gpu


def test_select_reports_a_wheel_without_cuda_unless_gpus_are_hidden(simulate_driver, monkeypatch):
    simulate_driver("Tesla T4, 580.1", cuda_version=None)
    with pytest.raises(UserError, match="built without CUDA"):
        Device.select("auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not Device.select("auto").is_gpu


def test_select_uses_the_cpu_where_the_driver_finds_no_gpu(simulate_driver):
    simulate_driver("No devices were found", exit_code=6)
    assert not Device.select("auto").is_gpu
