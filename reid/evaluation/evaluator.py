"""Evaluate a model on dataset splits under weather conditions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image
from torch import Tensor

from reid.data.dataset import Dataset
from reid.data.protocol import RetrievalProtocol
from reid.errors import UserError
from reid.evaluation import scoring
from reid.evaluation.embeddings import DatasetEmbeddings
from reid.evaluation.labels import build_labels, has_relabeled_copies
from reid.evaluation.metrics import OPERATING_POINT_FIELDS, RetrievalMetrics
from reid.evaluation.ranking import RankingResult, average_metrics
from reid.methods import Method
from reid.preprocessing.auxiliary_inputs import extract_view_features
from reid.preprocessing.weather_shards import ImageRequirement, open_image_reader
from reid.runtime.device import Device
from reid.storage.hashing import compute_fingerprint
from reid.visualization.contact_sheets import render_retrieval_sheet, select_evenly_spaced
from reid.weather.conditions import WeatherCondition

STORED_NEIGHBOR_COUNT = 5  # Nearest gallery images stored for each query.
RENDERED_QUERY_COUNT = 8
VIEW_FEATURE_QUERY_COUNT = 100


@dataclass(frozen=True)
class Evaluation:
    """One split of a dataset, with the weather conditions of its `query` and `gallery` images."""

    dataset: Dataset
    split: str
    query: WeatherCondition
    gallery: WeatherCondition
    rerank: bool = False

    @property
    def protocol(self) -> str:
        """The fingerprint of the split's images, labels, query/gallery assignment and exclusion rule."""
        return self.dataset.record.splits[self.split].fingerprint

    @cached_property
    def fingerprint(self) -> str:
        """The key under which a trial stores the results of this evaluation."""
        content = [scoring.VERSION, self.protocol, self.query.key, self.gallery.key, self.rerank]
        if has_relabeled_copies(self.dataset, self.split):
            content.append("copies excluded")  # Results stored without this marker counted a copy as a true match.
        return compute_fingerprint(*content)

    @cached_property
    def labels(self) -> dict[str, Any]:
        """The columns that identify this evaluation in a results table."""
        return {
            "test_dataset": self.dataset.label,
            "split": self.split,
            "test_weather": self.query.weather,
            "gallery_weather": self.gallery.weather,
            "rerank": self.rerank,
        }

    @property
    def condition(self) -> str:
        """The key of the query condition, followed by that of the gallery condition if it differs."""
        return " vs ".join(dict.fromkeys([self.query.key, self.gallery.key]))

    def get_requirements(self) -> list[ImageRequirement]:
        """Return the dataset rows that this evaluation reads, for the query and for the gallery condition."""
        query_rows, gallery_rows = zip(*self.dataset.get_protocol(self.split).draws, strict=True)
        return [
            (self.dataset, self.query, np.unique(np.concatenate(query_rows))),
            (self.dataset, self.gallery, np.unique(np.concatenate(gallery_rows))),
        ]


def validate_no_training_overlap(evaluations: Sequence[Evaluation], training_digests: np.ndarray) -> None:
    """Raise `UserError` if the digest of any image in `evaluations` is in `training_digests`."""
    for evaluation in {evaluation.protocol: evaluation for evaluation in evaluations}.values():
        dataset = evaluation.dataset
        digests = dataset.compute_digests(dataset.get_protocol(evaluation.split).rows)
        if overlap_count := np.isin(digests, training_digests).sum():
            raise UserError(
                f"{overlap_count:,} of the {len(digests):,} images in split '{evaluation.split}' of dataset "
                f"'{dataset.label}' are among the model's training images, which would inflate its scores. "
                "Evaluate on data that is disjoint from the training set."
            )


@dataclass(frozen=True)
class EvaluationOutput:
    """The per-query results of one evaluation."""

    evaluation: Evaluation
    protocol: RetrievalProtocol
    draws: list[RankingResult]  # One for each query/gallery split in `protocol.draws`.
    view_features: Tensor | None  # (sampled queries, views, width), if the method embeds each view separately.

    @property
    def scores(self) -> RetrievalMetrics:
        return average_metrics(self.draws)

    def build_query_table(self) -> pa.Table:
        """Return one row per draw and query, in order. `row`, `nearest` and `first_match` are dataset rows."""
        tables = []
        for draw_index, (draw, metrics) in enumerate(zip(self.protocol.draws, self.draws, strict=True)):
            annotations = self.evaluation.dataset.index.take(draw.query)
            neighbor_rows = _convert_to_rows(metrics.neighbors, draw.gallery).ravel()
            columns = {
                "draw": np.full(len(draw.query), draw_index),
                "row": draw.query,
                **{name: annotations[name] for name in ("hash", "identity", "brightness", "width", "height")},
                "first_rank": metrics.first_rank,
                "average_precision": metrics.average_precision,
                "inp": metrics.inverse_negative_penalty,
                "nearest": pa.FixedSizeListArray.from_arrays(neighbor_rows, STORED_NEIGHBOR_COUNT),
                "first_match": _convert_to_rows(metrics.first_match, draw.gallery),
            }
            tables.append(pa.table(columns))
        return pa.concat_tables(tables)

    def build_view_feature_table(self) -> pa.Table | None:
        """Return one row per visible view of each sampled query, or None if the method has no view features."""
        if self.view_features is None:
            return None
        query_indices, view_indices = self.view_features.any(2).nonzero().T
        features = self.view_features[query_indices, view_indices].half().numpy()
        return pa.table(
            {
                "view": view_indices.numpy() + 1,
                "feature": pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1]),
            }
        )

    def render_retrievals(self) -> Image.Image:
        """Render sampled queries with their nearest gallery images: green for true matches, red for false ones."""
        dataset, (query_rows, gallery_rows) = self.evaluation.dataset, self.protocol.draws[0]
        query_indices = select_evenly_spaced(len(query_rows), RENDERED_QUERY_COUNT)
        return render_retrieval_sheet(
            query_rows[query_indices].tolist(),
            _convert_to_rows(self.draws[0].neighbors[query_indices], gallery_rows).tolist(),
            open_image_reader(dataset, self.evaluation.query),
            open_image_reader(dataset, self.evaluation.gallery),
            dataset.index["identity"],
        )


def _convert_to_rows(gallery_indices: np.ndarray, gallery_rows: np.ndarray) -> np.ndarray:
    """Convert indices into the gallery to rows of the dataset index, keeping -1 for a missing entry."""
    return np.where(gallery_indices < 0, -1, gallery_rows[gallery_indices]).astype(np.int32)


def evaluate_method(
    method: Method,
    evaluations: Sequence[Evaluation],
    device: Device,
    false_accept_rates: Sequence[float] = tuple(OPERATING_POINT_FIELDS),
    with_cameras: bool = True,
) -> Iterator[EvaluationOutput]:
    """Yield the output of each of `evaluations`, sorted by dataset and condition.

    Each dataset is embedded once per condition, and the embeddings are freed after their last use. `method` must be on
    `device`, and is left in eval mode. Each draw gets an operating point for each of `false_accept_rates`.
    If `with_cameras` is false, a method that embeds cameras gets every camera as unknown.
    """
    method.eval()
    evaluations = sorted(evaluations, key=_get_embedding_keys)
    required_rows: dict[tuple[str, str], np.ndarray] = {}
    last_use: dict[tuple[str, str], int] = {}
    for index, evaluation in enumerate(evaluations):
        for key, (_, _, rows) in zip(_get_embedding_keys(evaluation), evaluation.get_requirements(), strict=True):
            required_rows[key] = np.union1d(required_rows.get(key, rows), rows)
            last_use[key] = index

    cache: dict[tuple[str, str], DatasetEmbeddings] = {}
    for index, evaluation in enumerate(evaluations):
        query_key, gallery_key = _get_embedding_keys(evaluation)
        for key, condition in ((query_key, evaluation.query), (gallery_key, evaluation.gallery)):
            if key not in cache:
                cache[key] = DatasetEmbeddings.compute(
                    method, evaluation.dataset, condition, required_rows[key], device, with_cameras
                )
        yield _score_evaluation(method, evaluation, cache[query_key], cache[gallery_key], false_accept_rates)
        cache = {key: embeddings for key, embeddings in cache.items() if last_use[key] > index}


def _get_embedding_keys(evaluation: Evaluation) -> list[tuple[str, str]]:
    """Return the cache keys, (dataset directory, condition key), of the query and of the gallery embeddings."""
    return [(evaluation.dataset.record.folder, condition.key) for condition in (evaluation.query, evaluation.gallery)]


def _score_evaluation(
    method: Method,
    evaluation: Evaluation,
    queries: DatasetEmbeddings,
    gallery: DatasetEmbeddings,
    false_accept_rates: Sequence[float],
) -> EvaluationOutput:
    protocol = evaluation.dataset.get_protocol(evaluation.split)
    labels = build_labels(evaluation.dataset.index, protocol)
    draws = [
        scoring.score_embeddings(
            queries[draw.query],
            gallery[draw.gallery],
            labels.select_rows(draw.query),
            labels.select_rows(draw.gallery),
            method.distance,
            evaluation.rerank,
            STORED_NEIGHBOR_COUNT,
            false_accept_rates,
        )
        for draw in protocol.draws
    ]
    query_rows = protocol.draws[0].query
    sample = queries[query_rows[select_evenly_spaced(len(query_rows), VIEW_FEATURE_QUERY_COUNT)]].cpu()
    view_features = extract_view_features(method, sample)
    return EvaluationOutput(evaluation, protocol, draws, view_features)
