"""A real Ray cluster of several nodes on loopback, with token authentication and logical GPUs."""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from collections import Counter
from pathlib import Path

import pytest
import timm
from safetensors.torch import save_file

from tests.helpers import TINY, run_cli, run_cli_subprocess, start_cli, wait_for_cli, wait_until, write_sweep
from tests.sweep.conftest import find_free_port, is_serving, list_process_tree, load_attempt_histories, send_signal

pytestmark = pytest.mark.cluster


class Cluster:
    def __init__(self, spawn, tmp_path):
        self._spawn, self._tmp_path = spawn, tmp_path
        self.address, self.nodes = f"127.0.0.1:{find_free_port()}", []
        # With this file in its home directory, a head does not probe cloud metadata addresses.
        (tmp_path / "home").mkdir()
        (tmp_path / "home/ray_bootstrap_config.yaml").write_text("{}")
        ports = (f"--port={self.address.split(':')[1]}", "--min-worker-port=0", "--max-worker-port=0")
        head = ("--head", "--include-dashboard=false", "--num-cpus=0", "--object-store-memory=100000000")
        ray = Path(sys.executable).with_name("ray")
        command = [ray, "start", "--block", "--dashboard-agent-listen-port=0", *ports, *head]
        self.head = self._start_node("head", command)

    def _start_node(self, name, command, **environment):
        environment |= {
            "HOME": self._tmp_path / "home",
            "REID_CACHE": self._tmp_path / f"cache-{name}",
            "HF_HOME": self._tmp_path / "empty",
            "RAY_health_check_period_ms": 1000,
            "RAY_health_check_timeout_ms": 4000,
            "RAY_health_check_failure_threshold": 4,
        }
        log_file = self._tmp_path / f"{name}.log"
        process = self._spawn(command, log_file.name, PYTHONUNBUFFERED=1, **environment)
        wait_until(lambda: "Ray runtime started" in log_file.read_text() or process.poll() is not None)
        assert process.poll() is None, log_file.read_text()
        return process

    def add_node(self, cpus=1, prefix=(), **environment):
        command = [*prefix, sys.executable, Path(__file__).with_name("ray_node.py"), self.address, cpus]
        self.nodes.append(self._start_node(f"node{len(self.nodes)}", command, **environment))

    def stop(self):
        for node in (*self.nodes, self.head):
            send_signal(list_process_tree(node.pid) if node.poll() is None else [])

    def list_node_processes(self, process):
        """Return all processes of the node that runs `process`."""
        return next(tree for node in self.nodes if process in (tree := list_process_tree(node.pid)))


@pytest.fixture
def cluster(spawn, tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory(
        dir="/tmp", ignore_cleanup_errors=True
    ) as ray_directory:  # Socket paths are short.
        environment = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",
            "RAY_TMPDIR": ray_directory,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        cluster = Cluster(spawn, tmp_path)
        yield cluster
        cluster.stop()


def test_sweep_runs_on_s3_with_a_tracking_server_and_shared_gpus(cluster, scenario, spawn, mlflow_server, tmp_path):
    cluster.add_node(cpus=2)
    cluster.add_node(cpus=2)
    s3, tracking = f"127.0.0.1:{find_free_port()}", find_free_port()
    spawn([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", s3.split(":")[1]], "s3.log")
    wait_until(lambda: is_serving(f"http://{s3}"))
    urllib.request.urlopen(urllib.request.Request(f"http://{s3}/bucket", method="PUT")).close()
    mlflow_server(tracking)
    remote = {
        "REID_WORKSPACE": f"s3://bucket/work?endpoint_override={s3}&scheme=http&region=us-east-1",
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{tracking}",
    }
    file = scenario.write_sweep(grid={"weather": ["fog", "clean"], "seed": [0, 1]}, resources={"gpu": 0.5})
    result = run_cli_subprocess("sweep", file, "--address", cluster.address, "--json", **remote)
    assert "Running 4 at a time, each on 1 CPUs and 0.5 GPUs" in result.err
    scenario.assert_matches_reference(result, trial_count=4, store=remote["MLFLOW_TRACKING_URI"])
    trials = run_cli_subprocess("status", "study", "--json", **remote).json["trials"]
    assert [trial["state"] for trial in trials] == ["finished"] * 4
    assert "Epoch 5/5" in run_cli_subprocess("logs", trials[0]["trial"], **remote).check().out

    # Four trials read the fog's test shard, and each node that needs a shard fetches it once.
    fetched = Counter(re.findall(r"GET /bucket/work/derived/(\S+\.parquet)", (tmp_path / "s3.log").read_text()))
    copies = Counter(file.name for file in tmp_path.glob("cache-node*/files/*/*.parquet"))
    assert len(fetched) == 2
    assert all(count <= 2 and count <= copies[name.rpartition("/")[2]] for name, count in fetched.items())
    assert not scenario.workspace.exists()


def test_offline_nodes_read_pretrained_weights_from_the_workspace(cluster, tmp_path, workspace):
    cluster.add_node()
    hub = tmp_path / "drivers-hub/hub/models--timm--test_resnet.r160_in1k"
    for name in ("refs", "snapshots/abc"):
        (hub / name).mkdir(parents=True)
    (hub / "refs/main").write_text("abc")
    save_file(timm.create_model("test_resnet").state_dict(), hub / "snapshots/abc/model.safetensors")
    file = write_sweep(tmp_path / "study.yaml", settings=TINY | {"pretrained": True})

    def run_offline(command):
        return run_cli_subprocess(command, file, "--address", cluster.address, "--json", HF_HOME=tmp_path / "empty")

    def check_weights():
        nodes = json.loads(run_offline("doctor").out).values()
        return [finding["ok"] for node in nodes for finding in node if finding["check"] == "weights"]

    assert check_weights() == [False] * 3
    run_cli_subprocess("fetch", file, HF_HOME=hub.parent.parent).check()
    assert check_weights() == [True] * 3
    assert len(run_offline("sweep").json["results"]) == 1


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_trial_of_a_lost_node_resumes_on_another(cluster, scenario, workspace, fault):
    cluster.add_node()
    cluster.add_node()
    command = ("sweep", scenario.write_sweep("waits", resources={}), "--address", cluster.address, "--json")
    driver = start_cli(*command)
    node = cluster.list_node_processes(scenario.wait_for_blocked_trial())
    try:
        send_signal(node, fault)
        wait_until(lambda: len(list(workspace.glob("trials/*/attempts/*"))) > 1)
        scenario.unblock_trial()
        send_signal(node, signal.SIGCONT)
        result = wait_for_cli(driver)
    finally:
        send_signal(node)
    scenario.assert_matches_reference(result)
    assert re.search(r"Retrying train/\S+: Its node left the cluster", result.err)
    assert len({history[1]["finished_at"] for history in load_attempt_histories(workspace)}) == 1


def test_sweep_starts_without_workers_and_uses_nodes_that_join(cluster, scenario, workspace, tmp_path):
    file = scenario.write_sweep("waits", grid={"seed": [0, 1]}, resources={"gpu": 1})
    driver = start_cli("sweep", file, "--address", cluster.address, "--json")
    try:
        assert "The cluster has no worker node" in driver.stderr.readline()
        cluster.add_node()
        scenario.wait_for_blocked_trial()
        (tmp_path / "broken").mkdir()
        (tmp_path / "broken/torch.py").write_text("raise ImportError('libcudnn is missing')")
        cluster.add_node(PYTHONPATH=tmp_path / "broken")
        assert any("Not using the node" in line and "libcudnn is missing" in line for line in driver.stderr)
        cluster.add_node()
        # The second trial finishes while the first is still blocked.
        wait_until(lambda: list(workspace.glob("trials/*/attempts/*/evaluations/*.json")))
    finally:
        scenario.unblock_trial()
        result = wait_for_cli(driver)
    scenario.assert_matches_reference(result, trial_count=2)
    assert "Running 2 at a time now, on 2 nodes." in result.err


def test_sweep_retries_node_faults_elsewhere_and_excludes_bad_nodes(cluster, scenario, tmp_path):
    nvidia_smi = tmp_path / "bin/nvidia-smi"
    nvidia_smi.parent.mkdir()
    nvidia_smi.write_text("#!/bin/sh\necho 'Tesla V100, 470.1'\n")
    nvidia_smi.chmod(0o755)
    cluster.add_node()
    cluster.add_node(cpus=2, BAD_NODE=1)
    cluster.add_node(PATH=f"{nvidia_smi.parent}:{os.environ['PATH']}")
    file = scenario.write_sweep(
        "cuda error on a bad node", grid={"seed": [0, 1, 2, 3]}, resources={"gpu": 0.5, "cpu": 1}
    )
    result = run_cli_subprocess("sweep", file, "--address", cluster.address, "--json")
    scenario.assert_matches_reference(result, trial_count=4)
    unusable, faulty = re.findall(r"Warning: Not using the node .*", result.err)
    assert "This machine has a Tesla V100" in unusable
    assert re.search(r"tasks in a row failed on it.*uncorrectable ECC error", faulty)


def test_sweep_retries_out_of_memory_on_a_whole_gpu(cluster, scenario):
    cluster.add_node(cpus=2)
    file = scenario.write_sweep("needs a whole gpu", resources={"gpu": 0.5})
    result = run_cli_subprocess("sweep", file, "--address", cluster.address, "--json")
    scenario.assert_matches_reference(result)
    assert len(re.findall(r"Retrying train/\S+ on a whole GPU: OutOfMemoryError", result.err)) == 1


EMBEDDED_THEN_STANDING = """
import os, sys
from reid.execution.cluster import open_ray_session

token = os.environ.pop("RAY_AUTH_TOKEN")
del os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], os.environ["RAY_AUTH_MODE"]
before = dict(os.environ)
with open_ray_session(None):
    assert os.environ["RAY_AUTH_TOKEN"] != token
from ray._private import ray_constants

changes = {name for name, value in os.environ.items() ^ before.items() if name.startswith(("RAY_", "TUNE_"))}
assert not changes - {"RAY_CLIENT_MODE"}, changes
assert ray_constants.ENABLE_RAY_CLUSTER

ray_constants.ENABLE_RAY_CLUSTER = False  # The test's cluster is on loopback too.
os.environ.update(RAY_AUTH_TOKEN=token, RAY_AUTH_MODE="token")
with open_ray_session(sys.argv[1]) as nodes:
    pass
print([node.cpu for node in nodes])
"""


def test_embedded_session_leaves_no_token_or_switch_for_a_later_cluster(cluster):
    process = subprocess.run(
        [sys.executable, "-c", EMBEDDED_THEN_STANDING, cluster.address], capture_output=True, text=True
    )
    assert (process.returncode, process.stdout) == (0, "[0]\n"), process.stderr


def test_sweep_rejects_an_unfit_cluster_before_any_trial(cluster, scenario, workspace):
    cluster.add_node()
    address = ("--address", cluster.address)
    assert (
        "has 1 CPUs and 1 GPUs"
        in run_cli_subprocess("sweep", scenario.write_sweep(resources={"cpu": 9}), *address).user_error
    )
    assert (
        "RAY_AUTH_TOKEN"
        in run_cli_subprocess("sweep", scenario.write_sweep(), *address, RAY_AUTH_TOKEN="wrong").user_error
    )
    assert (
        "No Ray cluster answers"
        in run_cli_subprocess("sweep", scenario.write_sweep(), "--address", f"127.0.0.1:{find_free_port()}").user_error
    )

    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, to hide the workspace from a node")
    cluster.add_node(prefix=["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none workspace && exec "$@"', "sh"])
    message = run_cli_subprocess("sweep", scenario.write_sweep(), *address).user_error
    assert "These nodes cannot read and write" in message
    assert message.count(f"\n  {socket.gethostname()} (") == 1
    assert not (workspace / "trials").exists()
    assert run_cli("status", "study").code == 2
