"""Serves MLflow's UI for the embedded store on loopback, and builds links into it."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

from reid.errors import UserError
from reid.storage.paths import get_node_cache_directory
from reid.storage.workspace import Workspace
from reid.sweep_results.sweep_record import SweepRecord
from reid.tracking.store import format_mlflow_error, get_artifact_directory, get_database_file, get_tracking_uri

HOST = "127.0.0.1"
POLL_INTERVAL_SECONDS = 0.1


def build_links(workspace: Workspace, record: SweepRecord, base_url: str) -> dict[str, str]:
    """Save the comparison view of `record`, and return links into the UI at `base_url`, by what they show."""
    from reid.tracking.experiment import Experiment

    try:
        experiment = Experiment(workspace, record.name)
        experiment.register_sweep(record)
        summary_run = experiment.find_summary_run()
    except Exception as error:
        raise UserError(f"MLflow is failing ({format_mlflow_error(error, workspace)}).") from None
    runs_url = f"{base_url.rstrip('/')}/#/experiments/{experiment.id}/runs"
    query = {"workflowType": "machine_learning", "viewStateShareKey": experiment.view_key}
    links = {
        "Comparison": f"{runs_url}?{urlencode(query)}",
        "Charts": f"{runs_url}?{urlencode(query | {'compareRunsMode': 'CHART'})}",
    }
    if summary_run:
        links["Results and report"] = f"{runs_url}/{summary_run.info.run_id}/artifacts?workflowType=machine_learning"
    return links


@contextmanager
def run_server(workspace: Workspace, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Start MLflow's server on `port`, and stop it when the block ends. It may not be listening yet."""
    if not get_database_file(workspace).exists():
        raise UserError(f"{workspace} has no MLflow store here. Run `reid sweep`, which also rebuilds a deleted one.")
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise UserError(f"Cannot listen on port {port} ({error.strerror}). Choose another with --port.") from None
    options = {
        "--backend-store-uri": get_tracking_uri(workspace),
        "--default-artifact-root": get_artifact_directory(workspace).as_uri(),
        "--host": HOST,
        "--port": str(port),
        "--workers": "1",
        "--uvicorn-opts": "--log-level error",
    }
    command = [sys.executable, "-m", "mlflow", "server", "--no-serve-artifacts", *map("=".join, options.items())]
    disabled_features = dict.fromkeys(("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "MLFLOW_ENABLE_AI_GATEWAY"), "false")
    # The default handler would end this process without stopping the server.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with (
        _get_log_file(port).open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | disabled_features) as server,
    ):
        try:
            yield server
        finally:
            server.terminate()


def wait_until_listening(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        time.sleep(POLL_INTERVAL_SECONDS)
    wait_for_exit(server, port)


def wait_for_exit(server: subprocess.Popen[bytes], port: int) -> None:
    """Block while `server` runs. It does not exit by itself, so that is an error."""
    raise UserError(f"MLflow's server exited with code {server.wait()}. Its output is in {_get_log_file(port)}.")


def _get_log_file(port: int) -> Path:
    return get_node_cache_directory() / f"mlflow-ui-{port}.log"
