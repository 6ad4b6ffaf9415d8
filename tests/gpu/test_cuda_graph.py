"""CUDA graph capture, its fallbacks, and float32 arithmetic on a GPU."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from reid.models.rewrites import LayerRewriter
from reid.runtime.device import Device
from reid.training import forward_backward
from reid.training.non_finite import NonFiniteLossError
from tests.models.test_rewrites import CASES
from tests.training.regression import BATCH_SIZES, build_step, compute_squared_error, create_batches, train_regression
from tests.training.test_non_finite import compute_losses_with_sqrt_of_zero

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return Device.select("cuda", mixed=False, experimental=True)


def assert_matches_eager(gpu, expected_execution, compute_losses=compute_squared_error):
    expected, _ = train_regression(replace(gpu, eager_only=True), compute_losses)
    assert train_regression(gpu, compute_losses) == (pytest.approx(expected, rel=1e-3, abs=1e-5), expected_execution)


@pytest.mark.parametrize("compiles", [False, True])
def test_graph_follows_the_schedule_batches_and_dropout(gpu, compiles):
    torch.compiler.reset()
    assert_matches_eager(replace(gpu, compiles=compiles), "compiled+graph" if compiles else "graph")


def compute_losses_with_synchronization(network, inputs, labels):
    return {"square": inputs.max().item() * compute_squared_error(network, inputs, labels)["square"]}


def compute_losses_with_rebound_buffer(network, inputs, labels):
    network[1].running_mean = network[1].running_mean + 1
    return compute_squared_error(network, inputs, labels)


def compute_losses_beyond_memory_in_capture(network, inputs, labels):
    if torch.cuda.is_current_stream_capturing():
        inputs.new_empty(2**42)
    return compute_squared_error(network, inputs, labels)


def compute_other_losses_in_capture(network, inputs, labels):
    return compute_squared_error(network, inputs, labels + 5 * torch.cuda.is_current_stream_capturing())


@pytest.mark.parametrize(
    ("compute_losses", "reason"),
    [
        (compute_losses_with_synchronization, "synchroniz"),
        (compute_losses_with_rebound_buffer, "running_mean"),
        (compute_losses_beyond_memory_in_capture, "out of memory"),
        (compute_other_losses_in_capture, "in eager mode"),
    ],
)
def test_faulty_capture_falls_back_with_one_warning(gpu, compute_losses, reason, capsys):
    assert_matches_eager(gpu, "eager", compute_losses)
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "continues eagerly" in line]
    assert reason in warning


@pytest.mark.parametrize("is_long", [False, True])
def test_only_a_long_stage_is_compiled_and_it_survives_a_missing_compiler(gpu, is_long, monkeypatch, capsys):
    def fail_to_compile(*_):
        raise RuntimeError("Failed to find C compiler.")

    compile_function = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_function(function, backend=fail_to_compile))
    monkeypatch.setattr(forward_backward, "MIN_IMAGES_TO_COMPILE", 4 * len(BATCH_SIZES) + (not is_long))
    assert_matches_eager(gpu, "eager" if is_long else "graph")
    assert capsys.readouterr().err.count("Failed to find C compiler") == is_long


def test_release_graph_returns_its_memory_and_the_next_step_captures_again(gpu):
    def compute_losses(network, inputs, labels):
        return compute_squared_error(network, inputs + inputs.new_zeros(2**28).sum(), labels)

    _, step = build_step(gpu, compute_losses)
    batch = next(create_batches(gpu))
    for _ in range(4):
        step(batch)
    torch.cuda.empty_cache()
    reserved_bytes = torch.cuda.memory_reserved()
    step.forward_backward.release_graph()
    assert reserved_bytes - torch.cuda.memory_reserved() >= 2**30
    step(batch)
    assert step.forward_backward.execution == "graph"


def test_non_finite_gradient_is_traced(gpu):
    with pytest.raises(NonFiniteLossError, match=r"'pair' was not finite at step 1\..*Sqrt.*test_non_finite.py"):
        train_regression(gpu, compute_losses_with_sqrt_of_zero)


def test_float32_is_not_tf32(gpu):
    maps, weight = torch.randn(8, 256, 32, 32, device="cuda"), torch.randn(256, 256, 3, 3, device="cuda")
    for multiply in (F.conv2d, lambda left, right: left.view(-1, 1024) @ right.view(1024, -1)):
        exact = multiply(maps.double(), weight.double())
        assert (multiply(maps, weight) - exact).norm() / exact.norm() < 2e-5  # TF32 gives about 3e-4.


@pytest.mark.parametrize("case", [case for case in CASES if case != "vision_tower"])
def test_rewrite_in_bf16_is_as_accurate_as_the_plain_layer(gpu, case):
    name, channel_count, build_network = CASES[case]
    torch.manual_seed(0)
    network = gpu.move_module(build_network())
    inputs = torch.randn(16, channel_count, 32, 32, device="cuda").relu().to(memory_format=torch.channels_last)
    exact = network(inputs)
    with torch.autocast("cuda", torch.bfloat16):
        plain = network(inputs.bfloat16())
        with LayerRewriter(network, [name]).apply():
            rewritten = network(inputs.bfloat16())
    assert (rewritten - exact).norm() <= 2 * (plain - exact).norm()
