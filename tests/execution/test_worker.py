"""`Worker` in this process. tests/sweep runs it inside Ray."""

import errno
import gc
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from reid.errors import UserError
from reid.execution import worker as worker_module
from reid.execution.failures import classify_exception
from reid.execution.resources import ResourceConfig
from reid.execution.task_queue import Attempt
from reid.execution.worker import Worker, WorkerConfig
from reid.runtime.task import FailureKind, Task
from reid.sweep.local_trial import LocalTrial
from reid.utils.logging import get_logger
from reid.utils.worker_context import get_worker_context
from tests.helpers import TINY


@dataclass(frozen=True, eq=False)
class FunctionTask(Task):
    function: Callable
    log_file: object = None
    user_code_version: str | None = None
    key = "function"

    def is_complete(self):
        return False

    def run(self, device, attempt_id):
        self.function(device)

    def get_log_file(self, attempt_id):
        return self.log_file


@pytest.fixture
def worker(workspace_root, monkeypatch):
    monkeypatch.setattr(
        gc, "collect", lambda generation=2: 0
    )  # It takes a second in a process that has run many tests.
    monkeypatch.setattr(gc, "freeze", lambda: None)
    workspace_root.ensure_initialized()
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=4):
        yield Worker(WorkerConfig(workspace_root, ResourceConfig(), torch.get_num_threads(), uses_gpu=False))


def run_function(worker, function, on_warning=print, eager_only=False, **options):
    return worker.run_attempt(Attempt(FunctionTask(function, **options), "id", eager_only), on_warning)


def test_worker_provides_the_workspace_and_the_eager_option(worker, workspace_root):
    observed = []
    for eager_only in (True, False):
        outcome = run_function(
            worker,
            lambda device: observed.append((device.eager_only, get_worker_context().workspace)),
            eager_only=eager_only,
        )
        assert outcome.is_worker_reusable
    assert observed == [(True, workspace_root), (False, workspace_root)]
    assert get_worker_context().workspace is None


def test_worker_forwards_warnings_and_logs_native_output(worker, workspace_root):
    def write_output(device):
        get_logger("reid.test").info("only in the log")
        get_logger("reid.test").warning("slow %s", "path")
        os.write(1, b"native output\n")
        os.write(2, b"native error\n")

    warnings, log_file = [], workspace_root / "attempt/output.log"
    assert run_function(worker, write_output, warnings.append, log_file=log_file).failure is None
    assert warnings == ["slow path"]
    assert log_file.read_bytes().endswith(b"native output\nnative error\n")


@pytest.mark.parametrize("function", [lambda device: 1 / 0, lambda device: sys.exit()], ids=["exception", "exit"])
def test_worker_is_replaced_after_a_failure(worker, function):
    outcome = run_function(worker, function)
    assert (outcome.failure.kind, outcome.is_worker_reusable) == (FailureKind.ERROR, False)
    assert "<lambda>" in outcome.failure.traceback


def test_worker_is_replaced_after_a_task_changes_a_global_setting(worker):
    try:
        outcome = run_function(worker, lambda device: torch.set_default_dtype(torch.float64))
    finally:
        torch.set_default_dtype(torch.float32)
    assert (outcome.failure, outcome.is_worker_reusable) == (None, False)


def test_worker_declines_other_code_after_a_users_method(worker):
    versions = [None, "first", "first", "second", None]
    outcomes = [run_function(worker, print, user_code_version=version) for version in versions]
    assert [outcome.was_declined for outcome in outcomes] == [False, False, False, True, True]


def test_worker_reports_a_node_without_the_workspace_or_a_usable_gpu(workspace_root, monkeypatch):
    monkeypatch.setattr(worker_module, "find_cuda_problem", lambda: "The driver is too old.")
    worker = Worker(WorkerConfig(workspace_root, ResourceConfig(), 1, uses_gpu=True))
    failure = run_function(worker, pytest.fail).failure
    assert (failure.kind, "cannot read the workspace" in failure.message) == (FailureKind.NODE_UNUSABLE, True)
    workspace_root.ensure_initialized()
    assert run_function(worker, pytest.fail).failure.message == "The driver is too old."


def test_worker_keeps_compiled_code_and_compiles_past_the_recompile_limit(worker):
    compiled_shapes = []

    def record_compilation(graph, inputs):
        compiled_shapes.append(len(inputs[0]))
        return graph

    def double(tensor):
        return 2 * tensor

    for size in [2, 3, 4, 5, 6, 7, 2, 7]:
        function = torch.compile(double, backend=record_compilation, dynamic=False)
        assert run_function(worker, lambda _, f=function, n=size: f(torch.ones(n))).is_worker_reusable
    assert compiled_shapes == [2, 3, 4, 5, 6, 7]


def run_trials(worker, workspace_root, seeds):
    """Train and evaluate one trial for each seed, and yield after each."""
    for seed in seeds:
        settings = {"dataset": "synthetic", "method": "baseline", "seed": seed}
        for task in LocalTrial.from_settings(workspace_root, settings, TINY).plan.list_pending_tasks():
            outcome = worker.run_attempt(Attempt(task, f"{type(task).__name__}{seed}"), pytest.fail)
            assert (outcome.failure, outcome.is_worker_reusable) == (None, True)
        yield


@pytest.mark.slow
def test_worker_compiles_once_for_trials_that_differ_in_seed(workspace_root, monkeypatch):
    graphs, compile_function = [], torch.compile

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: compile_function(function, backend=record_graph, dynamic=False)
    )
    torch.compiler.reset()
    worker = Worker(WorkerConfig(workspace_root, ResourceConfig(compile=True), torch.get_num_threads(), uses_gpu=False))
    first, second, third = (len(graphs) for _ in run_trials(worker, workspace_root, range(3)))
    assert first > 0
    assert (second, third) == (first, first)


@pytest.mark.gpu
def test_worker_returns_gpu_memory_between_trials(workspace_root, monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)
    worker = Worker(WorkerConfig(workspace_root, ResourceConfig(), 2, uses_gpu=True))
    first, *later = (torch.cuda.memory_allocated() for _ in run_trials(worker, workspace_root, range(4)))
    assert max(later) <= first


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), FailureKind.OUT_OF_MEMORY),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), FailureKind.OUT_OF_MEMORY),
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"), FailureKind.NODE_FAULT),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), FailureKind.NODE_FAULT),
        (ModuleNotFoundError("No module named 'timm'"), FailureKind.NODE_FAULT),
        (OSError(errno.ESTALE, "Stale file handle"), FailureKind.NODE_FAULT),
        (OSError(errno.ENOSPC, "No space left on device"), FailureKind.ERROR),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), FailureKind.ERROR),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), FailureKind.ERROR),
        (UserError("The shard 'CUDA error' is damaged."), FailureKind.ERROR),
    ],
)
def test_classify_exception_separates_node_faults_from_task_errors(error, expected):
    assert classify_exception(error).kind is expected
