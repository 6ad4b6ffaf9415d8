import pytest
import torch

from reid.training.non_finite import NonFiniteLossError
from tests.training.regression import build_step, compute_squared_error, create_batches, train_regression

both_checks = pytest.mark.parametrize("defers_check", [False, True], ids=["immediate", "deferred"])


def compute_losses_with_sqrt_of_zero(network, inputs, labels):
    features = network(inputs).float()
    distances = (features - features.T).square().sqrt()
    return compute_squared_error(network, inputs, labels) | {"pair": distances.mean()}


def compute_losses_with_log_of_zero(network, inputs, labels):
    masked = inputs.masked_fill(inputs > 2, -torch.inf)  # Masking with an infinity is not the fault.
    size_term = (masked.new_ones(()) * (len(labels) - 3)).log()
    return compute_squared_error(network, inputs, labels) | {"size": size_term * 0}


def get_line_number(function, offset):
    return function.__code__.co_firstlineno + offset


@both_checks
def test_gradient_is_traced_to_its_loss_step_and_line(cpu, defers_check):
    with pytest.raises(NonFiniteLossError) as error:
        train_regression(cpu, compute_losses_with_sqrt_of_zero, defers_check=defers_check)
    assert str(error.value) == (
        "The gradient of the loss 'pair' was not finite at step 1. It came from SqrtBackward0 at test_non_finite.py, "
        f"line {get_line_number(compute_losses_with_sqrt_of_zero, 2)}: "
        "`distances = (features - features.T).square().sqrt()`."
    )


@both_checks
def test_loss_is_traced_to_its_operation_within_one_step(cpu, defers_check):
    _, step = build_step(cpu, compute_losses_with_log_of_zero, defers_check=defers_check)
    line = get_line_number(compute_losses_with_log_of_zero, 2)
    with pytest.raises(NonFiniteLossError, match=rf"'size' became nan at step 5\..* log at .*, line {line}:"):
        for batch in create_batches(cpu):
            step(batch)
    assert batch.clock.step == 4 + defers_check


def test_deferred_check_covers_the_last_step(cpu):
    _, step = build_step(cpu, compute_losses_with_sqrt_of_zero, defers_check=True)
    step(next(create_batches(cpu)))
    with pytest.raises(NonFiniteLossError, match="'pair'"):
        step.collect_losses()


def test_deferred_check_does_not_change_training(cpu):
    assert train_regression(cpu, defers_check=True) == train_regression(cpu, defers_check=False)
