from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reid.cli.common import (
    DEFAULT_WORKSPACE,
    Assignments,
    DeviceName,
    Json,
    ModelMethod,
    ModelName,
    Overwrite,
    WorkspaceOption,
    open_workspace,
    print_json,
    print_scores,
)
from reid.cli.debugging import DebugOptions, OverfitBatch, Profile, ShowBatch
from reid.errors import UserError
from reid.utils.logging import get_logger

if TYPE_CHECKING:
    from reid.storage.workspace import Workspace
    from reid.sweep.local_trial import LocalTrial

logger = get_logger(__name__)

app = typer.Typer()

Rerank = Annotated[bool, typer.Option("--rerank", help="Use k-reciprocal re-ranking.")]


@app.command()
def train(
    dataset: Annotated[str | None, typer.Option(help="An imported dataset, or synthetic.")] = None,
    method: Annotated[str | None, typer.Option(help="A method's name, or your own method's .py file.")] = None,
    weather: Annotated[str | None, typer.Option(help="The training weather, or mixed. Default: clean.")] = None,
    seed: Annotated[int | None, typer.Option(help="Default: 0.")] = None,
    trial: Annotated[
        str | None, typer.Option(help="Run this trial of a sweep from its last checkpoint, with its stored source.")
    ] = None,
    assignments: Assignments = None,
    scratch: Annotated[bool, typer.Option("--scratch", help="Always run, and store no trial.")] = False,
    max_steps: Annotated[int | None, typer.Option(min=1, help="With --scratch, stop after this many steps.")] = None,
    show_batch: ShowBatch = None,
    overfit_batch: OverfitBatch = False,
    profile: Profile = None,
    overwrite: Overwrite = False,
    device: DeviceName = "auto",
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Train and score one trial in this process. It is the same trial as in a sweep."""
    import torch

    from reid.methods.onnx_model import OnnxModel
    from reid.sweep.local_run import run_plan_locally, run_scratch_trial
    from reid.sweep_results.table import load_result_rows
    from reid.training.non_finite import NonFiniteLossError
    from reid.trial.attempt import MethodExitError, format_exception_summary

    settings = {"dataset": dataset, "method": method, "weather": weather, "seed": seed}
    debug = DebugOptions.parse(show_batch, overfit_batch, profile, overwrite)
    scratch = scratch or debug is not None
    local_trial = _select_trial(open_workspace(workspace), trial, settings, assignments or [])
    if local_trial.has_edited_method and not scratch:
        logger.info(f"{method} differs from the code of that trial, so this run is not stored.")
        scratch = True
    if max_steps and not scratch:
        raise UserError("--max-steps needs --scratch: a trial that is cut short must not be stored as finished.")
    if debug and local_trial.request.trial.config.code.method is OnnxModel:
        raise UserError(f"{local_trial.request.trial.id} scores an ONNX model, so it has no training step to debug.")
    plan, trial_id = local_trial.plan, local_trial.request.trial.id
    selected_device = local_trial.resources.select_device(device)
    try:
        if debug:
            debug.run(local_trial, selected_device, max_steps, as_json)
            return
        if scratch:
            outputs = run_scratch_trial(local_trial, selected_device, max_steps)
            rows = [output.evaluation.labels | output.scores.model_dump() for output in outputs]
        else:
            run_plan_locally(plan, selected_device)
            rows = load_result_rows(plan.datasets.workspace, plan.build_record())
    except (NonFiniteLossError, MethodExitError, torch.OutOfMemoryError) as error:
        logger.error(f"{trial_id} failed: {format_exception_summary(error)}")
        raise typer.Exit(1) from None
    if as_json:
        print_json({"trial": None if scratch else trial_id, "results": rows})
    else:
        print_scores("Not stored" if scratch else trial_id, rows)


def _select_trial(
    workspace: "Workspace", trial: str | None, options: dict[str, Any], assignments: list[str]
) -> "LocalTrial":
    from reid.sweep.local_trial import LocalTrial
    from reid.utils.config import parse_assignments

    settings = {name: value for name, value in options.items() if value is not None}
    if trial is not None:
        if conflicts := sorted(settings.keys() - {"method"}):
            raise UserError(f"--trial fixes the trial's settings, so --{conflicts[0]} cannot be given with it.")
        return LocalTrial.find(workspace, trial, settings.get("method"), parse_assignments(assignments))
    if not settings.keys() >= {"dataset", "method"}:
        raise UserError("Give --dataset and --method, or --trial with a trial of a sweep.")
    return LocalTrial.from_settings(workspace, settings, parse_assignments(assignments))


@app.command("logs")
def print_logs(
    trial: Annotated[str, typer.Argument(help="A trial's id, or a part of it that no other has.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing while the trial runs.")] = False,
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
) -> None:
    """Show what the workers of a trial printed, with tracebacks."""
    from reid.trial.logs import stream_trial_logs
    from reid.trial.store import TrialStore

    root = open_workspace(workspace)
    store = TrialStore.find(root, trial)
    if store is None:
        raise UserError(f"No trial '{trial}' has started in {root}. `reid status SWEEP` lists trials.")
    for text in stream_trial_logs(store, follow):
        print(text, end="", flush=True)


@app.command("eval")
def evaluate(
    name: ModelName,
    dataset: Annotated[str | None, typer.Option(help="Default: the one that the model was trained on.")] = None,
    weather: Annotated[list[str] | None, typer.Option(help="Repeat for more. Default: the training weather.")] = None,
    gallery_weather: Annotated[list[str] | None, typer.Option(help="Default: the query's.")] = None,
    split: Annotated[list[str] | None, typer.Option(help="Default: all.")] = None,
    rerank: Annotated[bool, typer.Option("--rerank", help="Also score with k-reciprocal re-ranking.")] = False,
    method: ModelMethod = None,
    assignments: Assignments = None,
    device: DeviceName = "auto",
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Score a trained model on a dataset."""
    from reid.methods.registry import MethodCode
    from reid.runtime.device import Device
    from reid.sweep.model_scoring import score_model
    from reid.trial.data_config import split_settings
    from reid.trial.model_file import open_model
    from reid.trial.task import EvaluationConfig
    from reid.utils.config import parse_assignments

    root, selected_device = open_workspace(workspace), Device.select(device)
    options = {
        "weather": weather or [],
        "gallery_weather": gallery_weather or [],
        "splits": split or [],
        "rerank": rerank,
    }
    requested = EvaluationConfig.parse(options, "Options")
    data_settings, method_settings = split_settings(parse_assignments(assignments or []))
    model = open_model(root, name, MethodCode.find(method, Path()) if method else None, method_settings)
    data_settings |= {"dataset": dataset} if dataset else {}
    rows = score_model(model, root, data_settings, requested, selected_device)
    if as_json:
        print_json({"model": model.record.id if model.record else name, "results": rows})
    else:
        print_scores(model.record.id if model.record else name, rows)


@app.command()
def score(
    file: Annotated[Path, typer.Argument(help="An .npz with query, gallery, query_ids, gallery_ids and any cameras.")],
    rerank: Rerank = False,
    device: DeviceName = "auto",
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Score anybody's embeddings."""
    from reid.evaluation.arrays import read_arrays, score_arrays
    from reid.runtime.device import Device

    scores = score_arrays(read_arrays(file), Device.select(device), rerank).model_dump()
    if as_json:
        print_json(scores)
    else:
        print_scores("Re-ranked" if rerank else "", [scores])
