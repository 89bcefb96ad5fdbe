"""Allocating a cluster's cores and GPUs to trials, and validating its nodes."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from logging import getLogger
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from recbole_h2o.errors import UserError
from recbole_h2o.experiment.run_directory import compute_code_fingerprint
from recbole_h2o.tuning.options import Resources

_DEFAULT_GPU_FRACTION = 0.25
# Processes take turns on a GPU, so more of them only help while the others work on the host.
_MIN_MEASURED_GPU_FRACTION = 1 / 8


@dataclass(frozen=True)
class ResourceAllocation:
    """The number of concurrent runs, and the cores and GPU fraction of each."""

    worker_count: int
    cpus: int
    gpus: float  # the minimum, unless is_gpu_fraction_fixed
    is_gpu_fraction_fixed: bool = False
    is_gpu_fraction_measured: bool = False  # whether the runs' memory use may raise `gpus`


def allocate_resources(
    resources: Resources, use_gpu: bool, reports_memory: bool = False
) -> ResourceAllocation:
    """Return the allocation for `resources` on the connected cluster, after waiting for a node if necessary.

    Ray does not report which nodes an autoscaler can add, so waiting requires explicit `resources`.
    reports_memory: whether the runs report their GPU memory, as a sweep's trials do.
    """
    cpus, gpus = resources.cpus_per_trial, resources.gpus_per_trial
    has_gpus = any(node["Resources"].get("GPU") for node in _list_alive_nodes())
    may_add_gpus = resources.address and use_gpu and gpus is None and not has_gpus
    is_measured = reports_memory and gpus is None and use_gpu and has_gpus
    if is_measured:
        gpus = _MIN_MEASURED_GPU_FRACTION
    if gpus is None:
        gpus = _DEFAULT_GPU_FRACTION if use_gpu and has_gpus else 0
    capacity = sum(_compute_node_capacity(node["Resources"], cpus, gpus) for node in _list_alive_nodes())
    if not capacity:
        if may_add_gpus or not (resources.address and resources.workers):
            hint = " If the cluster adds nodes on demand, give --workers and --gpus-per-trial (0 for none)."
            raise UserError(
                f"No node has the {cpus} CPU cores and {gpus:g} GPUs that a trial requires. "
                f"Lower --cpus-per-trial or --gpus-per-trial.{hint if resources.address else ''}"
            )
        getLogger().warning(f"Waiting for the cluster to add a node with {cpus} CPU cores and {gpus:g} GPUs.")
        # An unschedulable task triggers the autoscaler. This wait is outside the time budget.
        ray.get(ray.remote(num_cpus=cpus, num_gpus=gpus)(lambda: None).remote())
    elif may_add_gpus:
        getLogger().warning(
            "No node has a GPU now, so training is on the CPU. "
            "If the cluster adds GPU nodes on demand, give --gpus-per-trial and a new --out."
        )
    # A cluster may have other users, or grow, so an explicit fraction is not rounded up.
    is_gpu_fraction_fixed = bool(resources.address and resources.gpus_per_trial)
    return ResourceAllocation(resources.workers or capacity, cpus, gpus, is_gpu_fraction_fixed, is_measured)


def compute_gpu_fractions(allocation: ResourceAllocation, concurrency: int) -> list[float]:
    """Return the GPU fraction to reserve for each of at most `concurrency` concurrent runs, largest first.

    Ray fills one GPU with fractional requests before it uses the next. So the runs are assigned to the GPUs
    round-robin, and those of each GPU reserve all of it between them.
    """
    if not allocation.gpus or allocation.is_gpu_fraction_fixed:
        return [allocation.gpus] * concurrency
    placements = []  # (runs already on the GPU, node index, GPU index)
    for node_index, node in enumerate(_list_alive_nodes()):
        for run_index in range(_compute_node_capacity(node["Resources"], allocation.cpus, allocation.gpus)):
            load, gpu_index = divmod(run_index, int(node["Resources"]["GPU"]))
            placements.append((load, node_index, gpu_index))
    loads = Counter(placement[1:] for placement in sorted(placements)[:concurrency])
    fractions = [1 / load for load in sorted(loads.values()) for _ in range(load)]
    return fractions or [allocation.gpus] * concurrency  # All GPU nodes may have been lost.


def select_gpu_fraction(fractions: list[float], reserved: Iterable[float]) -> float:
    """Return the largest of `fractions` that is not `reserved`, which is that of the least loaded GPU."""
    return max(Counter(fractions) - Counter(reserved))


def _compute_node_capacity(node: dict[str, float], cpus: int, gpus: float) -> int:
    """Return how many runs of `cpus` cores and `gpus` GPUs fit in the resources of `node`."""
    cpu_capacity = int(node.get("CPU", 0) // cpus)
    return min(cpu_capacity, int(node.get("GPU", 0)) * math.floor(1 / gpus)) if gpus else cpu_capacity


def _list_alive_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


class NodeValidator:
    """Checks that every other node can access `shared_directory` and has this node's code fingerprint."""

    def __init__(self, shared_directory: Path) -> None:
        self._shared_directory = shared_directory
        self._checked_ids = {ray.get_runtime_context().get_node_id()}

    def __call__(self) -> None:
        """Validate the nodes that joined since the last call. Call it before using a new worker's result."""
        new_nodes = [
            node
            for node in _list_alive_nodes()
            if node["Resources"].get("CPU") and node["NodeID"] not in self._checked_ids
        ]
        if not new_nodes:
            return
        self._checked_ids.update(node["NodeID"] for node in new_nodes)

        # A nested function is pickled by value, so it also starts on a node that lacks this package.
        def probe_node(marker_path: str) -> tuple[bool, str]:
            from recbole_h2o.experiment.run_directory import compute_code_fingerprint

            return Path(marker_path).exists(), compute_code_fingerprint()

        with tempfile.NamedTemporaryFile(dir=self._shared_directory, prefix=".", suffix=".partial") as marker:
            task = ray.remote(num_cpus=0)(probe_node)
            strategies = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in new_nodes)
            futures = [
                task.options(scheduling_strategy=strategy).remote(marker.name) for strategy in strategies
            ]
            for node, future in zip(new_nodes, futures, strict=True):
                self._validate_probe(f"The node {node['NodeManagerHostname']}", future)

    def _validate_probe(self, node_label: str, future: Any) -> None:
        try:
            has_marker, code_fingerprint = ray.get(future)
        except ImportError:
            raise UserError(f"{node_label} cannot import recbole-h2o. Install it on every node.") from None
        except (ray.exceptions.NodeDiedError, ray.exceptions.TaskUnschedulableError):
            return  # The node has left the cluster.
        if not has_marker:
            raise UserError(
                f"{node_label} cannot access {self._shared_directory}. "
                "Put --out on storage that all nodes share."
            )
        if code_fingerprint != compute_code_fingerprint():
            raise UserError(f"{node_label} has other versions of recbole-h2o, torch or their libraries.")
