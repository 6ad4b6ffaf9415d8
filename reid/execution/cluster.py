"""Start an embedded Ray, or join a standing cluster. Ray reads its switches on import, so it is imported lazily."""

import gc
import logging
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import reid
from reid.errors import UserError, get_first_line
from reid.execution.reaper import reap_on_driver_exit
from reid.execution.resources import Node, describe_local_node
from reid.storage.hashing import generate_token
from reid.storage.nfs import refresh_directory
from reid.storage.paths import StoragePath
from reid.storage.workspace import Workspace

CONNECT_TIMEOUT_SECONDS = 10
NODE_CHECK_TIMEOUT_SECONDS = 120
NODE_PROBE_TIMEOUT_SECONDS = 2

_RAY_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",  # Otherwise Ray sends one report to say that reports are off.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DISABLE_DOCKER_CPU_WARNING": "1",
    "RAY_SCHEDULER_EVENTS": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # A new launch resumes from the workspace, never from Tune's state.
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # The executor limits pending trials itself, as nodes come and go.
}


@contextmanager
def open_ray_session(address: str | None) -> Iterator[list[Node]]:
    """Connect to the cluster at `address`, or start an embedded one, and yield its nodes.

    SIGTERM ends the session as Ctrl-C does. Afterwards the environment and Ray's cached token are as before.
    """
    with ExitStack() as stack:
        stack.enter_context(_set_environment(_RAY_SWITCHES))
        stack.enter_context(_discard_standard_output())
        options = _configure_standing_cluster(address) if address else _configure_embedded_cluster(stack)
        import ray
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        # Ray caches the token for the life of the process, and a notebook may use several clusters in turn.
        AuthenticationTokenLoader.instance().reset_cache()
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.callback(_shut_down_ray)
        earlier_processes = _list_descendants()
        try:
            ray.init(**options, log_to_driver=False, logging_level=logging.CRITICAL)
        except Exception as error:
            if not address:
                raise
            raise UserError(
                f"Could not join the Ray cluster at {address}: {get_first_line(error)} Its token goes in "
                "RAY_AUTH_TOKEN or ~/.ray/auth_token, and Ray and Python must match the cluster's versions."
            ) from None
        if not address:
            stack.enter_context(reap_on_driver_exit(_list_descendants() - earlier_processes, options["_temp_dir"]))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        yield list_live_nodes()


def get_current_node_id() -> str:
    import ray

    return ray.get_runtime_context().get_node_id()


def list_live_nodes() -> list[Node]:
    import ray

    return [
        Node(
            node["NodeID"],
            f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})",
            *(node["Resources"].get(resource, 0) for resource in ("CPU", "GPU")),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def is_node_reachable(node_id: str) -> bool:
    """Ask the node's raylet. Ray lists a killed node as alive until its health checks have failed, seconds later."""
    import ray

    for node in ray.nodes():
        if node["NodeID"] == node_id and node["Alive"]:
            with suppress(OSError):
                address = (node["NodeManagerAddress"], node["NodeManagerPort"])
                socket.create_connection(address, NODE_PROBE_TIMEOUT_SECONDS).close()
                return True
    return False


def wait_for_resources(cpu: float, gpu: float, timeout_seconds: float) -> bool:
    """Return whether a node with these resources joins in time. The pending request makes an autoscaler add one."""
    from ray.util import placement_group, remove_placement_group

    group = placement_group([{"CPU": cpu, "GPU": gpu}])
    try:
        # In short waits, because Ctrl-C cannot interrupt one.
        return any(group.wait(timeout_seconds=1) for _ in range(round(timeout_seconds)))
    finally:
        remove_placement_group(group)


def run_on_each_node(nodes: list[Node], function: Any, *arguments: Any, **options: Any) -> dict[Node, Any]:
    """Call `function(*arguments)` in a new process on each node. Return each result, or the exception instead."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1, **options)(function)
    calls = {
        node: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)).remote(*arguments)
        for node in nodes
    }
    deadline, results = time.monotonic() + NODE_CHECK_TIMEOUT_SECONDS, {}
    for node, call in calls.items():
        try:
            results[node] = ray.get(call, timeout=max(0.1, deadline - time.monotonic()))
        except ray.exceptions.RayError as error:
            results[node] = getattr(error, "cause", error)
    return results


def find_workspace_problems(workspace: Workspace, nodes: list[Node]) -> dict[Node, str]:
    """Have each node read a new file in `workspace` and write another. Return the error of each node that cannot."""
    directory = workspace.scratch_directory / generate_token()
    (directory / "probe").write_bytes(b"?")
    try:
        results = run_on_each_node(nodes, _copy_probe_file, workspace, directory)
    finally:
        directory.delete()
    return {node: str(error) for node, error in results.items() if error is not None}


def _copy_probe_file(workspace: Workspace, directory: StoragePath) -> None:
    refresh_directory(workspace)
    (directory / generate_token()).write_bytes((directory / "probe").read_bytes())


def _configure_embedded_cluster(stack: ExitStack) -> dict[str, Any]:
    """Return the options of `ray.init`. `stack` undoes the accompanying changes to this process."""
    from ray._private import ray_constants
    from ray._private.node import Node as RayNode

    private_switches = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps every port on 127.0.0.1 on Linux too.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    }
    stack.enter_context(_set_environment(private_switches))
    # This process read the first switch when it imported Ray.
    stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # Ray's API server probes cloud metadata addresses, and has no switch for that.
    stack.enter_context(mock.patch.object(RayNode, "start_api_server"))
    # Socket paths are limited to 107 bytes, of which Ray takes 68.
    directory = tempfile.mkdtemp(prefix="reid-ray-", dir=None if len(tempfile.gettempdir()) < 20 else "/tmp")
    stack.callback(shutil.rmtree, directory, ignore_errors=True)
    node = describe_local_node()
    return {
        "address": "local",
        "include_dashboard": False,
        "num_cpus": node.cpu,
        "num_gpus": node.gpu,
        "object_store_memory": 2**27,
        "_temp_dir": directory,
    }


def _configure_standing_cluster(address: str) -> dict[str, Any]:
    if address != "auto":
        host, _, port = address.rpartition(":")
        if "://" in address or not (host and port.isdigit()):
            raise UserError(
                f"--address takes 'auto' or the head's HOST:PORT, not '{address}'. Run on a cluster's node."
            )
        try:  # Ray itself would retry for minutes.
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_SECONDS).close()
        except (OSError, OverflowError) as error:
            raise UserError(f"No Ray cluster answers at {address}: {error}.") from None
    # Every node runs the driver's copy of the package.
    return {"address": address, "runtime_env": {"py_modules": [str(Path(reid.__file__).parent)]}}


def _shut_down_ray() -> None:
    """Ray aborts the process if an object reference is freed during shutdown, and Tune leaves some in cycles."""
    import ray

    gc.collect()
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        ray.shutdown()


def _list_descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


@contextmanager
def _set_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Unlike `mock.patch.dict`, this restores only `variables`, and never empties the environment of other threads."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - previous.keys():
            os.environ.pop(name, None)
        os.environ.update(previous)


@contextmanager
def _discard_standard_output() -> Iterator[None]:
    """Ray prints banners there, from Python and from C++, but standard output is reserved for results."""
    sys.stdout.flush()
    original = os.dup(1)
    try:
        with open(os.devnull, "w") as sink, redirect_stdout(sink):
            os.dup2(sink.fileno(), 1)
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)
