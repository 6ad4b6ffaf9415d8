"""The resources that each task requests, and how a cluster's nodes divide into slots."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat

from reid.errors import UserError, format_truncated_list
from reid.runtime.device import Device
from reid.utils.concurrency import get_core_count
from reid.utils.config import Settings

MAX_DEFAULT_CORES_PER_GPU_TASK = 8
_ROUNDING_TOLERANCE = 1e-9


class ResourceConfig(Settings):
    """The CPUs and GPUs of one trial, and how it computes on them."""

    cpu: PositiveFloat | None = None
    gpu: Annotated[float, Field(ge=0, le=1)] | None = None
    stall_minutes: PositiveFloat = 30
    precision: Literal["mixed", "float32"] = "mixed"
    compile: bool | None = None
    eager: bool = False
    experimental: bool = False

    def select_device(self, name: str) -> Device:
        if name == "auto" and self.gpu is not None:
            name = "cuda" if self.gpu else "cpu"
        device = Device.select(
            name, mixed=self.precision == "mixed", compiles=self.compile, experimental=self.experimental
        )
        return replace(device, eager_only=self.eager)


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    cpu: float
    gpu: float

    def count_slots(self, cpu: float, gpu: float) -> int:
        """Return how many tasks of `cpu` CPUs and `gpu` GPUs fit on this node at once."""
        by_cpu = int(self.cpu / cpu + _ROUNDING_TOLERANCE)
        return min(by_cpu, _count_gpu_slots(self, gpu)) if gpu else by_cpu


@dataclass(frozen=True)
class ResourceAllocation:
    """The CPUs and GPUs of each task, and how many such tasks fit on the current nodes."""

    cpu: float
    gpu: float
    slots: int
    nodes: list[Node]  # Those with at least one slot.


def describe_local_node() -> Node:
    return Node("", "this machine", get_core_count(), torch.cuda.device_count())


def allocate_resources(requested: ResourceConfig, nodes: list[Node]) -> ResourceAllocation:
    """Fill in the defaults of `requested` from `nodes`. Raises `UserError` if a task fits on none of them."""
    gpu = requested.gpu if requested.gpu is not None else float(any(node.gpu for node in nodes))
    cpu = requested.cpu or _compute_default_cpu(nodes, gpu)
    slot_counts = {node: node.count_slots(cpu, gpu) for node in nodes}
    if not any(slot_counts.values()):
        offered = format_truncated_list(f"{node.name} has {node.cpu:g} CPUs and {node.gpu:g} GPUs" for node in nodes)
        raise UserError(f"Each trial asks for {cpu:g} CPUs and {gpu:g} GPUs, but {offered}. Lower `resources`.")
    return ResourceAllocation(cpu, gpu, sum(slot_counts.values()), [node for node in nodes if slot_counts[node]])


def _count_gpu_slots(node: Node, gpu: float) -> int:
    return int(node.gpu) * int(1 / gpu + _ROUNDING_TOLERANCE)


def _compute_default_cpu(nodes: list[Node], gpu: float) -> float:
    """A task without a GPU takes a whole node, since several full-size trials would exhaust a laptop's memory."""
    shares = [
        min(MAX_DEFAULT_CORES_PER_GPU_TASK, node.cpu / _count_gpu_slots(node, gpu)) if gpu else node.cpu
        for node in nodes
        if node.cpu and (node.gpu or not gpu)
    ]
    smallest = min(shares, default=1)
    return int(smallest) or int(100 * smallest) / 100
