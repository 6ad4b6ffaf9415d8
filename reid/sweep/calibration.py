"""Choose a distance threshold on validation identities."""

from reid.errors import UserError
from reid.evaluation.evaluator import Evaluation, evaluate_method, validate_no_training_overlap
from reid.evaluation.metrics import OPERATING_POINT_FIELDS
from reid.evaluation.ranking import average_operating_points
from reid.evaluation.verification import OperatingPoint
from reid.runtime.device import Device
from reid.storage.workspace import Workspace
from reid.sweep.local_run import prepare_evaluation_inputs
from reid.trial.data_config import DataConfig, DatasetCache
from reid.trial.model_file import StoredModel
from reid.trial.task import EvaluationConfig


def calibrate_threshold(
    model: StoredModel, workspace: Workspace, far: float, weather: str | None, device: Device, with_cameras: bool
) -> OperatingPoint:
    """Return the operating point of `model` on its training dataset's validation split. Test data is never used.

    Args:
        model: A model that reid trained.
        workspace: Holds the dataset.
        far: The false-accept rate, as a fraction of the pairs of different vehicles.
        weather: The weather of the validation images. Defaults to the model's first test weather.
        device: Embeds the validation images, unless the trial has stored a threshold for `far`.
        with_cameras: Whether a method that embeds cameras gets them. Stored thresholds were computed with them.
    """
    if not 0 < far < 1:
        raise UserError(f"The false-accept rate must be a fraction between 0 and 1, such as 0.01, but is {far}.")
    evaluation = _build_validation(model, workspace, weather)
    is_stored_valid = with_cameras or not model.method.embeds_cameras
    results = model.store.load_results([evaluation.fingerprint]) if model.store and is_stored_valid else {}
    if results and (fields := OPERATING_POINT_FIELDS.get(far)):
        scores = results[evaluation.fingerprint].scores.model_dump()
        if scores[fields.threshold] is not None:
            return OperatingPoint(scores[fields.threshold], scores[fields.true_accept_rate])

    method = device.move_module(model.method)
    prepare_evaluation_inputs([evaluation], method, device)
    (output,) = evaluate_method(method, [evaluation], device, [far], with_cameras)
    if point := average_operating_points(output.draws).get(far):
        return point
    raise UserError(
        f"A false-accept rate of {far:g} needs at least {1 / far:,.0f} pairs of different vehicles, and split "
        f"'{evaluation.split}' of '{evaluation.dataset.label}' has fewer. Use a higher rate, or train with a larger "
        "`validation` fraction."
    )


def _build_validation(model: StoredModel, workspace: Workspace, weather: str | None) -> Evaluation:
    if model.record is None or model.trained_on is None:
        raise UserError(
            "This model has no validation identities to calibrate a threshold on, because reid did not train it. "
            "`reid eval --json` gives its thresholds on a dataset of your own; pass one as --max-distance."
        )
    data_config, datasets = DataConfig.parse(model.record.setup, "The model"), DatasetCache(workspace)
    dataset = datasets.open(data_config.dataset, data_config)
    if not any(split.validation for split in dataset.record.splits.values()):
        raise UserError(
            f"This model has no validation identities to calibrate a threshold on: it was trained on all of "
            f"'{dataset.label}', and test identities are never used. Train it with `--set validation=0.1`, or give a "
            "threshold of your own with --max-distance."
        )
    config = EvaluationConfig.parse({"weather": [weather or data_config.test_weathers[0]]}, "Options")
    evaluation = config.build_validations(data_config, datasets)[0]
    if dataset.record.train_fingerprint != model.record.train_fingerprint:
        validate_no_training_overlap([evaluation], model.trained_on)
    return evaluation
