import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path
from signal import SIGKILL

import psutil
import pytest
import torch

from tests.helpers import TINY, format_set_options, get_mlflow_runs, run_cli, wait_until, write_sweep

EPOCHS = 5
FAULTY = str(Path(__file__).with_name("faulty.py"))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def list_process_tree(pid):
    with contextlib.suppress(psutil.Error):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def send_signal(processes, signal_number=SIGKILL):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal_number)


def is_serving(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


def prepend_python_path(directory_name):
    """Return a PYTHONPATH under which every process imports the sitecustomize.py in `directory_name`."""
    return os.pathsep.join(filter(None, [str(Path(__file__).with_name(directory_name)), os.environ.get("PYTHONPATH")]))


def get_trial_runs(store, experiment):
    """Return the MLflow client, and the runs of `experiment` that belong to a trial."""
    client, runs = get_mlflow_runs(store, experiment)
    return client, [run for run in runs if "reid.trial" in run.data.tags]


def load_attempt_histories(workspace):
    """Return the epochs of each attempt that has trained."""
    records = (json.loads(file.read_text()) for file in workspace.glob("trials/*/attempts/*/progress.json"))
    return [record["history"] for record in records if record["history"]]


def train_on_one_thread(workspace, method="baseline", **settings):
    """Run `reid train` in this process as a sweep's worker would, and return its JSON."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        options = ("--dataset=synthetic", f"--method={method}", "--json", "--workspace", workspace)
        return run_cli("train", *options, *format_set_options(TINY | settings)).json
    finally:
        torch.set_num_threads(thread_count)


@pytest.fixture
def spawn(tmp_path):
    """Start a process that is killed, with its children, after the test."""
    processes = []

    def start_process(command, log_name="spawned.log", **environment):
        with (tmp_path / log_name).open("a") as output:
            variables = os.environ | {key: str(value) for key, value in environment.items()}
            processes.append(subprocess.Popen(list(map(str, command)), env=variables, stdout=output, stderr=output))
        return processes[-1]

    yield start_process
    for process in processes:
        if process.poll() is None:
            send_signal(list_process_tree(process.pid))
        process.wait()


@pytest.fixture
def mlflow_server(spawn, tmp_path):
    def start_server(port):
        store = (f"--backend-store-uri=sqlite:///{tmp_path}/server.db", f"--artifacts-destination={tmp_path}/files")
        switches = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        process = spawn([sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1, *store], **switches)
        wait_until(lambda: is_serving(f"http://127.0.0.1:{port}/health"))
        return process

    return start_server


@pytest.fixture(scope="session")
def reference_run(tmp_path_factory):
    """Returns the mAP and the losses of a baseline that trains without any fault."""
    workspace = tmp_path_factory.mktemp("reference")

    @functools.cache
    def train_reference(weather, seed):
        output = train_on_one_thread(workspace, epochs=EPOCHS, weather=weather, seed=seed)
        history = json.loads((workspace / "trials" / output["trial"] / "trained.json").read_text())["history"]
        return output["results"][0]["mAP"], [epoch["losses"]["total"] for epoch in history]

    return train_reference


class FaultScenario:
    """A sweep of the method in faulty.py."""

    def __init__(self, directory, workspace, reference_run):
        self.directory, self.workspace, self.reference_run = directory, workspace, reference_run
        self.signals = directory / "signals"
        self.signals.mkdir()

    def build_settings(self, fault):
        return TINY | {"epochs": EPOCHS, "fault": fault, "signals": str(self.signals)}

    def write_sweep(self, fault="none", name="study", grid=None, **sections):
        grid = {"method": [FAULTY]} | (grid or {})
        return write_sweep(self.directory / f"{name}.yaml", grid, self.build_settings(fault), **sections)

    def wait_for_blocked_trial(self):
        """Return the process that the fault "waits" has blocked in its third epoch."""
        return psutil.Process(int(wait_until(lambda: list(self.signals.glob("waiting/*")))[0].name))

    def unblock_trial(self):
        (self.signals / "go").touch()

    def assert_matches_reference(self, result, trial_count=1, store=None):
        """Expect the reference's scores, one MLflow run for each trial, and every epoch logged once."""
        summary = result.json
        client, runs = get_trial_runs(store or self.workspace, summary["name"])
        assert len(summary["results"]) == len(runs) == trial_count
        for row in summary["results"]:
            score, losses = self.reference_run(row["train_weather"], row["seed"])
            (run,) = [run for run in runs if run.data.tags["reid.trial"] == row["trial"]]
            assert (row["mAP"], run.data.metrics["mAP"], run.info.status) == (score, score, "FINISHED")
            logged = client.get_metric_history(run.info.run_id, "loss/total")
            assert sorted((metric.step, metric.value) for metric in logged) == list(enumerate(losses, 1))


@pytest.fixture
def scenario(tmp_path, workspace, reference_run):
    return FaultScenario(tmp_path, workspace, reference_run)
