"""Evaluate a model, and store the scores, the per-query results and a contact sheet of each evaluation."""

import platform
import time
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

import torch

from reid import __version__
from reid.data.images import encode_jpeg
from reid.evaluation.evaluator import Evaluation, evaluate_method
from reid.methods import Method
from reid.preprocessing.weather_shards import open_image_reader
from reid.runtime.device import Device
from reid.storage.paths import StoragePath
from reid.trial.store import EvaluationRecord


def store_results(method: Method, evaluations: Sequence[Evaluation], directory: StoragePath, device: Device) -> None:
    """Write the files of each evaluation to `directory`, named by its fingerprint. The JSON record comes last."""
    for output in evaluate_method(method, evaluations, device):
        evaluation, dataset, name = output.evaluation, output.evaluation.dataset, output.evaluation.fingerprint
        (directory / f"{name}.parquet").write_table(output.build_query_table())
        if features := output.build_view_feature_table():
            (directory / f"{name}.views.parquet").write_table(features)
        (directory / f"{name}.jpg").write_bytes(encode_jpeg(output.render_retrievals(), quality=85))
        EvaluationRecord(
            labels=evaluation.labels,
            conditions=(evaluation.query.key, evaluation.gallery.key),
            protocol=dataset.record.splits[evaluation.split].model_dump(mode="json"),
            benchmark=dataset.record.get_benchmark_name(evaluation.split),
            index=dataset.open_images().get_relative_paths(dataset.workspace)[1],
            images=[
                open_image_reader(dataset, condition).get_relative_paths(dataset.workspace)
                for condition in (evaluation.query, evaluation.gallery)
            ],
            scores=output.scores,
            environment=describe_environment(device),
            finished_at=time.time(),
        ).save(directory / f"{name}.json")


def describe_environment(device: Device) -> dict[str, str]:
    precision = str(device.training_precision).removeprefix("torch.")
    return {"device": device.name, "precision": precision} | _get_package_versions()


@cache
def _get_package_versions() -> dict[str, str]:
    versions = {"reid": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return versions | {package: version(package) for package in ("timm", "pillow")}
