"""The parts of `make test-gpu`. Each writes PART.log and PART.json to the output directory as it runs.

Without a GPU, `--small` rehearses the sweeps at a tiny size.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path
from statistics import mean, median, stdev

import numpy as np
import psutil
import torch
from scipy.stats import ttest_ind

from reid.benchmarks.fixture import BenchmarkFixture
from reid.benchmarks.training import open_training_set, time_reference_training
from reid.ingest.synthetic import open_dataset
from reid.methods.registry import MethodCode
from reid.runtime.device import Device
from reid.storage.workspace import open_workspace
from reid.training.forward_backward import MIN_IMAGES_TO_COMPILE

PAPER_METHODS = ("adasp", "clipreid_rn50", "clipreid_vit", "msinet")
ACCURACY_METHODS = ("adasp", "msinet")
MIN_SPEEDUP = 2
# Random weights and ground-plane depth need no download, and do not change the cost of a step.
OFFLINE_SETTINGS = {"pretrained": False, "depth": "ground"}
SMALL_SETTINGS = {"image_size": 32, "batch_identities": 16, "batch_instances": 2}


class AcceptanceRun:
    def __init__(self, options, part):
        self.options, self.part, self.results, self.processes = options, part, {}, []
        self.log = (options.output / f"{part}.log").open("w", buffering=1)
        self.settings = OFFLINE_SETTINGS | (SMALL_SETTINGS if options.small else {})

    def record(self, key, value):
        self.results[key] = value
        print(f"{self.part}: {key}: {json.dumps(value)}", flush=True)
        (self.options.output / f"{self.part}.json").write_text(json.dumps(self.results, indent=1))

    def start_module(self, *arguments):
        command = [sys.executable, "-m", *map(str, arguments)]
        self.processes.append(subprocess.Popen(command, stdout=self.log, stderr=self.log))
        return self.processes[-1]

    def close(self):
        for process in self.processes:
            process.terminate()
            process.wait()

    def wait_for(self, *processes):
        exit_codes = [process.wait() for process in processes]
        assert not any(exit_codes), f"A command failed. See {self.log.name}."

    def create_workspace(self, directory):
        workspace = Path(directory, "workspace")
        name = "images" if self.options.source else "synthetic"
        if self.options.source:
            arguments = ("data", "import", self.options.source, "--name", name, "--workspace", workspace)
            self.wait_for(self.start_module("reid", *arguments))
        return workspace, open_dataset(open_workspace(workspace), name)

    def start_sweep(self, workspace, dataset, variants, seeds, weather, resources):
        grid = {"dataset": [dataset.label], "method": variants, "weather": [weather], "seed": seeds}
        file = workspace.with_name("acceptance.yaml")
        file.write_text(json.dumps({"grid": grid, "set": self.settings, "resources": resources}))
        return self.start_module("reid", "sweep", file, "--workspace", workspace)

    def create_variant(self, dataset, name, image_count, **settings):
        """Return a variant of the method `name` whose last stage trains on at least `image_count` images."""
        recipe = {key: value for key, value in (self.settings | settings).items() if key != "depth"}
        fixture = BenchmarkFixture(Path(), Device.select("cpu"), True, recipe, dataset)
        with torch.device("meta"):
            method = fixture.build_method(MethodCode(name))
        batches = method.sampler()(open_training_set(method, "clean", fixture).labels, np.random.default_rng(0))
        settings["epochs"] = math.ceil(1.03 * image_count / sum(map(len, batches)))
        if "prompt_epochs" in type(method.settings).model_fields:
            settings["prompt_epochs"] = 1 if self.options.small else 10
        return {"name": name, "method": name, "set": settings}


def run_tests(run, _directory):
    run.wait_for(run.start_module("pytest", "-m", "gpu", "-q", "-rfE", "--tb=short", "-n", run.options.test_workers))


def warm_compile_cache(run, directory):
    """Compile the sweep's steps in parallel. In the sweep, they would compile one after another."""
    workspace, dataset = run.create_workspace(directory)
    started_at, processes = time.monotonic(), []
    for name in PAPER_METHODS:
        variant = run.create_variant(dataset, name, 1)
        settings = run.settings | variant["set"] | {"resources.compile": True}
        settings |= {"prompt_epochs": 0} if "prompt_epochs" in settings else {}
        options = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        command = ("train", "--scratch", "--dataset", dataset.label, "--method", name, "--workspace", workspace)
        processes.append(run.start_module("reid", *command, *options))
        if not torch.cuda.is_available() or torch.cuda.mem_get_info()[1] < 48 * 2**30:
            processes[-1].wait()
    run.wait_for(*processes)
    run.record("seconds", round(time.monotonic() - started_at))


def run_sweep(run, directory):
    """Train the paper's methods in rain, just long enough that default settings compile them, and kill one trial."""
    workspace, dataset = run.create_workspace(directory)
    image_count = 60 if run.options.small else MIN_IMAGES_TO_COMPILE
    variants = [run.create_variant(dataset, name, image_count) for name in PAPER_METHODS]
    # The retry after a crash is eager, so the killed trial is an extra one.
    variants.append(run.create_variant(dataset, "baseline", 60 if run.options.small else 20_000))
    variants[-1]["set"]["epochs"] += 2  # There is no checkpoint after the last epoch.
    resources = {"compile": True} if run.options.compile else {}
    started_at, gpu_samples, killed_pid = time.monotonic(), [], None
    driver = run.start_sweep(workspace, dataset, variants, [0], "rain", resources)
    while driver.poll() is None:
        time.sleep(0.25)
        if torch.cuda.is_available():
            gpu_samples.append((torch.cuda.utilization(), torch.cuda.device_memory_used()))
        if killed_pid is None and any(workspace.glob("trials/*-baseline-*/attempts/*/epoch-*.safetensors")):
            killed_pid = kill_busiest_worker(driver)
        for trial in load_trials(workspace):
            if trial["method"] not in run.results:
                run.record(trial["method"], summarize_trial(trial))
    run.record("seconds", round(time.monotonic() - started_at))
    if gpu_samples:
        run.record("gpu_busy_percent", round(mean(busy for busy, _ in gpu_samples), 1))
        run.record("gpu_peak_gib", round(max(used for _, used in gpu_samples) / 2**30, 1))
    run.wait_for(driver)
    trials = {trial["method"]: summarize_trial(trial) for trial in load_trials(workspace)}
    assert killed_pid and (trials["baseline"]["attempts"], trials["baseline"]["execution"]) == (2, "eager")
    assert trials["baseline"]["epochs_before_last_attempt"] > 0, "The killed trial did not resume from its checkpoint."
    assert count_finished_mlflow_runs(workspace) == len(variants)
    if torch.cuda.is_available() or run.options.compile:
        assert all(trials[name]["execution"].startswith("compiled") for name in PAPER_METHODS)

    speedups = {}
    for name in PAPER_METHODS:
        recipe = {key: value for key, value in run.settings.items() if key != "depth"}
        fixture = BenchmarkFixture(Path(directory), Device.select("auto"), True, recipe, dataset)
        reference_rate = time_reference_training(fixture, MethodCode(name))
        speedups[name] = round(trials[name]["images_per_second"] / reference_rate, 2)
        run.record(f"{name} reference", {"images_per_second": round(reference_rate), "speedup": speedups[name]})
    assert run.options.small or min(speedups.values()) >= MIN_SPEEDUP, speedups


def kill_busiest_worker(driver):
    workers = []
    for process in psutil.Process(driver.pid).children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith("ray::"):
                workers.append((process.cpu_times().user, process))
    _, worker = max(workers, key=lambda pair: pair[0])
    worker.kill()
    return worker.pid


def load_trials(workspace):
    """Yield the record, the completion record and the attempts of each trial that has been scored."""
    for file in sorted(workspace.glob("trials/*/trained.json")):
        if results := sorted(file.parent.glob("attempts/*/evaluations/*.json")):
            attempts = [json.loads(path.read_text()) for path in file.parent.glob("attempts/*/progress.json")]
            scores = {"mAP": json.loads(results[0].read_text())["scores"]["mAP"], "attempts": attempts}
            yield json.loads(file.with_name("trial.json").read_text()) | json.loads(file.read_text()) | scores


def summarize_trial(trial):
    epochs = [epoch for epoch in trial["history"] if epoch["stage"] == "train"]
    steady = epochs[len(epochs) // 2 :]  # Past compilation and AdaSP's frozen phase.
    steady_seconds = steady[-1]["finished_at"] - steady[0]["finished_at"] + steady[0]["seconds"]
    # Scoring is an attempt of its own, which starts after the last epoch.
    start_times = [attempt["started_at"] for attempt in trial["attempts"]]
    start_times = [started_at for started_at in start_times if started_at < epochs[-1]["finished_at"]]
    last_start = max(start_times)
    return {
        "images_per_second": round(sum(epoch["images"] for epoch in steady) / steady_seconds),  # With checkpoints.
        "median_epoch_images_per_second": round(median(epoch["images"] / epoch["seconds"] for epoch in steady)),
        "slowest_epoch_seconds": round(max(epoch["seconds"] for epoch in epochs), 1),
        "seconds_since_last_start": round(epochs[-1]["finished_at"] - last_start),
        "epochs_before_last_attempt": sum(epoch["finished_at"] < last_start for epoch in epochs),
        "attempts": len(start_times),
        "mAP": round(trial["mAP"], 1),
        **{key: epochs[-1].get(key) for key in ("execution", "fallback", "system")},
    }


def count_finished_mlflow_runs(workspace):
    from tests.helpers import get_mlflow_runs

    _, runs = get_mlflow_runs(workspace, "acceptance")
    return sum(run.info.status == "FINISHED" and "mAP" in run.data.metrics for run in runs)


def compare_accuracy(run, directory):
    """Train three seeds on the path that long trials take by default, and in eager float32."""
    paths = {"default": {"compile": not run.options.small}, "float32": {"precision": "float32", "eager": True}}
    shares_gpu = torch.cuda.is_available() and torch.cuda.mem_get_info()[1] >= 48 * 2**30
    image_count, image_size = (120, 32) if run.options.small else (48_000, 128)
    drivers, workspaces = [], {}
    for path, resources in paths.items():
        workspaces[path], dataset = run.create_workspace(Path(directory, path))
        variants = [run.create_variant(dataset, name, image_count, image_size=image_size) for name in ACCURACY_METHODS]
        resources |= {"gpu": 0.33, "cpu": 2} if shares_gpu else {}
        drivers.append(run.start_sweep(workspaces[path], dataset, variants, [0, 1, 2], "clean", resources))
        if not shares_gpu:
            drivers[-1].wait()
    run.wait_for(*drivers)
    scores, executions = defaultdict(list), defaultdict(set)
    for path, workspace in workspaces.items():
        for trial in load_trials(workspace):
            scores[trial["method"], path].append(trial["mAP"])
            executions[trial["method"], path].add(trial["history"][-1]["execution"])
    for (name, path), values in scores.items():
        summary = {"mAP": mean(values), "stdev": stdev(values), "seeds": values}
        run.record(f"{name} {path}", summary | {"execution": sorted(executions[name, path])})
    p_values = {
        name: ttest_ind(scores[name, "default"], scores[name, "float32"], equal_var=False).pvalue
        for name in ACCURACY_METHODS
    }
    run.record("welch_p_values", p_values)
    assert min(p_values.values()) >= 0.05 / len(p_values), "The two paths differ by more than the seeds' noise."
    assert run.options.small or all(executions[name, "default"] == {"compiled+graph"} for name in ACCURACY_METHODS)


def run_bench(*parts, methods=()):
    def run_parts(run, _directory):
        options = [*(f"--part={part}" for part in parts), *(f"--method={name}" for name in methods)]
        run.wait_for(run.start_module("reid", "bench", *options))

    return run_parts


PARTS = {
    "tests": run_tests,
    "compile": warm_compile_cache,
    "sweep": run_sweep,
    "accuracy": compare_accuracy,
    "bench": run_bench("scoring", "weather", "embedding", "depth", "memory"),
    "training": run_bench("training", "prompts", methods=PAPER_METHODS),
    "rewrites": run_bench("rewrites", methods=PAPER_METHODS),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), help="Default: all, in this order.")
    parser.add_argument("--source", type=Path, help="Anything that `reid data import` reads. Default: synthetic.")
    parser.add_argument("--output", type=Path, default=Path("gpu-results"))
    parser.add_argument("--small", action="store_true", help="Rehearse at a tiny size, also without a GPU.")
    parser.add_argument("--compile", action="store_true", help="Set resources.compile in the sweep.")
    parser.add_argument("--test-workers", type=int, default=0, help="Processes for the part `tests`.")
    options = parser.parse_args()
    if not (options.small or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU. Add --small to rehearse on the CPU.")
    options.output.mkdir(parents=True, exist_ok=True)
    failed_parts = []
    for part in options.parts or PARTS:
        run = AcceptanceRun(options, part)
        try:
            with tempfile.TemporaryDirectory() as directory, closing(run):
                PARTS[part](run, directory)
            run.record("passed", True)
        except AssertionError as error:
            run.record("failed", str(error))
            failed_parts.append(part)
    sys.exit(f"Failed: {', '.join(failed_parts)}" if failed_parts else 0)


if __name__ == "__main__":
    main()
