"""The nodes of a cluster that can run a search's trials: waiting for them, and watching them."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from pipeline.core.cluster_info import ClusterInfo
from pipeline.core.errors import RunError
from pipeline.core.progress import format_duration
from pipeline.distributed.autoscaler_status import read_autoscaler_status
from pipeline.distributed.library_check import LibraryChecker
from pipeline.schemas.resources import NodeSize

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_AUTOSCALER_POLL_SECONDS = 5
_LIBRARY_CHECK_TIMEOUT_SECONDS = 120
# After the first worker, the wait for the others ends after this long, or after this fraction of
# the remaining --time. Workers that start later still get trials.
_MAX_STRAGGLER_SECONDS, _MAX_STRAGGLER_FRACTION = 180, 0.1


@dataclass(frozen=True)
class WorkerRequirements:
    """What a search needs of a node."""

    libraries: Sequence[str]
    min_cpus: int
    uses_gpus: bool | None
    """None uses the nodes with GPUs if there are any, and otherwise all nodes' CPUs."""
    deadline: float = math.inf
    """The Unix time at which `--time` ends."""


class ClusterWorkers:
    """Tracks the usable nodes of the connected cluster."""

    def __init__(self, cluster: ClusterInfo, requirements: WorkerRequirements) -> None:
        self._cluster, self._requirements = cluster, requirements
        self._uses_gpus = requirements.uses_gpus
        self.min_cpus = requirements.min_cpus
        """A node with fewer CPUs cannot run the current work, and is not a worker."""
        self._library_checker = LibraryChecker(requirements.libraries)
        self._start_time = self._last_worker_time = time.time()
        self._last_autoscaler_poll_time = -math.inf
        self._launch_error = ""

    def wait_for_workers(self) -> list[NodeSize]:
        """Start the workers together, and return those that came.

        Raises:
            RunError: No worker came before the timeout or the end of `--time`.
            UserError: A worker's libraries differ from the driver's.
        """
        self._last_worker_time = time.time()
        with self._request_workers():
            if not self.poll_workers():
                kind = " with a GPU" if self._uses_gpus else ""
                timeout = format_duration(self._get_deadline() - time.time())
                logger.info(f"Waiting for a worker{kind} to start, for up to {timeout}.")
            while not self.poll_workers():
                time.sleep(_POLL_SECONDS)
            self._wait_for_starting_workers()
        while not (workers := self.poll_workers(_LIBRARY_CHECK_TIMEOUT_SECONDS)):
            time.sleep(_POLL_SECONDS)
        self._uses_gpus = bool(workers[0].gpus)
        return workers

    def poll_workers(self, library_timeout_seconds: float = 0) -> list[NodeSize]:
        """Return the current workers, and log a launch error. Raises as `wait_for_workers`."""
        sizes, names = {}, {}
        for node in filter(lambda node: node["Alive"], ray.nodes()):
            cpus, gpus, memory = (
                int(node["Resources"].get(k, 0)) for k in ("CPU", "GPU", "memory")
            )
            if cpus >= self.min_cpus:
                sizes[node["NodeID"]] = NodeSize(cpus, gpus, memory)
                names[node["NodeID"]] = (
                    f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
                )
        if self._uses_gpus is False:
            sizes = {key: size._replace(gpus=0) for key, size in sizes.items()}
        elif self._uses_gpus or any(size.gpus for size in sizes.values()):
            sizes = {key: size for key, size in sizes.items() if size.gpus}
        self._library_checker.check_nodes(
            {key: names[key] for key in sizes}, library_timeout_seconds
        )
        if len(sizes) < self._get_expected_count():
            self._log_launch_error()
        if sizes:
            self._last_worker_time = time.time()
        elif time.time() > self._get_deadline():
            raise RunError(self._format_timeout_message())
        return list(sizes.values())

    def _get_expected_count(self) -> int:
        return declared.count if (declared := self._cluster.declared_workers) else 1

    def _get_deadline(self) -> float:
        timeout_time = self._last_worker_time + self._cluster.worker_timeout_seconds
        return min(timeout_time, self._requirements.deadline)

    @contextmanager
    def _request_workers(self) -> Iterator[None]:
        """Show the autoscaler the whole demand.

        Unlike `request_resources`, placement groups end with the driver, so that a killed search
        does not keep instances running.
        """
        bundle = {"CPU": float(self.min_cpus), "GPU": float(bool(self._uses_gpus))}
        if declared := self._cluster.declared_workers:
            bundle["CPU"] = declared.cpus
        groups = [placement_group([bundle]) for _ in range(self._get_expected_count())]
        try:
            yield
        finally:
            for group in groups:
                remove_placement_group(group)

    def _wait_for_starting_workers(self) -> None:
        remaining_seconds = self._requirements.deadline - time.time()
        timeout_seconds = min(_MAX_STRAGGLER_SECONDS, _MAX_STRAGGLER_FRACTION * remaining_seconds)
        deadline, expected_count = time.time() + timeout_seconds, self._get_expected_count()
        while (count := len(self.poll_workers())) < expected_count:
            if (
                time.time() > deadline
                or not read_autoscaler_status(self._start_time).has_starting_workers
            ):
                logger.warning(
                    f"{count} of {expected_count} workers have started. The search is planned for "
                    "these, and also uses any that start later."
                )
                return
            time.sleep(_POLL_SECONDS)

    def _log_launch_error(self) -> None:
        if time.time() - self._last_autoscaler_poll_time < _AUTOSCALER_POLL_SECONDS:
            return
        self._last_autoscaler_poll_time = time.time()
        launch_error = read_autoscaler_status(self._start_time).launch_error
        if launch_error and not self._launch_error:
            logger.warning(f"Ray's autoscaler reports that {launch_error}")
        self._launch_error = launch_error or self._launch_error

    def _format_timeout_message(self) -> str:
        gpu = " and a GPU" if self._uses_gpus else ""
        is_time_up = time.time() > self._requirements.deadline
        cause = f"Ray's autoscaler reports that {self._launch_error}" if self._launch_error else ""
        message = (
            f"{self._cluster.name} has had no worker with {self.min_cpus} CPU(s){gpu} "
            f"for {format_duration(time.time() - self._last_worker_time)}, and "
            f"{'--time' if is_time_up else '--worker-timeout'} has passed. "
            f"{cause or 'See `ray status`.'} The same command resumes the search."
        )
        return message + (
            " The head runs until `ray down`." if self._cluster.declared_workers else ""
        )
