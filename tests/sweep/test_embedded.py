"""One real sweep on embedded Ray, with its sockets monitored, and what it stores."""

import contextlib
import csv
import ipaddress
import json
import os
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from types import SimpleNamespace

import psutil
import pytest

from tests.helpers import (
    run_cli,
    run_cli_subprocess,
    snapshot_directory,
    start_cli,
    wait_for_cli,
    wait_until,
    write_sweep,
)
from tests.sweep.conftest import (
    get_trial_runs,
    list_process_tree,
    prepend_python_path,
    send_signal,
    train_on_one_thread,
)

GRID = {"method": ["baseline", "adasp"], "weather": ["clean", "fog"], "seed": [0, 1]}
SWEEP_TIMEOUT_SECONDS = 280


def build_guard_environment(directory):
    # MLflow disables its telemetry in tests and CI, which would hide a failure of reid to disable it.
    unset = {"CI": None, "PYTEST_CURRENT_TEST": None, "MLFLOW_DISABLE_TELEMETRY": None}
    return {"PYTHONPATH": prepend_python_path("network_guard"), "SOCKET_LOG": directory / "sockets.log"} | unset


def list_sockets(pid):
    """Return the process name, the status and the IP address of each socket end in the process tree of `pid`."""
    sockets = set()
    for process in list_process_tree(pid):
        with contextlib.suppress(psutil.Error):
            for connection in process.net_connections():
                ends = filter(None, (connection.laddr, connection.raddr))
                sockets |= {(process.name(), connection.status, end.ip) for end in ends}
    return sockets


def assert_loopback_only(sockets, directory):
    assert [item for item in sockets if not ipaddress.ip_address(item[2].removeprefix("::ffff:")).is_loopback] == []
    assert [line for line in (directory / "sockets.log").read_text().splitlines() if line.startswith("OUTSIDE")] == []


@pytest.fixture(scope="module")
def completed_sweep(tmp_path_factory):
    """It gets one core, so that one worker runs every task, on one thread."""
    directory = tmp_path_factory.mktemp("sweep")
    workspace = directory / "workspace"
    file = write_sweep(directory / "study.yaml", GRID, resources={"gpu": 0})
    process = start_cli("sweep", file, "--workspace", workspace, **build_guard_environment(directory))
    os.sched_setaffinity(process.pid, [min(os.sched_getaffinity(0))])
    sockets, deadline = set(), time.monotonic() + SWEEP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        sockets |= list_sockets(process.pid)
        time.sleep(1)
    result = wait_for_cli(process, timeout=1).check()
    with (workspace / "sweeps/study/results.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    return SimpleNamespace(
        directory=directory, file=file, workspace=workspace, result=result, sockets=sockets, rows=rows
    )


def test_sweep_listens_on_loopback_and_contacts_no_host(completed_sweep):
    listeners = {name for name, status, _ in completed_sweep.sockets if status == "LISTEN"}
    assert listeners >= {"gcs_server", "raylet"}
    assert "default_worker.py" in (completed_sweep.directory / "sockets.log").read_text()
    assert_loopback_only(completed_sweep.sockets, completed_sweep.directory)


def test_sweep_prints_the_table_and_no_output_of_ray(completed_sweep):
    title, header, _, *lines = completed_sweep.result.out.splitlines()
    assert "mean ± standard deviation over 2 seeds" in title
    assert header.split() == ["method", "clean", "fog"]
    rows = [row for row in completed_sweep.rows if (row["method"], row["train_weather"]) == ("adasp", "fog")]
    scores = [float(row["mAP"]) for row in rows]
    assert lines[1].endswith(f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}")
    assert all(
        line.startswith(("study:", "Running", "[", "Epochs")) for line in completed_sweep.result.err.splitlines()
    )


def test_sweep_writes_the_documented_columns(completed_sweep):
    assert len(completed_sweep.rows) == 8
    assert ",".join(completed_sweep.rows[0]).startswith(
        "trial,dataset,method,train_weather,seed,test_dataset,split,test_weather,gallery_weather,rerank,"
        "mAP,rank1,rank5,rank10,mINP,"
    )


def test_warm_worker_gives_the_same_bytes_as_a_fresh_process(completed_sweep, workspace):
    logs = list(completed_sweep.workspace.glob("trials/*/attempts/*/output.log"))
    assert len(logs) == 16
    assert len({log.read_text().splitlines()[0] for log in logs}) == 1  # It names the worker's process.
    trial_id = train_on_one_thread(workspace, "adasp", weather="fog", seed=1)["trial"]
    assert f"[8/8] {trial_id} finished" in completed_sweep.result.err
    for pattern in ("model.safetensors", "*.parquet"):
        warm, fresh = (
            next((root / "trials" / trial_id).rglob(pattern)) for root in (completed_sweep.workspace, workspace)
        )
        assert warm.read_bytes() == fresh.read_bytes()


def test_sweep_logs_one_mlflow_run_for_each_trial(completed_sweep):
    client, runs = get_trial_runs(completed_sweep.workspace, "study")
    rows = {row["trial"]: row for row in completed_sweep.rows}
    assert sorted(run.data.tags["reid.trial"] for run in runs) == sorted(rows)
    for run in runs:
        row, params, metrics = rows[run.data.tags["reid.trial"]], run.data.params, run.data.metrics
        assert run.info.status == "FINISHED"
        assert (params["method"], params["weather"], params["seed"]) == (
            row["method"],
            row["train_weather"],
            row["seed"],
        )
        assert metrics["mAP"] == metrics[f"synthetic/test/{row['test_weather']}/mAP"] == float(row["mAP"])
        for key in ("loss/total", "images_per_second"):
            assert [metric.step for metric in client.get_metric_history(run.info.run_id, key)] == [1, 2]
        assert "model.safetensors" in [file.path for file in client.list_artifacts(run.info.run_id)]


def test_sweep_changes_nothing_the_second_time(completed_sweep):
    before = snapshot_directory(completed_sweep.workspace / "trials")
    second = run_cli("sweep", completed_sweep.file, "--workspace", completed_sweep.workspace)
    assert (second.code, second.out, second.err) == (0, completed_sweep.result.out, "study: 8 trials, 0 to run.\n")
    assert snapshot_directory(completed_sweep.workspace / "trials") == before


@pytest.mark.slow
def test_ui_serves_the_runs_on_loopback(completed_sweep, tmp_path):
    workspace = completed_sweep.workspace
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        port = occupied.getsockname()[1]
        assert "Choose another with --port" in run_cli("ui", "--port", port, "--workspace", workspace).user_error
    process = start_cli("ui", "--port", port, "--workspace", workspace, **build_guard_environment(tmp_path))

    def fetch_experiment():
        url = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get-by-name?experiment_name=study"
        with contextlib.suppress(OSError), urllib.request.urlopen(url) as response:
            return json.load(response)["experiment"]

    try:
        assert wait_until(fetch_experiment)["name"] == "study"
        sockets = list_sockets(process.pid)
        assert any(status == "LISTEN" for _, status, _ in sockets)
        assert_loopback_only(sockets, tmp_path)
    finally:
        send_signal(list_process_tree(process.pid))
        wait_for_cli(process)


COLLECT_DURING_SHUTDOWN = """
import gc
from reid.execution.cluster import open_ray_session

class CollectingCoreWorker:
    def __init__(self, core_worker):
        self.core_worker = core_worker

    def __getattr__(self, name):
        return getattr(self.core_worker, name)

    def shutdown_driver(self):
        self.core_worker.shutdown_driver()
        gc.collect()  # Any other thread may do so at this moment.

with open_ray_session(None):
    import ray

    worker = ray._private.worker.global_worker
    cycle = [ray.put(1)]
    cycle.append(cycle)
    gc.collect()  # Moves it to the oldest generation, so that no minor collection frees it early.
    del cycle
    worker.core_worker = CollectingCoreWorker(worker.core_worker)
print(gc.isenabled())
"""


@pytest.mark.slow
def test_ray_session_survives_garbage_collection_during_shutdown():
    process = subprocess.run([sys.executable, "-c", COLLECT_DURING_SHUTDOWN], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "True\n"), process.stderr


DECODE_IN_PROCESSES = """
import os
from concurrent.futures import wait
from pathlib import Path

from reid.data.decode_pool import get_decode_pool
from reid.methods.baseline import Baseline
from reid.runtime.device import Device

trial_count = 0


class ProcessDecoding(Baseline):
    def stages(self):
        pool = get_decode_pool(Device.select("cpu"))
        wait(pool.start())
        Path(os.environ["REID_WORKSPACE"], "pids").write_text(f"{os.getpid()} {pool(os.getpid)}")
        return super().stages()

    def optimizer(self):
        global trial_count
        trial_count += 1
        Path(os.environ["REID_WORKSPACE"], f"count-{self.settings.weight_decay}").write_text(str(trial_count))
        return super().optimizer()


Device.decode_threads = Device.decode_processes = 2  # As beside a GPU.
"""


@pytest.mark.slow
def test_worker_resets_user_modules_and_stops_its_decoding_processes(tmp_path, workspace):
    (tmp_path / "decoding.py").write_text(DECODE_IN_PROCESSES)
    (tmp_path / "temporary").mkdir()
    grid = {"method": ["decoding.py", "baseline"], "weight_decay": [0.0, 0.5]}
    file = write_sweep(tmp_path / "study.yaml", grid, resources={})
    rows = run_cli_subprocess("sweep", file, "--json", TMPDIR=tmp_path / "temporary").json["results"]
    assert len(rows) == 4
    assert len({(row["weight_decay"], row["mAP"]) for row in rows}) == 2
    assert (workspace / "count-0.0").read_text() == (workspace / "count-0.5").read_text()
    worker_pid, decoder_pid = map(int, (workspace / "pids").read_text().split())
    assert worker_pid != decoder_pid
    assert not psutil.pid_exists(decoder_pid)
    assert not list((tmp_path / "temporary").glob("pymp-*"))
