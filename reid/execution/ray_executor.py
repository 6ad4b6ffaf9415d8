"""Run tasks on an embedded Ray or a standing cluster. Ray is imported and started only when there is work."""

from contextlib import ExitStack

from reid.errors import UserError
from reid.execution import cluster
from reid.execution.executor import Executor, ExecutorListener
from reid.execution.node_health import NodeHealth
from reid.execution.resources import Node, ResourceAllocation, ResourceConfig, allocate_resources, describe_local_node
from reid.execution.task_queue import TaskQueue
from reid.runtime.cuda_check import find_cuda_problem
from reid.storage.workspace import Workspace
from reid.utils.logging import get_logger

logger = get_logger(__name__)

FIRST_NODE_TIMEOUT_MINUTES = 20


class RayExecutor(Executor):
    def __init__(self, workspace: Workspace, resources: ResourceConfig, address: str | None = None) -> None:
        """`address` is the HOST:PORT of a standing cluster's head, or "auto". Without it, Ray runs embedded."""
        self._workspace, self._resources, self._address = workspace, resources, address
        self.is_distributed = bool(address)
        self._session = ExitStack()
        self._is_connected = False
        self._allocation: ResourceAllocation | None = None
        self._health = NodeHealth()

    def allocate(self) -> ResourceAllocation:
        if self._allocation is None:
            self._allocation = self._allocate_on_cluster() if self._address else self._allocate_locally()
        return self._allocation

    def run(self, queue: TaskQueue, listener: ExecutorListener) -> None:
        allocation = self.allocate()
        logger.info(
            f"Running {allocation.slots:,} at a time, each on {allocation.cpu:g} CPUs and {allocation.gpu:g} GPUs."
        )
        self._connect_to_cluster()
        from reid.execution.tune_executor import QueueSearcher, run_on_tune

        self._workspace.ensure_initialized()  # Workers check for its marker.
        run_on_tune(
            QueueSearcher(
                queue, listener, self._workspace, self._resources, allocation, self._health, self.is_distributed
            )
        )

    def close(self) -> None:
        self._session.close()

    def _connect_to_cluster(self) -> None:
        if not self._is_connected:
            self._session.enter_context(cluster.open_ray_session(self._address))
            self._is_connected = True

    def _allocate_locally(self) -> ResourceAllocation:
        if self._resources.gpu != 0 and (problem := find_cuda_problem()):
            raise UserError(f"{problem} To train on the CPU instead, add --set resources.gpu=0.")
        return allocate_resources(self._resources, [describe_local_node()])

    def _allocate_on_cluster(self) -> ResourceAllocation:
        self._connect_to_cluster()
        self._wait_for_first_worker_node()
        allocation = allocate_resources(self._resources, cluster.list_live_nodes())
        if problems := cluster.find_workspace_problems(self._workspace, allocation.nodes):
            raise UserError(
                f"These nodes cannot read and write {self._workspace}:{_format_node_problems(problems)}\n"
                "Use a directory that all nodes share at one path, or an S3 URI."
            )
        if allocation.gpu:
            self._exclude_unusable_gpus(allocation.nodes)
        return allocation

    def _wait_for_first_worker_node(self) -> None:
        """An autoscaling cluster starts with only its head, and adds nodes when resources are requested."""
        nodes, cpu, gpu = cluster.list_live_nodes(), self._resources.cpu or 1, self._resources.gpu or 0
        if len(nodes) > 1 or any(node.cpu and (node.gpu or not gpu) for node in nodes):
            return
        request = f"{cpu:g} CPUs and {gpu:g} GPUs"
        logger.info(f"The cluster has no worker node. Waiting for one with {request} to join.")
        if not cluster.wait_for_resources(cpu, gpu, 60 * FIRST_NODE_TIMEOUT_MINUTES):
            raise UserError(
                f"No node with {request} joined the cluster in {FIRST_NODE_TIMEOUT_MINUTES} minutes. Check the "
                "autoscaler's log, or lower `resources`."
            )

    def _exclude_unusable_gpus(self, nodes: list[Node]) -> None:
        # Without this variable, Ray hides the GPUs from a task that reserves none.
        runtime_env = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        results = cluster.run_on_each_node(nodes, find_cuda_problem, runtime_env=runtime_env)
        problems = {node: str(problem) for node, problem in results.items() if problem is not None}
        if len(problems) == len(nodes):
            raise UserError(f"PyTorch cannot use the GPUs of any node:{_format_node_problems(problems)}")
        for node, problem in problems.items():
            self._health.mark_unusable(node.id, problem)


def _format_node_problems(problems: dict[Node, str]) -> str:
    return "".join(f"\n  {node.name}: {problem}" for node, problem in problems.items())
