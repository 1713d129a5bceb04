"""The executor of a search on a cluster."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from pipeline.core.cluster_info import ClusterInfo
from pipeline.distributed.actor_pool import PoolSize
from pipeline.distributed.cluster_workers import ClusterWorkers, WorkerRequirements
from pipeline.distributed.file_server import start_file_server
from pipeline.distributed.ray_executor import RayExecutor
from pipeline.distributed.ray_runtime import join_cluster
from pipeline.schemas.resources import NodeSize, ResourceAllocation


class ClusterExecutor(RayExecutor):
    """Uses a cluster's workers, which need share no filesystem with the driver.

    Args:
        cluster: The cluster to join. Unless it declares its workers, the constructor connects and
            waits for one.
        requirements: Which nodes are workers.
        allocate: Returns the allocation for the given workers.
        source_files: The code to send to the workers.
        cache_key: Identifies the dataset at all its sizes. A worker evicts the shards of others.
    """

    # Spot nodes come and go.
    max_restarts = 4

    def __init__(
        self,
        cluster: ClusterInfo,
        requirements: WorkerRequirements,
        allocate: Callable[[Sequence[NodeSize]], ResourceAllocation],
        source_files: Mapping[str, Path],
        cache_key: str,
    ) -> None:
        self._cluster, self._source_files, self._shard_cache_key = cluster, source_files, cache_key
        self._workers = ClusterWorkers(cluster, requirements)
        self._has_waited = not cluster.declared_workers
        self._declared_nodes: list[NodeSize] = []
        if declared := cluster.declared_workers:
            # No instance is launched for a command that is invalid or has nothing left to do.
            gpus = 0 if requirements.uses_gpus is False else declared.gpus
            self._declared_nodes = [NodeSize(declared.cpus, gpus)] * declared.count
        try:
            super().__init__(allocate(self._declared_nodes or self._wait_for_nodes()))
        except BaseException:
            self.close()
            raise

    def _open_ray(self) -> AbstractContextManager[None]:
        return join_cluster(self._cluster, self._source_files)

    def connect(self) -> None:
        super().connect()
        self._file_server = self._file_server or start_file_server()

    def _wait_for_nodes(self) -> list[NodeSize]:
        self.connect()
        return self._workers.wait_for_workers()

    def wait_for_workers(self) -> None:
        if not self._has_waited:
            count = len(self._wait_for_nodes())
            self._has_waited = True
            allocation = replace(self.allocation, nodes=tuple(self._declared_nodes[:count]))
            slot_count = allocation.count_trial_slots(allocation.nodes)
            self.allocation = replace(
                allocation, max_concurrent_trials=min(allocation.max_concurrent_trials, slot_count)
            )

    def poll_trial_capacity(self) -> int:
        self._workers.min_cpus = self.allocation.cpus_per_trial
        # Trials stay pending for declared and lost workers, so that an autoscaler starts them.
        slot_counts = map(
            self.allocation.count_trial_slots, (self._workers.poll_workers(), self._declared_nodes)
        )
        return max(self.allocation.max_concurrent_trials, *slot_counts)

    def _get_pool_size(self) -> PoolSize:
        """Shrink the actors if only nodes smaller than the planned ones remain."""
        size = super()._get_pool_size()
        self._workers.min_cpus = 1
        workers = self._workers.poll_workers() if self._connection else []
        max_cpus = max((worker.cpus for worker in workers), default=size.cpus_per_actor)
        return replace(size, cpus_per_actor=min(size.cpus_per_actor, max_cpus))

    def _poll_tasks(self) -> None:
        super()._poll_tasks()
        assert self._pool
        self._workers.min_cpus = self._pool.size.cpus_per_actor
        self._workers.poll_workers()
