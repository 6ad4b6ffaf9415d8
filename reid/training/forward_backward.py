"""A step's forward and backward pass: eager, or on the tuned path, which is verified and can fall back."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from reid.errors import get_first_line
from reid.methods import Losses, Stage, TrainingBatch
from reid.models.rewrites import LayerRewriter, select_rewrites
from reid.runtime.device import Device
from reid.training.cuda_graph import CapturedGraph, StepOutput
from reid.training.loader import LoadedBatch
from reid.training.snapshots import ModuleSnapshot
from reid.utils.logging import get_logger

logger = get_logger(__name__)

# On an H100, compiling repays its time after about 300,000 images, or 70,000 once the node has cached the result.
MIN_IMAGES_TO_COMPILE = 200_000
WARMUP_STEPS = 2  # cuDNN and Inductor autotune in these steps, which they cannot do during a capture.
# The allowed difference from an eager loss, relative to that loss plus the mean of all parts. Compiled kernels keep
# intermediate values in float32, so in half precision they round differently.
LOSS_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 3e-2, torch.float16: 3e-2}

type PhaseTimer = Callable[[str], AbstractContextManager[Any]]


class TunedPathError(RuntimeError):
    """The tuned path gave wrong results, or left the process unable to continue eagerly."""


class ForwardBackwardRunner:
    """Computes a stage's losses for a batch, and sets the `grad` of `parameters`.

    The first compiled step and the first replay of each CUDA graph are compared with an eager forward pass on the
    same batch. After a mismatch or an exception, the step is rolled back and the rest of the stage runs eagerly.
    Losses are compared instead of gradients, because MSINet's gradient is chaotic at initialization.
    """

    def __init__(
        self,
        module: nn.Module,
        stage: Stage,
        parameters: Sequence[Tensor],
        scaler: torch.amp.GradScaler,
        device: Device,
        time_phase: PhaseTimer = nullcontext,
    ) -> None:
        self._module, self._stage, self._parameters = module, stage, parameters
        self._scaler, self._device, self._time_phase = scaler, device, time_phase
        self._uses_graph = device.uses_tuned_path and stage.fixed_step
        self._compiled_losses: Callable[[TrainingBatch], Losses] | None = None
        self._graph: CapturedGraph | None = None
        self._full_batch_shapes: list[torch.Size] | None = None
        self._trainable_mask: list[bool] | None = None
        self._steps_with_mask = 0
        self.rewriter = LayerRewriter(module, select_rewrites(device))
        self.fallback_reason: str | None = None

    @property
    def execution(self) -> str:
        """How steps on full batches currently run."""
        modes = {"compiled": self._compiled_losses, "graph": self._graph}
        return "+".join(name for name, is_active in modes.items() if is_active) or "eager"

    def __call__(self, batch: LoadedBatch) -> StepOutput:
        shapes = [tensor.shape for tensor in tree_leaves(batch.data)]
        if self._full_batch_shapes is None:
            self._full_batch_shapes = shapes
            if self._should_compile(batch):
                # With fallback_random, dropout samples the same values as in eager mode, so losses are comparable.
                options: dict[str, Any] = {"fallback_random": True}
                self._compiled_losses = torch.compile(self._stage.compute_losses, dynamic=False, options=options)
        if not (self._uses_graph or self._compiled_losses):
            return self._run_eager_pass(batch.data)

        trainable_mask = [parameter.requires_grad for parameter in self._parameters]
        if trainable_mask != self._trainable_mask:  # Freezing or unfreezing a parameter changes the operations.
            self.release_graph()
            self._trainable_mask, self._steps_with_mask = trainable_mask, 0
        is_full_batch = shapes == self._full_batch_shapes
        if self._graph and is_full_batch:
            return self._graph.replay(batch.data)
        return self._run_with_fallback(batch.data, is_full_batch)

    def release_graph(self) -> None:
        """Return the CUDA graph's memory to the device. The next step captures a new graph."""
        if self._graph:
            self._graph = None
            self._release_memory()

    def _should_compile(self, batch: LoadedBatch) -> bool:
        if self._device.eager_only:
            return False
        if self._device.compiles is not None:
            return self._device.compiles
        return self._uses_graph and batch.clock.steps * len(batch.data.labels) >= MIN_IMAGES_TO_COMPILE

    def _run_with_fallback(self, batch: TrainingBatch, is_full_batch: bool) -> StepOutput:
        captures = is_full_batch and self._uses_graph and self._steps_with_mask >= WARMUP_STEPS
        compiles = is_full_batch and self._compiled_losses is not None and self._steps_with_mask == 0
        snapshot = ModuleSnapshot(self._module, self._device, include_parameters=captures or compiles)
        self._steps_with_mask += is_full_batch
        try:
            if captures or compiles:
                return self._run_verified_pass(batch, snapshot, captures)
            # An epoch's short last batch is too rare to repay compiling or capturing.
            return self._run_tuned_pass(batch) if is_full_batch else self._run_eager_pass(batch)
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            reason = f"{type(cause).__name__}: {get_first_line(cause)}"
        # Outside the except block, the traceback no longer keeps the failed pass's activations alive.
        return self._fall_back(batch, snapshot, reason, captures)

    def _run_verified_pass(self, batch: TrainingBatch, snapshot: ModuleSnapshot, captures: bool) -> StepOutput:
        with self._device.autocast(training=True):
            expected = {name: loss.item() for name, loss in self._stage.compute_losses(batch).items()}
        snapshot.restore()
        self._release_memory()  # The eager activations would otherwise stay reserved while the step compiles.
        if captures:
            self._graph = CapturedGraph(self._run_tuned_pass, batch, self._parameters)
            if name := snapshot.find_rebound_buffer():
                raise TunedPathError(f"the buffer '{name}' is reassigned, but a CUDA graph needs in-place updates")
            snapshot.restore()
            output = self._graph.replay(batch)
        else:
            output = self._run_tuned_pass(batch)
        actual = dict(zip(output.loss_names, output.values.tolist(), strict=False))
        validate_losses(actual, expected, LOSS_TOLERANCES[self._device.training_precision])
        return output

    def _fall_back(self, batch: TrainingBatch, snapshot: ModuleSnapshot, reason: str, captured: bool) -> StepOutput:
        self._uses_graph, self._compiled_losses, self._graph = False, None, None
        try:
            self._release_memory()
            snapshot.restore()
            output = self._run_eager_pass(batch)  # If the method itself is at fault, this raises its error.
        except RuntimeError as error:
            if captured and not isinstance(error, torch.OutOfMemoryError) and get_first_line(error) not in reason:
                raise TunedPathError(
                    f"CUDA graph capture failed ({reason}), and this process cannot continue. "
                    "Set `resources.eager` to true."
                ) from error
            raise
        self.fallback_reason = reason
        logger.warning(f"Training continues eagerly, which is slower, because the tuned path failed ({reason}).")
        return output

    def _run_eager_pass(self, batch: TrainingBatch) -> StepOutput:
        return self._run_pass(self._stage.compute_losses, batch)

    def _run_tuned_pass(self, batch: TrainingBatch) -> StepOutput:
        if self._compiled_losses is None:
            return self._run_eager_pass(batch)
        with self.rewriter.apply():
            return self._run_pass(self._compiled_losses, batch)

    def _run_pass(self, compute_losses: Callable[[TrainingBatch], Losses], batch: TrainingBatch) -> StepOutput:
        self._clear_gradients()
        with self._time_phase("forward"), self._device.autocast(training=True):
            losses = compute_losses(batch)
        with self._time_phase("backward"):
            values = torch.stack(list(losses.values()))
            self._scaler.scale(values.sum()).backward()
        return StepOutput(list(losses), torch.cat([values.detach().float(), self._compute_gradient_norm()[None]]))

    def _compute_gradient_norm(self) -> Tensor:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        norm = nn.utils.get_total_norm(dense).float() if dense else torch.zeros((), device=self._device.target)
        if not self._scaler.is_enabled():
            return norm
        # In float16, the scaler skips a step that overflows and lowers its scale. That is normal until it is below 1.
        return torch.where(self._scaler.scale(torch.ones_like(norm)) < 1, norm, 0)

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _release_memory(self) -> None:
        self._clear_gradients()
        if self._device.is_gpu:
            gc.collect()
            torch.cuda.empty_cache()


def validate_losses(actual: dict[str, float], expected: dict[str, float], tolerance: float) -> None:
    """Raise `TunedPathError` unless each part of `actual` is within `tolerance` of the eager loss in `expected`."""
    if actual.keys() != expected.keys():
        raise TunedPathError(f"it computed the losses {list(actual)}, but eager mode computed {list(expected)}")
    logger.debug(f"Tuned losses: {actual}. Eager losses: {expected}.")
    mean_magnitude = sum(map(abs, expected.values())) / len(expected)
    for name, eager_loss in expected.items():
        # Also false for NaN. An eager loss that is not finite is then traced on the eager path.
        if not abs(actual[name] - eager_loss) <= tolerance * (abs(eager_loss) + mean_magnitude) + 1e-6:
            raise TunedPathError(f"the loss '{name}' was {actual[name]:.5g}, but {eager_loss:.5g} in eager mode")
