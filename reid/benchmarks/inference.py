"""Embedding and scoring throughput."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from reid.benchmarks import reference_pipeline
from reid.benchmarks.fixture import BenchmarkFixture
from reid.benchmarks.timing import REFERENCE_LABEL, Measurement, time_interleaved
from reid.benchmarks.training import open_training_set
from reid.evaluation.embedder import embed_images
from reid.evaluation.ranking import CHUNK_DISTANCES, RetrievalLabels
from reid.evaluation.scoring import score_embeddings
from reid.methods.registry import MethodCode
from reid.models.distance import Distance, prepare_common_view_distance, prepare_cosine_distance
from reid.runtime.device import Device
from reid.weather.names import CLEAN

# The counts of queries, gallery images and identities.
SCORING_SIZES = {
    "VRU-Large, 1 match": (83_595, 8_000, 8_000),
    "VERI-Wild-Large, 13 matches": (10_000, 128_517, 10_000),
    "200 matches": (10_000, 128_517, 640),
}


def time_embedding(fixture: BenchmarkFixture, codes: Sequence[MethodCode]) -> Iterator[Measurement]:
    for code in codes:
        yield _time_method_embedding(fixture, code)


def _time_method_embedding(fixture: BenchmarkFixture, code: MethodCode) -> Measurement:
    device, initial = fixture.device, fixture.build_method(code).eval()
    method = device.move_module(copy.deepcopy(initial))
    data, size = open_training_set(method, CLEAN, fixture), method.settings.image_size
    # Enough images that folding batch norm, which happens once per call, does not dominate.
    indices = np.arange(4096 if device.is_gpu else 64 if fixture.full else 256) % len(data.rows)

    def embed_shards() -> int:
        return len(embed_images(method, data.images, data.rows[indices], device, data.masks))

    reference_method = reference_pipeline.copy_with_reference_layers(initial).to(device.target)
    files = [fixture.training_files[index] for index in indices]
    embed_files = reference_pipeline.build_embedding_workload(reference_method, files, device)
    shards, reference = time_interleaved([embed_shards, embed_files], device)
    work = f"Embed with {code.name}, {size} px"
    return Measurement(work, "images/s", shards.rate, REFERENCE_LABEL, reference.rate, shards.peak_bytes)


def time_scoring(fixture: BenchmarkFixture, _: Sequence[MethodCode]) -> Iterator[Measurement]:
    for name, (query_count, gallery_count, identity_count) in SCORING_SIZES.items():
        counts = (query_count if fixture.full else max(1, query_count // 40), gallery_count)
        work = f"Score {counts[0]:,} x {counts[1]:,} ({name})"
        yield _time_distance(work, counts, identity_count, (2048,), prepare_cosine_distance, fixture.device)
    counts = (1_678, 11_579) if fixture.full else (400, 4_000)  # The full size is VeRi-776's.
    work = f"Score {counts[0]:,} x {counts[1]:,} by common views"
    yield _time_distance(work, counts, 200, (6, 768), prepare_common_view_distance, fixture.device)


def _time_distance(
    work: str, counts: tuple[int, int], identity_count: int, shape: tuple[int, ...], distance: Distance, device: Device
) -> Measurement:
    query, gallery = (torch.randn(count, *shape, device=device.target).div_(shape[-1] ** 0.5) for count in counts)
    query_labels, gallery_labels = (RetrievalLabels(np.arange(count) % identity_count) for count in counts)
    flat_query, flat_gallery = (side.reshape(len(side), -1, shape[-1])[:, 0].contiguous() for side in (query, gallery))

    def score_queries() -> int:
        score_embeddings(query, gallery, query_labels, gallery_labels, distance)
        return len(query)

    def score_by_cosine() -> int:
        score_embeddings(flat_query, flat_gallery, query_labels, gallery_labels)
        return len(query)

    def multiply_chunks() -> int:
        return sum(len(chunk @ flat_gallery.T) for chunk in flat_query.split(CHUNK_DISTANCES // len(gallery)))

    label, baseline = ("the product alone", multiply_chunks) if len(shape) == 1 else ("cosine scoring", score_by_cosine)
    scoring, baseline_timing = time_interleaved([score_queries, baseline], device)
    return Measurement(work, "queries/s", scoring.rate, label, baseline_timing.rate, scoring.peak_bytes)
