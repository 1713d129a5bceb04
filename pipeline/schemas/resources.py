"""The CPUs and GPUs of a run, and their division between trials."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Measured: concurrent trials compete for caches and memory bandwidth.
_SHARED_CACHE_SLOWDOWN = 1.15
MAX_CPU_TRIALS_PER_NODE = 8
"""TPE has little to learn from while many trials run concurrently."""


class NodeSize(NamedTuple):
    """The resources of one node."""

    cpus: int
    gpus: int
    memory_bytes: int = 0
    """0 if it is unknown."""


@dataclass(frozen=True, kw_only=True)
class ResourceAllocation:
    """One machine, or a cluster. The `*_per_node` fields are the minima over its workers."""

    cpus_per_node: int
    gpus_per_node: int
    cpus_per_trial: int
    gpus_per_trial: float
    max_concurrent_trials: int
    max_trials_per_node: int
    """The limit from the host's memory or cores."""
    nodes: tuple[NodeSize, ...] = ()
    """A cluster's workers when the search started. Empty on one machine."""
    memory_bytes_per_trial: int = 0
    """What each trial reserves from Ray, so that a node with little memory gets few trials."""
    cluster_name: str | None = None
    gpu_name: str = "GPU"
    measured_contention: float | None = None

    @property
    def node_count(self) -> int:
        return len(self.nodes) or 1

    @property
    def cpu_count(self) -> int:
        return sum(node.cpus for node in self.nodes) or self.cpus_per_node

    @property
    def gpu_count(self) -> int:
        return sum(node.gpus for node in self.nodes) or self.gpus_per_node

    @property
    def trials_per_gpu(self) -> int:
        return int(1 / self.gpus_per_trial) if self.gpus_per_trial else 0

    @property
    def device_type(self) -> str:
        return "cuda" if self.gpus_per_node else "cpu"

    @property
    def parallel_speedup(self) -> float:
        """The speed of a stage that has a node to itself, relative to one trial's resources."""
        if self.gpus_per_node:
            return 1.0
        return min(4.0, math.pow(self.cpus_per_node / self.cpus_per_trial, 0.75))

    @property
    def contention_factor(self) -> float:
        """The step time of concurrent trials, relative to that of a single trial."""
        if self.measured_contention:
            return self.measured_contention
        if self.max_concurrent_trials <= max(self.node_count, self.gpu_count):
            return 1
        return min(self.trials_per_gpu or 1, self.max_concurrent_trials) * _SHARED_CACHE_SLOWDOWN

    def count_trial_slots(self, nodes: Sequence[NodeSize]) -> int:
        """Return how many trials of this allocation's size can run concurrently on `nodes`."""
        return sum(map(self._count_node_slots, nodes))

    def _count_node_slots(self, node: NodeSize) -> int:
        limits = [node.cpus // self.cpus_per_trial]
        if self.gpus_per_trial:
            limits.append(node.gpus * self.trials_per_gpu)
        else:
            limits.append(MAX_CPU_TRIALS_PER_NODE * max(1, node.cpus // self.cpus_per_node))
        if self.memory_bytes_per_trial:
            limits.append(node.memory_bytes // self.memory_bytes_per_trial)
        return min(limits)

    def describe(self) -> str:
        """Format the hardware for the console and result.json."""
        if not self.cluster_name:
            return self._describe_node(self.cpus_per_node, self.gpus_per_node)
        counts = Counter((node.cpus, node.gpus) for node in self.nodes)
        groups = (
            (f"{count} nodes, each" if count > 1 else "one node")
            + f" with {self._describe_node(*size)}"
            for size, count in sorted(counts.items(), reverse=True)
        )
        return f"cluster {self.cluster_name}: {'; '.join(groups)}"

    def _describe_node(self, cpu_count: int, gpu_count: int) -> str:
        gpus = f"{gpu_count} x {self.gpu_name}, " if gpu_count else ""
        return f"{gpus}{cpu_count} CPU cores"
