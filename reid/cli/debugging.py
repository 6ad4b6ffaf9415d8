"""The debugging options of `reid train`. None of them stores a trial."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import typer

from reid.cli.common import print_json, print_table, resolve_image_output, resolve_output_file
from reid.utils.logging import get_logger

if TYPE_CHECKING:
    from reid.runtime.device import Device
    from reid.storage.paths import StoragePath
    from reid.sweep.local_trial import LocalTrial
    from reid.training.trainer import Trainer

logger = get_logger(__name__)

LOGGED_OVERFIT_STEPS = 10

ShowBatch = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Draw the first batches as the network gets them, as .png or .jpg.")
]
OverfitBatch = Annotated[
    bool, typer.Option("--overfit-batch", help="Repeat one batch for --max-steps steps (default: 100).")
]
Profile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a PyTorch trace of --max-steps steps (default: 5), as .json.")
]


@dataclass(frozen=True)
class DebugOptions:
    batch_file: "StoragePath | None"
    overfits: bool
    trace_file: "StoragePath | None"

    @classmethod
    def parse(cls, show_batch: Path | None, overfit_batch: bool, profile: Path | None, overwrite: bool) -> Self | None:
        """Validate the output files. Returns None if no debugging option is set."""
        batch_file = resolve_image_output(show_batch, overwrite) if show_batch else None
        trace_file = resolve_output_file(profile, overwrite, ".json") if profile else None
        return cls(batch_file, overfit_batch, trace_file) if batch_file or overfit_batch or trace_file else None

    def run(self, local_trial: "LocalTrial", device: "Device", max_steps: int | None, as_json: bool) -> None:
        """Run each requested tool on a new trainer, and print its result."""
        from reid.data.images import encode_for_filename
        from reid.sweep.local_run import create_scratch_trainer
        from reid.training.debugging import PROFILED_STEPS, profile_steps, render_training_batches
        from reid.trial.attempt import convert_system_exit

        trial = local_trial.request.trial
        results: dict[str, Any] = {"trial": None}
        with convert_system_exit():
            if self.batch_file:
                trainer = create_scratch_trainer(local_trial, device)
                sheet = render_training_batches(trainer, trial.dataset, trial.condition.weather)
                self.batch_file.write_bytes(encode_for_filename(self.batch_file.name, sheet))
                results["batches"] = str(self.batch_file)
            if self.overfits:
                results["losses"] = _overfit_and_log(create_scratch_trainer(local_trial, device), max_steps)
            if self.trace_file:
                trainer = create_scratch_trainer(local_trial, device)
                seconds = profile_steps(trainer, Path(self.trace_file.path), max_steps or PROFILED_STEPS)
                results |= {"trace": str(self.trace_file), "step_seconds": seconds}
        (print_json if as_json else _print_results)(results)


def _overfit_and_log(trainer: "Trainer", max_steps: int | None) -> list[dict[str, float]]:
    from reid.training.debugging import OVERFIT_STEPS, overfit_batch

    step_count, history = max_steps or OVERFIT_STEPS, []
    for index, losses in enumerate(overfit_batch(trainer, step_count)):
        history.append({"total": sum(losses.values())} | losses)
        if index % max(1, step_count // LOGGED_OVERFIT_STEPS) == 0:
            parts = ", ".join(f"{name} {value:.3f}" for name, value in losses.items())
            logger.info(f"Step {index + 1}/{step_count}: loss {history[-1]['total']:.3f} ({parts})")
    return history


def _print_results(results: dict[str, Any]) -> None:
    if history := results.get("losses"):
        first, last = history[0], history[-1]
        rows = [[name, f"{first[name]:.3f}", f"{last[name]:.3f}"] for name in first if name in last]
        print_table("One batch, repeated", ["loss", "step 1", f"step {len(history)}"], rows)
    if seconds := results.get("step_seconds"):
        total = sum(seconds.values())
        rows = [[phase, f"{1000 * value:.1f}", f"{value / total:.0%}"] for phase, value in seconds.items()]
        print_table("Mean time of an eager step", ["phase", "ms", "share"], rows)
        print(f"Wrote {results['trace']}. Open it in Perfetto or at chrome://tracing.")
    if "batches" in results:
        print(f"Wrote {results['batches']}")
