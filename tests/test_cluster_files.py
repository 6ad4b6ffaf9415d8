"""The files in cluster/. Ray's launcher and Slurm's commands are replaced by recorders, so nothing is contacted."""

import json
import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import distribution
from unittest import mock

import jsonschema
import pytest
import yaml

from tests.helpers import ROOT

CLUSTER_DIRECTORY = ROOT / "cluster"
LAUNCHER = yaml.safe_load((CLUSTER_DIRECTORY / "launcher.yaml").read_text())
DOCKERFILE = (CLUSTER_DIRECTORY / "Dockerfile").read_text().replace("\\\n", " ")
IMAGE_ENVIRONMENT = shlex.split(" ".join(re.findall("^ENV (.*)", DOCKERFILE, re.MULTILINE)))


def record_docker_run(is_head):
    """Return the arguments of the `docker run` that Ray's command runner sends to a new node."""
    from ray.autoscaler._private import command_runner
    from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH

    commands = []
    outputs = {
        "command -v docker": "/usr/bin/docker",
        ".Config.Env": json.dumps(IMAGE_ENVIRONMENT),
        ".Runtimes": "nvidia-container-runtime",
        "/proc/meminfo": "MemAvailable: 32000000 kB",
    }

    def record(command, **options):
        commands.append(command)
        return next((output for pattern, output in outputs.items() if pattern in command), "").encode()

    ssh_runner = mock.Mock(run=record, ssh_user=LAUNCHER["auth"]["ssh_user"], cluster_name=LAUNCHER["cluster_name"])
    with mock.patch.object(command_runner, "SSHCommandRunner", return_value=ssh_runner):
        runner = command_runner.DockerCommandRunner(LAUNCHER["docker"])
    runner.run_init(as_head=is_head, file_mounts={AUTH_TOKEN_REMOTE_PATH: "token"}, sync_run_yet=True)
    (command,) = [command for command in commands if command.startswith("docker run")]
    return shlex.split(command)


def test_launcher_matches_ray_schema_and_enables_authentication():
    schema = json.loads(distribution("ray").locate_file("ray/autoscaler/ray-schema.json").read_text())
    jsonschema.validate(LAUNCHER, schema)
    assert LAUNCHER["auth_mode"] == "token"


@pytest.mark.parametrize("is_head", [True, False])
def test_launcher_mounts_token_in_home_of_image_user(is_head):
    arguments = record_docker_run(is_head)
    user = re.search(r"useradd .*?--uid 1000 (\w+)", DOCKERFILE)[1]
    assert arguments[arguments.index("-v") + 1].endswith(f":/home/{user}/.ray/auth_token")


def test_launcher_exposes_gpus_to_workers():
    assert {"--runtime=nvidia", "NVIDIA_VISIBLE_DEVICES=all"} <= set(record_docker_run(is_head=False))


def test_head_policy_allows_launching_workers_with_their_role():
    statements = json.loads((CLUSTER_DIRECTORY / "head-policy.json").read_text())["Statement"]
    worker_role = LAUNCHER["available_node_types"]["gpu"]["node_config"]["IamInstanceProfile"]["Name"]
    (pass_role,) = [statement for statement in statements if statement["Action"] == "iam:PassRole"]
    assert pass_role["Resource"].endswith(f":role/{worker_role}")
    assert any("ec2:RunInstances" in statement["Action"] for statement in statements)


def test_ray_job_enables_authentication_and_uses_pinned_ray():
    cluster = yaml.safe_load((CLUSTER_DIRECTORY / "rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()


# Node a has 4 GPUs and runs the batch script, b has 1, and c has none.
FAKE_COMMANDS = {
    "sinfo": "echo 127.0.0.1; echo 127.0.0.1",
    "srun": """
        while [[ $1 == --* ]]; do [[ $1 == --output=/dev/null ]] && exec &>/dev/null; shift; done
        SLURMD_NODENAME=a SLURM_GPUS_ON_NODE=4 "$@" & SLURMD_NODENAME=b SLURM_GPUS_ON_NODE=1 "$@" &
        SLURMD_NODENAME=c "$@" & wait; sleep 0.5""",
    "ray": """
        [[ $1 == health-check ]] && exit
        [[ $STARTUP_ERROR ]] && { echo "$STARTUP_ERROR" >&2; exit 1; }
        echo "$RAY_AUTH_MODE $*" >"node-$SLURMD_NODENAME" """,
    "python": f"""
        [[ $2 == "import ray"* ]] || exec {shlex.quote(sys.executable)} "$@"
        sleep 0.2; [[ -s node-a && -s node-b && -s node-c ]]""",
    "reid": 'echo "$@" >driver; exit 7',
}


def run_slurm_script(directory, **environment):
    (directory / "bin").mkdir()
    for name, script in FAKE_COMMANDS.items():
        (directory / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (directory / "bin" / name).chmod(0o755)
    slurm = {"JOB_ID": "1", "JOB_NUM_NODES": "3", "CPUS_PER_TASK": "16", "GPUS_ON_NODE": "4"}
    environment |= {f"SLURM_{name}": value for name, value in slurm.items()}
    environment |= {"SLURMD_NODENAME": "a", "PATH": f"{directory / 'bin'}:{os.environ['PATH']}"}
    command = ["bash", CLUSTER_DIRECTORY / "slurm.sbatch", "study.yaml"]
    return subprocess.run(command, env=environment, cwd=directory, capture_output=True, text=True)


def test_slurm_script_counts_gpus_per_node(tmp_path):
    assert run_slurm_script(tmp_path).returncode == 7
    address = re.fullmatch(r"sweep study.yaml --address (127.0.0.1:\d+)\n", (tmp_path / "driver").read_text())[1]
    expected = {"a": {"--head", "--num-gpus=4"}, "b": {f"--address={address}", "--num-gpus=1"}, "c": {"--num-gpus=0"}}
    for node, arguments in expected.items():
        assert {"token", "start", *arguments} <= set((tmp_path / f"node-{node}").read_text().split())


def test_slurm_script_shows_ray_startup_error(tmp_path):
    process = run_slurm_script(tmp_path, STARTUP_ERROR="Address already in use")
    assert (process.returncode, (tmp_path / "driver").exists()) == (1, False)
    assert "Address already in use" in process.stderr
    assert "Ray did not start on all 3 nodes" in process.stderr
