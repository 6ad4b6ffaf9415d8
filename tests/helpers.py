"""Test inputs, and helpers that run the CLI."""

import contextlib
import csv
import io
import json
import os
import subprocess
import sys
import time
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import yaml
from PIL import Image

from reid.cli import main

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "reference"
COMMAND = [sys.executable, "-m", "reid"]

DATA = {"synthetic_identities": 8, "synthetic_test_identities": 6, "synthetic_images": 4, "depth": "ground"}
RECIPE = {"pretrained": False, "image_size": 32, "epochs": 2, "batch_identities": 4, "batch_instances": 2}
PARSER = {"parser_width": 4, "parser_size": 32, "parser_epochs": 40, "parser_lr": 0.01}
TINY = DATA | RECIPE | {"backbone": "test_resnet"}


def create_image(key, size=(24, 20)):
    """Return a smooth random image, seeded by `key`."""
    coarse = np.random.default_rng(zlib.crc32(str(key).encode())).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def save_image(file, key=None, size=(24, 20)):
    file.parent.mkdir(parents=True, exist_ok=True)
    create_image(file.name if key is None else key, size).save(file)
    return file


def write_csv(file, rows):
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return file


def create_two_camera_rows(directory, train=6, test=3, prefix="car"):
    """Return CSV rows for `train + test` identities, one per camera, and save the images under `directory`."""
    rows = []
    for vehicle in range(train + test):
        for camera, role in (("north", "query"), ("south", "gallery")):
            path = f"images/{prefix}{vehicle}_{camera}.jpg"
            save_image(directory / path)
            split = "train" if vehicle < train else role
            rows.append({"path": path, "identity": f"{prefix}{vehicle}", "camera": camera, "split": split})
    return rows


def write_sweep(file, grid=None, settings=None, **sections):
    grid = {"dataset": ["synthetic"], "method": ["baseline"]} | (grid or {})
    shared = {key: value for key, value in (TINY if settings is None else settings).items() if key not in grid}
    file.write_text(yaml.safe_dump({"grid": grid, "set": shared, "resources": {"cpu": 1}} | sections, sort_keys=False))
    return file


def format_set_options(values):
    return [part for key, value in values.items() for part in ("--set", f"{key}={json.dumps(value)}")]


@dataclass
class CommandResult:
    code: int
    out: str
    err: str

    def check(self):
        """Assert that the exit code is 0, and return this result."""
        assert self.code == 0, self.err
        return self

    @property
    def json(self):
        return json.loads(self.check().out)

    @property
    def user_error(self):
        """Standard error of a command that must have rejected its input: exit code 2 and no traceback."""
        assert self.code == 2, (self.code, self.out, self.err)
        assert "Traceback" not in self.err
        return self.err


def run_cli(*arguments):
    """Run a command in this process."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["reid", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit_request:
            code = exit_request.code or 0
    return CommandResult(code, out.getvalue(), err.getvalue())


def run_sweep_in_process(file, workspace, only=lambda task: True):
    """Run the trials of the sweep `file` for which `only(task)` is true, without starting Ray."""
    from reid.runtime.device import Device
    from reid.storage.workspace import Workspace
    from reid.sweep.config import Sweep
    from reid.sweep.local_run import run_plan_locally
    from reid.sweep.planner import SweepPlan
    from reid.trial.data_config import DatasetCache

    plan = SweepPlan.from_sweep(Sweep.read(str(file), {}), DatasetCache(Workspace.from_uri(workspace)))
    plan.build_record().save_to_workspace(Workspace.from_uri(workspace))
    selected = {trial_id: task for trial_id, task in plan.trials.items() if only(task)}
    run_plan_locally(replace(plan, trials=selected), Device.select("cpu"))
    return plan


def start_cli(*arguments, **environment):
    """Start a command in a subprocess, which any command that starts Ray requires. `None` unsets a variable."""
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        env={key: str(value) for key, value in (os.environ | environment).items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_cli(process, timeout=400):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return CommandResult(process.returncode, out, err)


def run_cli_subprocess(*arguments, **environment):
    return wait_for_cli(start_cli(*arguments, **environment))


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
        time.sleep(0.05)
    return result


def snapshot_directory(directory):
    if not directory.exists():
        return None
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def get_mlflow_runs(store, experiment):
    """Return `(client, active trial runs of experiment)`. `store` is a workspace directory or a server URI."""
    import reid.tracking  # noqa: F401  (disables MLflow telemetry)

    client = __import__("mlflow").MlflowClient(store if isinstance(store, str) else f"sqlite:///{store}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return client, [run for run in runs if "reid.trial" in run.data.tags]
