"""A worker node with one logical GPU. `ray start` joins no cluster while Ray is kept to loopback, so this does."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

address, cpus = sys.argv[1:]
parameters = RayParams(
    gcs_address=address,
    num_cpus=int(cpus),
    num_gpus=1,
    resources={"reid_logical_gpus": 1},
    object_store_memory=10**8,
    min_worker_port=0,
    max_worker_port=0,
    dashboard_agent_listen_port=0,
)
Node(parameters, head=False)
print("Ray runtime started")
signal.pause()
