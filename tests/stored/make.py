"""Write the test workspace of a new format: python -m tests.stored.make DIRECTORY. Never regenerate a released one."""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from reid.runtime.device import Device
from reid.sweep.local_run import run_plan_locally
from tests.helpers import create_two_camera_rows, run_cli, run_sweep_in_process, write_csv

STORED_DIRECTORY = Path(__file__).parent


def create_workspace(workspace):
    with tempfile.TemporaryDirectory() as images:
        labels = write_csv(Path(images, "cars.csv"), create_two_camera_rows(Path(images)))
        run_cli("data", "import", labels, "--name", "cars", "--workspace", workspace).check()
    plan = run_sweep_in_process(
        STORED_DIRECTORY / "study.yaml", workspace, lambda task: task.trial.config.code.name == "baseline"
    )
    (unfinished,) = [task for task in plan.trials.values() if task.get_pending_evaluations()]
    run_plan_locally(replace(plan, trials={unfinished.trial.id: replace(unfinished, pause_at=1)}), Device.select("cpu"))
    shutil.rmtree(unfinished.trial.store.root.get_local_path() / "paused")


if __name__ == "__main__":
    create_workspace(Path(sys.argv[1]))
