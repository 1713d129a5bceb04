"""The base class of a search's executors, and the executor on a private Ray."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import ray

from data_prep import Split
from pipeline.distributed.actor_pool import ActorPool, PoolSize
from pipeline.distributed.executor import Executor, LocalExecutor, Task
from pipeline.distributed.file_server import start_file_server
from pipeline.distributed.ray_runtime import start_local_ray
from pipeline.distributed.worker import RemoteJob
from pipeline.schemas.resources import NodeSize
from pipeline.training.job import TrainingJob


class RayExecutor(Executor):
    """Connects to Ray on first use. Call `close` afterwards."""

    max_restarts: int
    """How often a trial or a task is restarted after its process dies."""
    _shard_cache_key: str | None = None
    _connection: ExitStack | None = None
    _file_server: Any = None
    _pool: ActorPool | None = None

    @abstractmethod
    def _open_ray(self) -> AbstractContextManager[None]:
        """Return a context in which Ray is initialized."""

    def connect(self) -> None:
        """Initialize Ray, unless that has been done."""
        if self._connection is None:
            self._connection = ExitStack()
            self._connection.enter_context(self._open_ray())

    def close(self) -> None:
        """Disconnect from Ray, which ends every actor."""
        self._pool = self._file_server = None
        if connection := self._connection:
            self._connection = None
            connection.close()

    def release_workers(self) -> None:
        """Free all of Ray's resources, for example for Tune's trials."""
        self.connect()
        if self._pool:
            self._pool.close()
            self._pool = None

    def poll_trial_capacity(self) -> int:
        """Return how many trials may be running or pending now. It changes on a cluster."""
        return self.allocation.max_concurrent_trials

    def package_job(
        self, job: TrainingJob, thread_count: int, test_split: Split | None = None
    ) -> RemoteJob:
        """Return `job` in the form that a worker opens."""
        return RemoteJob(job, test_split, thread_count, self._shard_cache_key)

    def iter_outcomes[Result](
        self, tasks: Sequence[Task[Result]], *, trial_sized: bool = False
    ) -> Iterator[tuple[int, Result | Exception]]:
        if not tasks:
            return
        size = self._get_trial_pool_size(len(tasks)) if trial_sized else self._get_pool_size()
        if self._pool is None or self._pool.size != size:
            self.release_workers()
            self._pool = ActorPool(
                size, self.max_restarts, is_elastic=bool(self.allocation.cluster_name)
            )
        self._file_server = self._file_server or start_file_server()
        calls = [
            (task.function, self.package_job(task.job, size.cpus_per_actor, task.test_split))
            for task in tasks
        ]
        for index, outcome in self._pool.iter_outcomes(calls, self._poll_tasks):
            if isinstance(outcome, Exception):
                yield index, outcome
            else:
                result, device_description = outcome
                self.used_devices[self.stage].add(device_description)
                yield index, result

    @property
    def worker_count(self) -> int:
        return self._get_pool_size().max_actors

    def _get_trial_pool_size(self, task_count: int) -> PoolSize:
        allocation = self.allocation
        if not allocation.gpu_count:
            return PoolSize(allocation.max_concurrent_trials, allocation.cpus_per_trial, 0)
        # Ray fills one GPU before it uses the next, so few tasks get larger fractions.
        actor_count = min(task_count, allocation.max_concurrent_trials)
        actors_per_gpu = min(allocation.trials_per_gpu, actor_count // allocation.gpu_count)
        if actors_per_gpu <= 1:
            return self._get_pool_size()
        return PoolSize(
            actors_per_gpu * allocation.gpu_count, allocation.cpus_per_trial, 1 / actors_per_gpu
        )

    def _get_pool_size(self) -> PoolSize:
        allocation = self.allocation
        nodes = allocation.nodes or [NodeSize(allocation.cpus_per_node, allocation.gpus_per_node)]
        actor_counts = [
            min(node.gpus, node.cpus) or node.cpus // allocation.cpus_per_node for node in nodes
        ]
        cpu_counts = (node.cpus // count for node, count in zip(nodes, actor_counts, strict=True))
        return PoolSize(sum(actor_counts), min(cpu_counts), min(1, allocation.gpus_per_node))

    def _poll_tasks(self) -> None:
        if status := ray.get(self._file_server.pop_status.remote()):
            self.on_status(status)


class LocalRayExecutor(RayExecutor):
    """Uses a private Ray. Without GPUs, whole-node tasks run in the driver, which starts sooner."""

    max_restarts = 1

    def _open_ray(self) -> AbstractContextManager[None]:
        return start_local_ray(self.allocation.cpus_per_node, self.allocation.gpus_per_node)

    def iter_outcomes[Result](
        self, tasks: Sequence[Task[Result]], *, trial_sized: bool = False
    ) -> Iterator[tuple[int, Result | Exception]]:
        if trial_sized or self.allocation.gpus_per_node:
            return super().iter_outcomes(tasks, trial_sized=trial_sized)
        self.close()
        in_process = LocalExecutor(self.allocation)
        in_process.on_status, in_process.stage = self.on_status, self.stage
        in_process.used_devices = self.used_devices
        return in_process.iter_outcomes(tasks)
