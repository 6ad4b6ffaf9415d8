"""The tasks that train and evaluate a trial. Both only read their inputs: the planner has them computed first."""

import gc
import math
import time
import zlib
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from reid.errors import UserError
from reid.evaluation.evaluator import evaluate_method
from reid.evaluation.metrics import format_metric_prefix
from reid.methods import Method
from reid.methods.validation import validate_hooks
from reid.preprocessing.auxiliary_inputs import load_auxiliary_weights, open_auxiliary_reader
from reid.runtime.device import Device
from reid.runtime.task import Failure, Task
from reid.storage.downloads import Download
from reid.storage.hashing import compute_fingerprint, generate_token
from reid.storage.paths import StoragePath
from reid.storage.source_bundle import SourceBundle
from reid.training.checkpoints import Checkpoint, CheckpointManager
from reid.training.history import EpochMetrics
from reid.training.trainer import Trainer
from reid.trial.attempt import AttemptReporter, open_attempt
from reid.trial.evaluation_files import describe_environment, store_results
from reid.trial.model_file import load_trial, serialize_model
from reid.trial.store import CompletionRecord
from reid.trial.task import TrialTask
from reid.utils.logging import get_logger

logger = get_logger(__name__)

# On a GPU, an epoch of a small dataset can be shorter than capturing its checkpoint.
MAX_CHECKPOINT_TIME_FRACTION = 0.03
MIN_EPOCH_LOG_INTERVAL_SECONDS = 1


@dataclass(frozen=True, eq=False, repr=False)
class TrialStep(Task):
    """A task whose attempts are stored in the directory of a trial."""

    request: TrialTask

    def list_source_bundles(self) -> list[SourceBundle]:
        """Scoring lists the online weathers too, so that it can follow training in the same process."""
        trial = self.request.trial
        weather_sources = trial.condition.sources if trial.condition.mix else ()
        return [bundle for bundle in (trial.config.code.bundle, *weather_sources) if bundle]

    def measure_progress(self) -> Hashable:
        store = self.request.trial.store
        with suppress(OSError):  # A storage outage must not abort the driver.
            store.refresh()
            return store.count_completed_epochs(), len(self.request.get_pending_evaluations())
        return None

    def get_log_file(self, attempt_id: str) -> StoragePath:
        return self.request.trial.store.get_log_file(attempt_id)

    def record_failure(self, attempt_id: str | None, failure: Failure | None) -> None:
        trial = self.request.trial
        trial.store.refresh()
        if attempt_id is None:
            latest = trial.store.load_latest_attempt()
            if latest and failure and latest.failure == failure.message:
                return
            attempt_id = generate_token()
        if failure:
            trial.save_record()
            traceback_file = trial.store.get_traceback_file(attempt_id)
            if failure.traceback and not traceback_file.exists():
                traceback_file.write_bytes(failure.traceback.encode(errors="replace"))
        trial.store.end_attempt(attempt_id, failure.message if failure else None)

    def _compute_evaluations_key(self) -> str:
        return compute_fingerprint([evaluation.fingerprint for evaluation in self.request.evaluations])


@dataclass(frozen=True, eq=False, repr=False)
class TrainingTask(TrialStep):
    """Trains from the latest checkpoint, and publishes the model. With `pause_at`, it scores that epoch instead."""

    @property
    def key(self) -> str:
        key, pause_at = f"train/{self.request.trial.id}", self.request.pause_at
        return key if pause_at is None else f"{key}/epoch-{pause_at}/{self._compute_evaluations_key()}"

    def is_complete(self) -> bool:
        request = self.request
        return (
            request.trial.store.marker.exists() if request.pause_at is None else not request.get_pending_evaluations()
        )

    def list_downloads(self) -> list[Download]:
        download = self.request.trial.config.get_download()
        return [download] if download else []

    def run(self, device: Device, attempt_id: str) -> None:
        request, store = self.request, self.request.trial.store
        with open_attempt(request.trial, attempt_id) as reporter:
            if self.is_complete():  # Another sweep has trained it since this task was planned.
                return
            method, history = _train_method(request, attempt_id, reporter, device)
            if request.pause_at is None:
                _publish_model(request, attempt_id, method, history, device)
                CheckpointManager(store.list_attempts).delete_all()
            else:
                method.zero_grad()
                release_gpu_memory(device)
                directory = store.get_paused_results_directory(request.pause_at)
                store_results(method, request.get_pending_evaluations(), directory, device)


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationTask(TrialStep):
    """Scores the published model. It always loads the stored file, so the scores belong to exactly those weights."""

    priority = 1  # It completes a trial, and takes little time.

    @property
    def key(self) -> str:
        return f"evaluate/{self.request.trial.id}/{self._compute_evaluations_key()}"

    def is_complete(self) -> bool:
        return not self.request.get_pending_evaluations()

    def run(self, device: Device, attempt_id: str) -> None:
        trial, store = self.request.trial, self.request.trial.store
        with open_attempt(trial, attempt_id):
            # A concurrent attempt may replace the completion record, and then its model must be scored too.
            while evaluations := self.request.get_pending_evaluations():
                directory = store.find_results_directory()
                method = device.move_module(load_trial(store, trial.config.code).method)
                if directory and directory == store.find_results_directory():
                    store_results(method, evaluations, directory, device)
            CheckpointManager(store.list_attempts).delete_all()  # In case training crashed just after publishing.


def build_trainer(
    request: TrialTask, device: Device, resume: Checkpoint | None = None, max_steps: int | None = None
) -> Trainer:
    """Build the method and its training set. The weather shards and masks that they read must exist."""
    trial = request.trial
    method = device.move_module(trial.build_method())
    load_auxiliary_weights(method, trial.parser, device)
    data = trial.build_training_set()
    if not data.online_weather:
        data = replace(data, masks=open_auxiliary_reader(method, trial.dataset, trial.condition))
    if trial.config.code.source is not None and trial.config.total_epochs:
        validate_hooks(method, data.labels, device)
    return Trainer(method, data, trial.config.data.seed, device, resume, max_steps)


def run_epochs(request: TrialTask, trainer: Trainer) -> Iterator[int]:
    """Train, validate when `request.every` says so, and log. Yields the number of completed epochs after each."""
    logged_at = -math.inf
    for epoch in trainer.run_epochs():
        number = len(trainer.history)
        if request.every and number % request.every == 0:
            trainer.release_graph()
            for output in evaluate_method(trainer.method, request.validations, trainer.device):
                epoch.validation[f"{format_metric_prefix(output.evaluation.labels)}/mAP"] = output.scores.mAP
        is_too_soon = trainer.device.is_gpu and time.monotonic() - logged_at < MIN_EPOCH_LOG_INTERVAL_SECONDS
        if not is_too_soon or epoch.validation or number == request.last_epoch:
            logged_at = time.monotonic()
            logger.info(f"Epoch {number}/{request.trial.config.total_epochs}: {_format_epoch(epoch)}")
        yield number


def release_gpu_memory(device: Device) -> None:
    """Free what unreachable objects hold, such as a trainer's optimizer state and CUDA graph."""
    if device.is_gpu:
        gc.collect()
        torch.cuda.empty_cache()


def _format_epoch(epoch: EpochMetrics) -> str:
    parts = ", ".join(f"{name} {value:.3f}" for name, value in epoch.losses.items() if name != "total")
    scores = "".join(f", {name} {value:.1f}" for name, value in epoch.validation.items())
    return f"loss {epoch.losses['total']:.3f} ({parts}), {epoch.images_per_second:,.0f} images/s{scores}"


def _train_method(
    request: TrialTask, attempt_id: str, reporter: AttemptReporter, device: Device
) -> tuple[Method, list[EpochMetrics]]:
    """Train up to `request.last_epoch`. The trainer is not returned, so that its memory can be freed."""
    store, last_epoch, is_pausing = request.trial.store, request.last_epoch, request.pause_at is not None
    checkpoints = CheckpointManager(
        store.list_attempts, store.get_attempt_directory(attempt_id), lambda history: reporter.update(history=history)
    )
    trainer = build_trainer(request, device, checkpoints.load_latest(last_epoch))
    if trainer.history:
        logger.info(f"Continuing after epoch {len(trainer.history)}.")
        reporter.update(history=list(trainer.history))
    if len(trainer.history) == last_epoch:
        return trainer.method, trainer.history
    next_checkpoint_at = 0.0
    try:
        for epoch in run_epochs(request, trainer):
            if epoch == last_epoch:
                if is_pausing:
                    checkpoints.save(trainer.capture_checkpoint())
                break
            if (started_at := time.monotonic()) < next_checkpoint_at:
                continue
            if not is_pausing and store.marker.exists():  # A concurrent attempt has finished first.
                break
            checkpoints.save(trainer.capture_checkpoint())  # Waits for the previous write.
            if device.is_gpu:
                next_checkpoint_at = started_at + (time.monotonic() - started_at) / MAX_CHECKPOINT_TIME_FRACTION
    finally:
        checkpoints.wait()
    return trainer.method, trainer.history


def _publish_model(
    request: TrialTask, attempt_id: str, method: Method, history: list[EpochMetrics], device: Device
) -> None:
    """Write the model file and then the completion record, unless another attempt has finished first."""
    trial, store = request.trial, request.trial.store
    store.refresh()
    if store.marker.exists():
        return
    if not all(parameter.isfinite().all() for parameter in method.parameters()):
        raise UserError("The last step left weights that are not finite. Lower `lr`.")
    environment = describe_environment(device)
    if history and history[-1].execution:
        environment["execution"] = history[-1].execution
    content = serialize_model(method, trial.build_record(), environment, trial.dataset.compute_training_digests())
    completion = CompletionRecord(
        attempt=attempt_id, weights_crc32=zlib.crc32(content), history=history, environment=environment
    )
    store.get_model_file(completion).write_bytes(content)
    store.refresh()
    if store.marker.exists():
        store.get_model_file(completion).delete()
    else:
        completion.save(store.marker)
