"""Direct access to the embedded store's SQLite file, for what MLflow's client does too slowly or cannot do.

The client takes 50 to 150 ms for each run, needs seconds to import, and cannot change an artifact location.
"""

import math
import sqlite3
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from reid.tracking import tags
from reid.tracking.snapshot import DatasetUse, MetricPoint, RunSnapshot, to_milliseconds
from reid.tracking.store import ARTIFACT_DIRECTORY_NAME

LOCK_TIMEOUT_SECONDS = 20


@contextmanager
def _open_transaction(file: Path) -> Iterator[sqlite3.Connection]:
    connection = sqlite3.connect(f"{file.as_uri()}?mode=rw", timeout=LOCK_TIMEOUT_SECONDS, uri=True)
    with closing(connection), connection:
        yield connection


def read_sync_state(file: Path, experiment_name: str) -> tuple[str | None, int]:
    """Return the experiment's SYNC_FINGERPRINT tag and its number of active runs, or (None, 0) if it has no store."""
    query = """
        SELECT (SELECT value FROM experiment_tags WHERE experiment_id = experiment.experiment_id AND key = ?),
            (SELECT count(*) FROM runs WHERE experiment_id = experiment.experiment_id AND lifecycle_stage = 'active')
        FROM experiments AS experiment WHERE name = ? AND lifecycle_stage = 'active'
    """
    try:
        with _open_transaction(file) as connection:
            return connection.execute(query, (tags.SYNC_FINGERPRINT, experiment_name)).fetchone() or (None, 0)
    except sqlite3.Error:  # MLflow creates a missing store, and reports a damaged one.
        return None, 0


def relocate_artifacts(file: Path, artifact_root: str) -> None:
    """After the workspace has moved, point its experiments, runs and registered models at `artifact_root`."""
    columns = {
        "experiments": ["artifact_location"],
        "runs": ["artifact_uri"],
        "model_versions": ["source", "storage_location"],
    }
    with _open_transaction(file) as connection:
        for (old_root,) in connection.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall():
            if old_root == artifact_root or not old_root.endswith(f"/{ARTIFACT_DIRECTORY_NAME}"):
                continue
            for table, column in ((table, column) for table, names in columns.items() for column in names):
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"old": old_root, "new": artifact_root},
                )


def find_summary_run_id(file: Path, experiment_name: str) -> str | None:
    query = """
        SELECT run_uuid FROM runs JOIN tags USING (run_uuid) JOIN experiments USING (experiment_id)
        WHERE experiments.name = ? AND key = ? AND runs.lifecycle_stage = 'active' ORDER BY start_time
    """
    with _open_transaction(file) as connection:
        return next((run_id for (run_id,) in connection.execute(query, (experiment_name, tags.SUMMARY))), None)


def insert_runs(
    file: Path, experiment_id: str, artifact_root: str, runs: Mapping[str, tuple[RunSnapshot, dict[str, str]]]
) -> None:
    """Insert `runs` in one transaction. It maps each new run id to a snapshot and all of the run's tags."""
    with _open_transaction(file) as connection:
        for run_id, (snapshot, run_tags) in runs.items():
            now = to_milliseconds(time.time())
            connection.execute(
                "INSERT INTO runs (run_uuid, name, status, start_time, end_time, artifact_uri, experiment_id, "
                "lifecycle_stage, source_type, source_name, entry_point_name, source_version, user_id) "
                "VALUES (?, ?, ?, ?, ?, ?, ?, 'active', 'UNKNOWN', '', '', '', 'unknown')",
                (
                    run_id,
                    snapshot.name,
                    snapshot.status,
                    snapshot.start_time or now,
                    None if snapshot.status == "RUNNING" else snapshot.end_time or now,
                    format_artifact_uri(artifact_root, run_id),
                    int(experiment_id),
                ),
            )
            for table, values in (("params", snapshot.params), ("tags", run_tags | {"mlflow.runName": snapshot.name})):
                rows = [(run_id, key, value) for key, value in values.items()]
                connection.executemany(f"INSERT INTO {table} (run_uuid, key, value) VALUES (?, ?, ?)", rows)
            _insert_metrics(connection, run_id, snapshot.epoch_metrics + snapshot.score_metrics)
            for dataset in snapshot.datasets:
                _insert_dataset_input(connection, int(experiment_id), run_id, dataset)


def format_artifact_uri(artifact_root: str, run_id: str) -> str:
    return f"{artifact_root}/{run_id}/artifacts"


def _insert_metrics(connection: sqlite3.Connection, run_id: str, points: list[MetricPoint]) -> None:
    """`points` must be in the order of steps for each key."""
    rows = [(run_id, key, timestamp, step, *_encode_value(value)) for key, value, timestamp, step in points]
    latest_rows = {row[1]: row for row in rows}.values()
    for table, values in (("metrics", rows), ("latest_metrics", latest_rows)):
        columns = "run_uuid, key, timestamp, step, value, is_nan"
        connection.executemany(f"INSERT INTO {table} ({columns}) VALUES (?, ?, ?, ?, ?, ?)", values)


def _encode_value(value: float) -> tuple[float, bool]:
    """Return the columns `value` and `is_nan`. Like MLflow, store an infinity as the largest float."""
    if math.isfinite(value):
        return value, False
    return (0, True) if math.isnan(value) else (math.copysign(sys.float_info.max, value), False)


def _insert_dataset_input(connection: sqlite3.Connection, experiment_id: int, run_id: str, dataset: DatasetUse) -> None:
    values = dataset._asdict() | {"experiment": experiment_id, "run": run_id, "uuid": uuid.uuid4().hex}
    connection.execute(
        "INSERT OR IGNORE INTO datasets (dataset_uuid, experiment_id, name, digest, dataset_source_type, "
        "dataset_source, dataset_profile) VALUES (:uuid, :experiment, :name, :digest, :source_type, :source, :profile)",
        values,
    )
    connection.execute(
        "INSERT INTO inputs (input_uuid, source_type, source_id, destination_type, destination_id, step) "
        "SELECT :uuid, 'DATASET', dataset_uuid, 'RUN', :run, 0 FROM datasets "
        "WHERE experiment_id = :experiment AND name = :name AND digest = :digest",
        values,
    )
    connection.execute(
        "INSERT INTO input_tags (input_uuid, name, value) VALUES (:uuid, 'mlflow.data.context', :context)", values
    )
