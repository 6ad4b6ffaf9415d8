"""Checks a user's hooks before training, so that a mistake costs seconds rather than a training run."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from reid.data.augment import Augmentation
from reid.data.batches import Preprocessing
from reid.data.sampling import TrainingLabels
from reid.errors import UserError, get_first_line
from reid.methods.base import Method, accepts_arguments
from reid.methods.build import build_method
from reid.methods.recipe import Recipe
from reid.methods.schedule import Clock
from reid.methods.stage import Stage, create_training_batch
from reid.runtime.device import Device
from reid.storage.source_bundle import format_error_location

HOOK_PARAMETERS = {
    "__init__": ("settings", "identities"),
    "embed": ("images",),
    "losses": ("images", "labels"),
    "compute_losses": ("batch",),
    "optimizer": (),
    "rate": ("clock",),
    "sampler": (),
    "weathers": ("mix", "count", "rng"),
    "before_step": ("clock",),
    "after_step": ("clock",),
    "stages": (),
    "distance": ("gallery",),
}


def validate_method_class(method_class: type[Method], label: str) -> None:
    """Check the hooks' signatures and the class attributes of `method_class`. `label` names it in errors."""
    overridden = {name for name in HOOK_PARAMETERS if getattr(method_class, name) is not getattr(Method, name)}
    if "embed" not in overridden:
        raise UserError(f"{label} must define embed.")
    if not overridden & {"losses", "compute_losses", "stages"}:
        raise UserError(f"{label} must define losses or compute_losses.")
    for name in sorted(overridden):
        _validate_signature(method_class, name, label)
    for name, expected_type in (("preprocessing", Preprocessing), ("augmentation", Augmentation)):
        if not isinstance(getattr(method_class, name), expected_type | property):
            raise UserError(f"{label}: {name} must be an instance of reid.methods.{expected_type.__name__}.")
    columns = method_class.attribute_columns
    if not (isinstance(columns, tuple | list) and all(isinstance(column, str) for column in columns)):
        raise UserError(f'{label}: attribute_columns must be a tuple of names, such as ("color",), but is {columns!r}.')
    if not (isinstance(method_class.Settings, type) and issubclass(method_class.Settings, Recipe)):
        raise UserError(f"The Settings of {label} must be a subclass of reid.methods.Recipe.")
    try:
        method_class.Settings.model_rebuild()  # Annotations are evaluated lazily.
    except NameError as error:
        raise UserError(f"The Settings of {label}: the type {error.name!r} is not defined.") from None


def _validate_signature(method_class: type[Method], name: str, label: str) -> None:
    parameters = HOOK_PARAMETERS[name]
    if name == "embed" and method_class.embeds_cameras:
        parameters = (*parameters, "cameras")
    hook = inspect.getattr_static(method_class, name)
    if isinstance(hook, property):
        return
    if inspect.isfunction(hook) or isinstance(hook, staticmethod | classmethod):
        hook = hook.__get__(object(), method_class)
    if not (callable(hook) and accepts_arguments(hook, len(parameters))):
        expected = ("query", "gallery") if name == "distance" else parameters
        raise UserError(f"{label}: {name} must have the signature {name}({', '.join(['self', *expected])}).")


def validate_hooks(method: Method, labels: TrainingLabels, device: Device) -> None:
    """Run each hook that the first training step would not reach, and check what it returns.

    The hooks run on a second instance of `method`, and the random generators are restored afterward.

    Args:
        method: The method to check. It is not modified.
        labels: The labels of the training set.
        device: The training device.

    Raises:
        UserError: If a hook raises an exception or returns an invalid value.
    """
    with torch.random.fork_rng([device.target] if device.is_gpu else []):
        method = device.move_module(build_method(type(method), method.settings, method.training_set)).eval()
        _validate_embedding(method, device)
        with _report_failure(method, "state_dict"):
            for key, value in method.state_dict().items():
                _check_result(
                    isinstance(value, Tensor), f"must hold only tensors, but {key} is a {type(value).__name__}"
                )
        if method.settings.total_epochs:
            _validate_stages(method, labels, device)


def _validate_embedding(method: Method, device: Device) -> None:
    images = method.create_example_images(3)
    images[:, :3].normal_()
    with _report_failure(method, "embed"), torch.no_grad(), device.autocast():
        embeddings = method.compute_embeddings(images)
        is_valid = isinstance(embeddings, Tensor) and embeddings.ndim > 1 and len(embeddings) == len(images)
        _check_result(is_valid, f"must return a tensor (3, D) for 3 images, but returned {_describe_value(embeddings)}")
    with _report_failure(method, "distance"), torch.no_grad():
        compute_distances = method.distance(embeddings.float())
        _check_result(
            callable(compute_distances), "must take (query, gallery), or take (gallery) and return a function"
        )
        distances = compute_distances(embeddings[:2].float())
        _check_result(
            isinstance(distances, Tensor) and distances.shape == (2, 3),
            f"must return a tensor (2, 3) for 2 queries and 3 gallery images, but returned {_describe_value(distances)}"
            f" for embeddings of shape {tuple(embeddings.shape)}",
        )


def _validate_stages(method: Method, labels: TrainingLabels, device: Device) -> None:
    with _report_failure(method, "stages"):
        stages = method.stages()
        _check_result(isinstance(stages, list | tuple), f"must return a list, but returned {_describe_value(stages)}")
        _check_result(all(isinstance(stage, Stage) for stage in stages), "must return a list of reid.methods.Stage")
        epoch_count, expected_count = sum(stage.epochs for stage in stages), method.settings.total_epochs
        _check_result(
            epoch_count == expected_count,
            f"has {epoch_count} epochs in all, but Settings.total_epochs is {expected_count}",
        )
    for index, stage in enumerate(stage for stage in stages if stage.epochs):
        prefix = f"stages()[{stage.name!r}]." if len(stages) > 1 else ""
        with _report_failure(method, f"{prefix}sampler"):
            batches = _sample_batches(stage, labels)
        with _report_failure(method, f"{prefix}rate"):
            _validate_schedule(stage, len(batches))
        with _report_failure(method, f"{prefix}enter"), torch.no_grad(), device.autocast():
            if stage.enter:
                method.eval()
                stage.enter()
        with _report_failure(method, f"{prefix}optimizer"):
            optimizer = stage.optimizer()
            _check_result(
                isinstance(optimizer, Optimizer), f"must return an Optimizer, not {_describe_value(optimizer)}"
            )
        if index > 0:
            with _report_failure(method, f"{prefix}losses"):
                _run_step(method, stage, labels, batches, device)


def _sample_batches(stage: Stage, labels: TrainingLabels) -> list[np.ndarray]:
    batches = stage.sampler(labels, np.random.default_rng(0))
    _check_result(hasattr(batches, "__len__") and len(batches) > 0, "must return a list of one or more batches")
    image_count = len(labels.identities)
    for indices in map(np.asarray, batches):
        is_valid = indices.ndim == 1 and len(indices) > 0 and indices.dtype.kind in "iu"
        _check_result(
            is_valid and indices.min() >= 0 and indices.max() < image_count,
            f"must return batches of integer indices from 0 to {image_count - 1}",
        )
    return batches


def _validate_schedule(stage: Stage, steps_per_epoch: int) -> None:
    step_count = stage.epochs * steps_per_epoch
    for step in [*range(0, step_count, steps_per_epoch), step_count - 1]:
        factor = stage.rate(Clock(step // steps_per_epoch, stage.epochs, step, step_count))
        _check_result(
            isinstance(factor, Real | Tensor) and math.isfinite(factor) and float(factor) >= 0,
            f"must return a finite number of at least 0, but returned {factor!r} at step {step} of {step_count}",
        )


def _run_step(method: Method, stage: Stage, labels: TrainingLabels, batches: list[np.ndarray], device: Device) -> None:
    """Run the hooks of `stage`'s first step on random images."""
    indices, clock = np.asarray(batches[0]), Clock(0, stage.epochs, 0, stage.epochs * len(batches))
    images = method.create_example_images(len(indices))
    images[:, :3].normal_()
    if stage.precompute:
        with torch.no_grad(), device.autocast():
            images = stage.precompute(images[:, :3]).float()
    method.train()
    if stage.before_step:
        stage.before_step(clock)
    with device.autocast(training=True):
        losses = stage.compute_losses(create_training_batch(images, labels, indices, [0] * len(indices), device))
    is_valid = isinstance(losses, dict) and all(isinstance(loss, Tensor) and not loss.ndim for loss in losses.values())
    _check_result(is_valid and len(losses) > 0, "must return a dict of scalar tensors")
    if stage.after_step:
        with torch.no_grad():
            stage.after_step(clock)


class _InvalidResultError(Exception):
    """A hook returned an invalid value. The message continues a sentence that starts with the hook's name."""


def _check_result(condition: bool, message: str) -> None:
    if not condition:
        raise _InvalidResultError(message)


def _describe_value(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


@contextmanager
def _report_failure(method: Method, hook: str) -> Iterator[None]:
    name = f"{type(method).__name__}.{hook}"
    try:
        yield
    except _InvalidResultError as error:
        raise UserError(f"{name} {error}.") from None
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        location = format_error_location(error)
        cause = f"{type(error).__name__}: {get_first_line(error)}" + (f" ({location})" if location else "")
        raise UserError(f"{name} failed in the check before training. {cause}") from error
