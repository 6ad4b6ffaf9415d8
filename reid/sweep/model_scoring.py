"""Score a trained model on a dataset, as `reid eval` does."""

from typing import Any

from reid.errors import UserError
from reid.evaluation.evaluator import evaluate_method, validate_no_training_overlap
from reid.runtime.device import Device
from reid.storage.workspace import Workspace
from reid.sweep.local_run import prepare_evaluation_inputs
from reid.trial.data_config import DataConfig, DatasetCache
from reid.trial.evaluation_files import store_results
from reid.trial.model_file import StoredModel
from reid.trial.task import EvaluationConfig


def score_model(
    model: StoredModel, workspace: Workspace, overrides: dict[str, Any], requested: EvaluationConfig, device: Device
) -> list[dict[str, Any]]:
    """Return the labels and scores of each evaluation. A trial stores its results, and reuses them.

    Args:
        overrides: Values that replace those of the `DataConfig` that the model was trained with.
    """
    data_values = model.record.setup if model.record else {}
    if "dataset" not in data_values | overrides:
        raise UserError("Name the dataset to score on with --dataset.")
    if "validation" in overrides and model.record:
        raise UserError("validation cannot be changed after training: the model has seen those identities.")
    if overrides.get("dataset", data_values.get("dataset")) != data_values.get("dataset"):
        data_values = data_values | {"validation": 0}
    data = DataConfig.parse(data_values | overrides, "Settings")
    evaluations = requested.build_evaluations(data, DatasetCache(workspace))
    if model.record and model.trained_on is not None:
        fingerprint = model.record.train_fingerprint
        transfers = [
            evaluation for evaluation in evaluations if evaluation.dataset.record.train_fingerprint != fingerprint
        ]
        validate_no_training_overlap(transfers, model.trained_on)

    finished = model.store.list_finished_evaluations() if model.store else set()
    pending = [evaluation for evaluation in evaluations if evaluation.fingerprint not in finished]
    method = device.move_module(model.method)
    prepare_evaluation_inputs(pending, method, device)
    if model.store and (directory := model.store.find_results_directory()):
        store_results(method, pending, directory, device)
        records = model.store.load_results(evaluation.fingerprint for evaluation in evaluations)
        scores = {fingerprint: record.scores for fingerprint, record in records.items()}
    else:
        scores = {output.evaluation.fingerprint: output.scores for output in evaluate_method(method, pending, device)}
    return [
        evaluation.labels | {"condition": evaluation.condition} | scores[evaluation.fingerprint].model_dump()
        for evaluation in evaluations
    ]
