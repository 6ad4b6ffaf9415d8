"""The tuned path must not change a step, and a fault in it must not end the training."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from reid.training.forward_backward import TunedPathError, validate_losses
from tests.training.regression import compute_squared_error, train_regression


@pytest.fixture
def use_backend(monkeypatch):
    compile_function = torch.compile

    def install_backend(backend):
        torch.compiler.reset()
        monkeypatch.setattr(torch, "compile", lambda function, **_: compile_function(function, backend=backend))

    return install_backend


def compile_faithfully(graph, _):
    return graph


def fail_to_compile(*_):
    raise RuntimeError("Failed to find C compiler.")


def compile_wrongly(graph, _):
    return lambda *inputs: [1.1 * output for output in graph(*inputs)]


def compile_to_nan(graph, _):
    return lambda *inputs: [torch.nan * output for output in graph(*inputs)]


def run_out_of_memory(failing_call, graph, _):
    calls = []

    def run_graph(*inputs):
        calls.append(graph(*inputs))  # By now the buffers and the random state have changed.
        if len(calls) == failing_call:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return calls[-1]

    return run_graph


def test_verification_leaves_weights_buffers_and_random_state_untouched(cpu, use_backend, capsys):
    expected, execution = train_regression(cpu)
    use_backend(compile_faithfully)
    assert execution == "eager"
    assert train_regression(replace(cpu, compiles=True)) == (expected, "compiled")
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (fail_to_compile, "Failed to find C compiler"),
        (compile_wrongly, "in eager mode"),
        (compile_to_nan, "the loss 'square' was nan"),
        (partial(run_out_of_memory, 1), "out of memory"),
        (partial(run_out_of_memory, 3), "out of memory"),
    ],
)
def test_fault_in_compiled_step_falls_back_to_eager_with_one_warning(backend, reason, cpu, use_backend, capsys):
    expected = train_regression(cpu)
    use_backend(backend)
    assert train_regression(replace(cpu, compiles=True)) == expected
    (warning,) = capsys.readouterr().err.splitlines()
    assert "continues eagerly" in warning
    assert reason in warning


def test_eager_only_overrides_compile(cpu, use_backend, capsys):
    use_backend(fail_to_compile)
    assert train_regression(replace(cpu, compiles=True, eager_only=True))[1] == "eager"
    assert capsys.readouterr().err == ""


def test_error_in_the_method_is_raised_without_a_warning(cpu, use_backend, capsys):
    def compute_losses(network, inputs, labels):
        return compute_squared_error(network, inputs[:, :1], labels)

    use_backend(compile_faithfully)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        train_regression(replace(cpu, compiles=True), compute_losses)
    assert "eagerly" not in capsys.readouterr().err


def test_validate_losses_scales_the_tolerance_for_a_small_part():
    expected = {"identity": 8.0, "triplet": 0.001}
    validate_losses({"identity": 8.05, "triplet": 0.01}, expected, tolerance=0.01)
    with pytest.raises(TunedPathError, match="'triplet'"):
        validate_losses({"identity": 8.0, "triplet": 0.1}, expected, tolerance=0.01)


@pytest.mark.slow
def test_inductor_gives_the_eager_result_with_dropout(cpu):
    torch.compiler.reset()
    actual, execution = train_regression(replace(cpu, compiles=True))
    assert (actual, execution) == (pytest.approx(train_regression(cpu)[0], rel=1e-3, abs=1e-5), "compiled")
