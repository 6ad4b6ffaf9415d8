"""Faults on embedded Ray. Those that need several nodes are in test_cluster.py."""

import contextlib
import json
import re
import signal
import subprocess

import psutil
import pytest

from tests.helpers import (
    COMMAND,
    format_set_options,
    run_cli,
    run_cli_subprocess,
    snapshot_directory,
    start_cli,
    wait_for_cli,
    wait_until,
)
from tests.sweep.conftest import (
    FAULTY,
    find_free_port,
    get_trial_runs,
    list_process_tree,
    load_attempt_histories,
    prepend_python_path,
    send_signal,
)

pytestmark = pytest.mark.slow


def assert_resumed(workspace):
    """Every attempt continued from a checkpoint, so all of them share one first epoch."""
    histories = load_attempt_histories(workspace)
    assert len(histories) > 1
    assert len({history[0]["finished_at"] for history in histories}) == 1


def test_sweep_finishes_a_trial_that_crashes_in_every_epoch(scenario, workspace):
    result = run_cli_subprocess("sweep", scenario.write_sweep("killed in every epoch"), "--json")
    scenario.assert_matches_reference(result)
    assert_resumed(workspace)
    assert len(load_attempt_histories(workspace)) == 5
    assert len(re.findall(r"Retrying train/\S+ in eager mode: The worker process exited", result.err)) == 1
    assert not list(workspace.glob("trials/*/attempts/*/epoch-*"))


def test_sweep_survives_crashes_during_writes(scenario, tmp_path):
    kinds = ["fog-ground", "epoch-0003", "model.safetensors", "trained.json", "evaluations"]
    (tmp_path / "crashes").mkdir()
    environment = {
        "PYTHONPATH": prepend_python_path("crashing_writer"),
        "CRASH_DIRECTORY": tmp_path / "crashes",
        "CRASH_WRITING": " ".join(kinds),
    }
    file = scenario.write_sweep(grid={"weather": "fog"})
    scenario.assert_matches_reference(run_cli_subprocess("sweep", file, "--json", **environment))
    assert sorted(entry.name for entry in (tmp_path / "crashes").iterdir()) == sorted(kinds)


def test_sweep_retries_a_stalled_trial_and_logs_where_it_hung(scenario):
    file = scenario.write_sweep("hangs", resources={"cpu": 1, "stall_minutes": 0.4})
    scenario.assert_matches_reference(run_cli_subprocess("sweep", file, "--json"))
    assert re.search(r'(?s)Timeout.*faulty.py", line \d+ in before_step', run_cli("logs", "faulty").check().out)


def is_running(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda item: item.name)
def test_sweep_leaves_no_process_when_stopped_and_resumes(scenario, workspace, stop_signal):
    file = scenario.write_sweep("waits")
    driver = start_cli("sweep", file)
    scenario.wait_for_blocked_trial()
    (trial,) = run_cli("status", "study", "--json").json["trials"]
    assert (trial["state"], trial["epoch"], trial["epochs"]) == ("running", 2, 5)
    assert min(trial["images_per_second"], trial["seconds_left"]) > 0
    assert "Epoch 2/5" in run_cli("logs", trial["trial"]).check().out
    assert "already running" in run_cli("sweep", file).user_error

    def is_logged_to_mlflow():
        with contextlib.suppress(Exception):
            return get_trial_runs(workspace, "study")[1][0].data.tags["reid.epochs"] == "2"

    wait_until(is_logged_to_mlflow)
    processes = list_process_tree(driver.pid)
    try:
        driver.send_signal(stop_signal)
        wait_until(lambda: not any(map(is_running, processes)), timeout=25)
    finally:
        send_signal(processes)
    stopped = wait_for_cli(driver)
    # The worker logged this while the sweep ran, since the trial never ended.
    assert stopped.err.count("Warning: A warning from the worker.") == 1
    if stop_signal != signal.SIGKILL:
        assert (stopped.code, stopped.err.splitlines()[-1]) == (130, "Stopped. Run the same command to continue.")
        assert get_trial_runs(workspace, "study")[1][0].info.status == "KILLED"
        assert run_cli("status", "study", "--json").json["trials"][0]["state"] == "stopped"
    resumed = run_cli_subprocess("sweep", file, "--json")
    scenario.assert_matches_reference(resumed)
    assert resumed.err.count("A warning from the worker.") == 1  # It is logged at every step of an epoch.
    assert_resumed(workspace)


def test_frozen_attempt_that_resumes_after_its_replacement_changes_nothing(scenario, workspace):
    options = (
        "--dataset",
        "synthetic",
        "--method",
        FAULTY,
        "--json",
        *format_set_options(scenario.build_settings("waits")),
    )
    frozen = start_cli("train", *options, OMP_NUM_THREADS=1)
    scenario.wait_for_blocked_trial().suspend()
    try:
        replacement = run_cli_subprocess("sweep", scenario.write_sweep("waits"), "--json")
        (marker,) = workspace.glob("trials/*/trained.json")
        published = (
            marker.read_bytes(),
            snapshot_directory(marker.parent / "attempts" / json.loads(marker.read_text())["attempt"]),
        )
    finally:
        scenario.unblock_trial()
        frozen.send_signal(signal.SIGCONT)
    assert wait_for_cli(frozen).json["results"] == replacement.json["results"]
    assert published == (
        marker.read_bytes(),
        snapshot_directory(marker.parent / "attempts" / json.loads(published[0])["attempt"]),
    )
    assert len(list(workspace.glob("trials/*/attempts/*/*.safetensors"))) == 1
    scenario.assert_matches_reference(run_cli_subprocess("sweep", scenario.write_sweep("waits"), "--json"))


def test_concurrent_sweeps_share_one_trial(scenario, workspace):
    drivers = [
        start_cli("sweep", scenario.write_sweep("waits", name, {"weather": "fog"}), "--json") for name in ("one", "two")
    ]
    scenario.wait_for_blocked_trial()
    wait_until(lambda: len(list(workspace.glob("trials/*/attempts/*"))) > 1)
    scenario.unblock_trial()
    for driver in drivers:
        scenario.assert_matches_reference(wait_for_cli(driver))
    assert len(list(workspace.glob("trials/*"))) == 1


def test_sweep_continues_while_the_tracking_server_is_down(scenario, mlflow_server):
    port = find_free_port()
    uri, server = f"http://127.0.0.1:{port}", mlflow_server(port)
    driver = start_cli(
        "sweep", scenario.write_sweep("waits"), "--json", MLFLOW_TRACKING_URI=uri.replace("//", "//user:secret@")
    )
    scenario.wait_for_blocked_trial()

    def has_run():
        with contextlib.suppress(AttributeError):
            return get_trial_runs(uri, "study")[1]

    wait_until(has_run)
    send_signal(list_process_tree(server.pid))
    scenario.unblock_trial()
    result = wait_for_cli(driver)
    assert (result.code, result.err.count("Warning: MLflow")) == (0, 1)
    assert "secret" not in result.err

    mlflow_server(port)
    scenario.assert_matches_reference(
        run_cli_subprocess("sweep", scenario.write_sweep("waits"), "--json", MLFLOW_TRACKING_URI=uri), store=uri
    )


def test_sweep_isolates_failing_trials_and_retries_only_crashes(scenario):
    def create_variant(name, **settings):
        return {"name": name, "method": FAULTY, "set": settings}

    faults = {"bug": "raises", "memory": "out of memory", "crash": "always killed"}
    methods = [
        create_variant("good"),
        create_variant("diverges", lr=1e30),
        *(create_variant(name, fault=fault) for name, fault in faults.items()),
        create_variant("exit", fault="exits"),
    ]
    result = run_cli_subprocess("sweep", scenario.write_sweep(grid={"method": methods}), "--json")
    assert result.code == 1
    summary = json.loads(result.out)
    assert [(row["method"], row["mAP"]) for row in summary["results"]] == [
        ("good", scenario.reference_run("clean", 0)[0])
    ]
    assert [len(list(scenario.signals.glob(f"{fault} *"))) for fault in faults.values()] == [1, 1, 3]

    status = {trial["method"]: trial for trial in run_cli("status", "study", "--json").json["trials"]}
    causes = {
        "diverges": r"became (nan|inf) at step \d+, in epoch 1",
        "bug": r"ValueError: a bug in the method \(at step \d+, in epoch 3; faulty.py, line \d+\)",
        "memory": r"allocate.*at step \d+, in epoch 3",
        "crash": r"3 attempts in a row failed without progress. The worker process exited",
        "exit": r"called sys.exit\(0\)",
    }
    for name, cause in causes.items():
        assert status[name]["state"] == "failed"
        assert re.search(cause, status[name]["failure"])
        assert re.search(f"{status[name]['trial']} failed: .*{cause}", result.err)
    assert re.search(r"(?s)Epoch 2/5.*about to raise.*Traceback", run_cli("logs", status["bug"]["trial"]).check().out)
    assert sorted(run.info.status for run in get_trial_runs(scenario.workspace, "study")[1]) == ["FAILED"] * 5 + [
        "FINISHED"
    ]


def test_sweep_recovers_from_a_damaged_shard_and_checkpoint(scenario, workspace):
    file = scenario.write_sweep("waits", grid={"weather": "fog"})
    driver = start_cli("sweep", file)
    scenario.wait_for_blocked_trial()
    driver.terminate()
    wait_for_cli(driver)
    for damaged in [max(workspace.glob("trials/*/attempts/*/epoch-*")), *workspace.glob("derived/*/*")]:
        content = bytearray(damaged.read_bytes())
        content[900] ^= 1
        damaged.write_bytes(content)
    result = run_cli_subprocess("sweep", file)
    assert result.code == 1
    assert re.search(r"The shard \S+/derived/\S+ is missing or damaged.*delete it", result.err)
    for shard in workspace.glob("derived/*/*"):
        shard.unlink()
    scenario.assert_matches_reference(run_cli_subprocess("sweep", file, "--json"))


def test_sweep_reports_a_full_disk_and_loses_nothing(scenario, workspace, tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    (tmp_path / "small").mkdir()
    script = (
        'mount -t tmpfs -o size=4m none small && "$@" --workspace small; code=$?; cp -r small workspace; exit $code'
    )
    process = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *COMMAND, "sweep", scenario.write_sweep()],
        capture_output=True,
        text=True,
    )
    assert process.returncode in (1, 2)
    assert "No space left on device" in process.stderr
    assert "Traceback" not in process.stderr
    assert not list(workspace.glob("trials/*/trained.json"))
    scenario.assert_matches_reference(run_cli_subprocess("sweep", scenario.write_sweep(), "--json"))
