"""One optimizer step: the schedule, the forward and backward pass, the check for non-finite values, and the update."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reid.methods import Clock, Losses, Stage
from reid.runtime.device import Device
from reid.training.forward_backward import ForwardBackwardRunner, PhaseTimer
from reid.training.loader import LoadedBatch
from reid.training.non_finite import NonFiniteLossError, trace_non_finite_gradient, trace_non_finite_loss
from reid.training.snapshots import RandomState, TensorSnapshot


class _UncheckedStep(NamedTuple):
    batch: LoadedBatch
    random_state: RandomState
    loss_names: list[str]
    wait_for_values: Callable[[], Tensor]


class TrainStep:
    """Runs the optimizer steps of one stage of `module`.

    Every step's losses and gradient norm are checked. On a GPU, the check is deferred until the next step's forward
    and backward pass have been launched, so that the GPU never idles. The weights from before the unchecked update
    are kept, so that a faulty step can still be run again and traced.
    """

    def __init__(
        self,
        module: nn.Module,
        stage: Stage,
        device: Device,
        format_position: Callable[[Clock], str] = lambda clock: f"at step {clock.step + 1:,}",
        time_phase: PhaseTimer = nullcontext,
        defers_check: bool | None = None,
    ) -> None:
        self._stage, self._device = stage, device
        self._format_position, self._time_phase = format_position, time_phase
        self.optimizer = stage.optimizer()
        self.scaler = device.create_grad_scaler()
        self._parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self._base_learning_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.forward_backward = ForwardBackwardRunner(module, stage, self._parameters, self.scaler, device, time_phase)
        self._previous_weights = None
        if device.is_gpu if defers_check is None else defers_check:
            updated = [*module.parameters(), *module.buffers()] if stage.after_step else self._parameters
            self._previous_weights = TensorSnapshot(updated)
        self._unchecked_step: _UncheckedStep | None = None
        self._losses: list[dict[str, float]] = []

    def __call__(self, batch: LoadedBatch) -> None:
        if self._stage.before_step:
            self._stage.before_step(batch.clock)
        factor = self._stage.rate(batch.clock)
        for group, base_learning_rate in zip(self.optimizer.param_groups, self._base_learning_rates, strict=True):
            group["lr"] = base_learning_rate * factor
        random_state = RandomState.capture(self._device)
        loss_names, values = self.forward_backward(batch)
        step = _UncheckedStep(batch, random_state, loss_names, self._device.copy_to_host_async(values))
        if self._previous_weights:
            self._check_deferred_step()
            self._unchecked_step = step
            self._previous_weights.refresh()
        else:
            self._check_step(step)
        with self._time_phase("optimizer"):
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            if self._stage.after_step:
                with torch.no_grad():
                    self._stage.after_step(batch.clock)

    def collect_losses(self) -> list[dict[str, float]]:
        """Wait for the last step, and return the parts of the loss for each step since the previous call."""
        self._check_deferred_step()
        losses, self._losses = self._losses, []
        return losses

    def _check_deferred_step(self) -> None:
        step, self._unchecked_step = self._unchecked_step, None
        if step:
            self._check_step(step)

    def _check_step(self, step: _UncheckedStep) -> None:
        *values, gradient_norm = step.wait_for_values().tolist()
        losses = dict(zip(step.loss_names, values, strict=True))
        if not all(map(math.isfinite, [*values, gradient_norm])):
            raise NonFiniteLossError(self._diagnose_step(step, losses))
        self._losses.append(losses)

    def _diagnose_step(self, step: _UncheckedStep, losses: dict[str, float]) -> str:
        """Roll back to `step`, run it again eagerly, and describe where its first non-finite value came from."""
        self.forward_backward.release_graph()
        if self._previous_weights:
            self._previous_weights.restore()
        if self._stage.before_step:
            self._stage.before_step(step.batch.clock)
        step.random_state.restore()

        def compute_losses() -> Losses:
            with self._device.autocast(training=True):
                return self._stage.compute_losses(step.batch.data)

        if name := next((name for name, loss in losses.items() if not math.isfinite(loss)), None):
            fault, origin = f"The loss '{name}' became {losses[name]}", trace_non_finite_loss(compute_losses)
        else:
            name, origin = trace_non_finite_gradient(compute_losses, self._parameters)
            fault = f"The gradient of the loss '{name}' was not finite" if name else "The gradient overflowed"
        sentences = [f"{fault} {self._format_position(step.batch.clock)}."]
        if origin:
            sentences.append(f"It came from {origin}.")
        if step.batch.clock.step:  # Before the first update, the learning rate cannot be the cause.
            sentences.append("If the losses had been growing, lower `lr`.")
        return " ".join(sentences)
