"""Writes the stored results of a sweep directly, so that tests can choose scores and sizes without training."""

import json
import zlib
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from reid.evaluation.metrics import RetrievalMetrics
from reid.storage.hashing import compute_fingerprint, generate_token
from reid.sweep_results.search_record import CandidateRecord, MethodSearchRecord, RungRecord, SearchRecord
from reid.sweep_results.sweep_record import GridPointRecord, PlannedEvaluation, SweepRecord
from reid.training.history import EpochMetrics
from reid.trial.store import AttemptRecord, CompletionRecord, EvaluationRecord, TrialRecord, TrialStore

START_TIME = 1_790_000_000


def fabricate_sweep(workspace, methods, weathers, seeds=3, train_weathers=("clean",), labels=None, **sizes):
    """Store a finished sweep named `study`, and return its record.

    Args:
        workspace: Where to write.
        methods: The expected clean mAP of each method.
        weathers: The points of mAP that each test weather costs. Training in that weather recovers half.
        seeds: The number of seeds.
        train_weathers: The values of the `weather` axis.
        labels: Display labels by method.
        sizes: Keyword arguments of `fabricate_trial`.
    """
    evaluations = {weather: plan_evaluation(weather) for weather in weathers}
    points = []
    for (method, score), train_weather, seed in product(methods.items(), train_weathers, range(seeds)):
        point = plan_trial(method, evaluations.values(), weather=train_weather, seed=seed)
        drops = [drop / 2 if weather == train_weather else drop for weather, drop in weathers.items()]
        fabricate_trial(workspace, point, [score - drop for drop in drops], **sizes)
        points.append(point)
    return save_record(workspace, points, labels=labels or {})


def save_record(workspace, points, **fields):
    workspace.ensure_initialized()
    record = SweepRecord(name="study", cells=points, uses=[], **fields)
    record.save_to_workspace(workspace)
    return record


def plan_evaluation(weather, condition=None):
    condition = condition or ("clean" if weather == "clean" else f"{weather.replace(':', '')}-ground-seed0-v1")
    labels = {"test_dataset": "cars", "split": "test", "test_weather": weather, "gallery_weather": weather}
    return PlannedEvaluation(
        fingerprint=compute_fingerprint(condition),
        protocol="5b1e0c0ffee5",
        labels=labels | {"rerank": False},
        conditions=(condition, condition),
    )


def plan_trial(method, evaluations, weather="clean", seed=0, epochs=2, **other_axes):
    axes = {"dataset": "cars", "method": method, "weather": weather, "seed": seed} | other_axes
    trial_id = f"cars-{method}-{weather.replace(':', '')}-s{seed}-{compute_fingerprint(axes)}"
    return GridPointRecord(trial=trial_id, axes=axes, epochs=epochs, evaluations=list(evaluations))


def fabricate_trial(workspace, point, expected_scores, vehicles=40, queries=160, epochs=2, losses=("total",)):
    """Store the trial of `point`, with an mAP near one of `expected_scores` for each of its evaluations."""
    store, rng = TrialStore.from_id(workspace, point.trial), np.random.default_rng(zlib.crc32(point.trial.encode()))
    TrialRecord(
        id=point.trial,
        method="baseline",
        method_version="1",
        own_method=False,
        recipe={"lr": 0.001, "epochs": epochs},
        setup={"weather": point.axes["weather"]},
        train_fingerprint="7ea10c0ffee5",
        identities=100,
        images=800,
        condition=point.axes["weather"],
        departures={},
    ).save(store.record_file)
    history = [
        EpochMetrics(
            stage="train",
            steps=10,
            losses={name: (1 + index + rng.random() / 10) / epoch for index, name in enumerate(losses)},
            lr=0.001,
            images=800,
            seconds=2,
            finished_at=START_TIME + 2 * epoch + rng.random(),
            system={"cpu_utilization_percentage": 90},
        )
        for epoch in range(1, epochs + 1)
    ]
    completion = CompletionRecord(
        attempt=generate_token(), weights_crc32=0, history=history, environment={"device": "cpu"}
    )
    progress = AttemptRecord(started_at=START_TIME, updated_at=START_TIME, history=history, ended=True)
    progress.save(store.get_attempt_directory(completion.attempt) / "progress.json")
    directory = store.get_results_directory(completion)
    if point.pause_at:
        directory = store.get_paused_results_directory(point.pause_at)
    for evaluation, score in zip(point.evaluations, expected_scores, strict=True):
        _store_evaluation(directory, evaluation, score + rng.normal(0, 0.3), vehicles, queries, rng)
    if not point.pause_at:
        store.get_model_file(completion).write_bytes(point.trial.encode())
        completion.save(store.marker)


def _store_evaluation(directory, evaluation, score, vehicle_count, query_count, rng):
    rows = np.arange(query_count)
    vehicles = rows % vehicle_count
    difficulty = np.linspace(-0.1, 0.1, vehicle_count)[vehicles]
    precision = (score / 100 + difficulty + rng.normal(0, 0.03, query_count)).clip(0.01, 1)
    first_rank = rng.geometric(precision)
    columns = {
        "draw": np.zeros(query_count, int),
        "row": rows,
        "hash": [f"{value:016x}" * 4 for value in (rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).tolist()],
        "identity": vehicles.astype(str),
        "brightness": rows % 4,
        "width": 40 + rows % 90,
        "height": 40 + rows % 70,
        "first_rank": first_rank,
        "average_precision": precision,
        "inp": precision / 2,
        "nearest": pa.FixedSizeListArray.from_arrays(np.repeat(rows, 5).astype(np.int32), 5),
    }
    (directory / f"{evaluation.fingerprint}.parquet").write_table(pa.table(columns))
    (directory / f"{evaluation.fingerprint}.jpg").write_bytes(b"rankings")
    ranks = {f"rank{rank}": 100 * np.mean(first_rank <= rank) for rank in (1, 5, 10)}
    mean_ap = 100 * precision.mean()
    EvaluationRecord(
        labels=evaluation.labels,
        conditions=evaluation.conditions,
        protocol={
            "counts": [vehicle_count, 2 * query_count, query_count, query_count],
            "rule": "camera",
            "draws": 1,
            "validation": False,
            "overlap": 0,
        },
        benchmark=None,
        index="datasets/cars/index.parquet",
        images=[("datasets/cars", "datasets/cars/index.parquet")] * 2,
        scores=RetrievalMetrics(
            mAP=mean_ap, mINP=mean_ap / 2, queries=query_count, unmatched=0, tar_1pct=0.9 * mean_ap, **ranks
        ),
        environment={"device": "cpu"},
        finished_at=START_TIME + 1000,
    ).save(directory / f"{evaluation.fingerprint}.json")


def read_query_tables(workspace_directory, method, train_weather, test_weather):
    """Read each seed's per-query results without the report's code."""
    files = sorted(workspace_directory.glob(f"trials/*-{method}-{train_weather}-*/attempts/*/evaluations/*.json"))
    return [
        pq.read_table(file.with_suffix(".parquet")).to_pydict()
        for file in files
        if json.loads(file.read_text())["labels"]["test_weather"] == test_weather
    ]


def fabricate_search(workspace):
    """Store a finished search of 8 candidates and 2 rungs. Only `lr` affects the score, which peaks at 0.001."""
    rng, points, candidates = np.random.default_rng(0), [], []
    for index, exponent in enumerate(np.linspace(-5, -1.5, 8)):
        settings = {"lr": float(10**exponent), "margin": rng.random(), "positive": ["hard", "soft"][index % 2]}
        score, is_promoted = 50 - 15 * abs(exponent + 3), index in (3, 4)
        point = plan_trial("adasp", [plan_evaluation("clean")], epochs=4, **settings)
        point = point.model_copy(update={"pause_at": 2, "candidate": index})
        fabricate_trial(workspace, point, [score])
        times = {"started_at": START_TIME + 60 * index, "finished_at": START_TIME + 60 * (index + 1)}
        rungs = [RungRecord(pause_epochs={point.trial: 2}, score=score, **times)]
        if is_promoted:
            point = point.model_copy(update={"pause_at": None})
            fabricate_trial(workspace, point, [score + 20], epochs=4)
            times = {key: time + 300 for key, time in times.items()}
            rungs.append(RungRecord(pause_epochs={point.trial: None}, score=score + 20, **times))
        state = "finished" if is_promoted else "pruned"
        candidates.append(CandidateRecord(method="adasp", index=index, settings=settings, state=state, rungs=rungs))
        points.append(point)
    space = {
        "lr": {"log_uniform": [1e-5, 0.1]},
        "margin": {"uniform": [0, 1]},
        "positive": {"choice": ["hard", "soft"]},
    }
    methods = {"adasp": MethodSearchRecord(key="0", space=space, expected_epochs=20)}
    search = SearchRecord(
        objective="mean", rung_count=2, budget=8, is_finished=True, methods=methods, candidates=candidates
    )
    return save_record(workspace, points, search=search)
