"""A pool of `TaskActor`s that replaces any actor whose task failed."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from pipeline.core.errors import AccelerationError, RunError
from pipeline.distributed.file_server import HeadConnectionError
from pipeline.distributed.stop_broadcast import stop_workers_if_requested
from pipeline.distributed.worker import TaskActor

RESTARTABLE_ERRORS = (RayError, HeadConnectionError, AccelerationError)
"""Errors after which the same work can succeed in a new process."""
_POLL_SECONDS = 2


class WorkerDiedError(RunError):
    """A task's process died on every attempt."""


@dataclass(frozen=True)
class PoolSize:
    max_actors: int
    cpus_per_actor: int
    gpus_per_actor: float


class ActorPool:
    """Runs tasks on at most `size.max_actors` actors.

    Args:
        size: The number of actors, and the resources of each.
        max_restarts: How often a task is repeated after its process dies.
        is_elastic: Whether nodes come and go. Tasks then go only to actors that have started,
            since a requested node may never arrive.
    """

    def __init__(self, size: PoolSize, max_restarts: int, *, is_elastic: bool) -> None:
        self.size = size
        self._max_restarts, self._is_elastic = max_restarts, is_elastic
        self._idle: deque[Any] = deque()
        self._busy: dict[Any, tuple[Any, int | None]] = {}
        """The actor and the task index of each pending call. A starting actor has no index."""

    def iter_outcomes(
        self, calls: Sequence[tuple[Any, ...]], on_poll: Callable[[], None]
    ) -> Iterator[tuple[int, Any]]:
        """Yield the index and the result or exception of `run_task(*call)` for each of `calls`."""
        queue, remaining = deque(range(len(calls))), len(calls)
        restart_counts: Counter[int | None] = Counter()
        while remaining:
            # GPU workers take long to start, so all start now for the later stages too.
            needed = self.size.max_actors if self.size.gpus_per_actor else remaining
            while len(self._idle) + len(self._busy) < min(needed, self.size.max_actors):
                self._start_actor()
            while queue and self._idle:
                actor, next_index = self._idle.popleft(), queue.popleft()
                self._busy[actor.run_task.remote(*calls[next_index])] = (actor, next_index)
            ready, _ = ray.wait(list(self._busy), timeout=_POLL_SECONDS)
            stop_workers_if_requested(
                actor for actor, index in self._busy.values() if index is not None
            )
            on_poll()
            if not ready:
                continue
            actor, index = self._busy.pop(ready[0])
            outcome = _get_outcome(ready[0])
            if isinstance(outcome, Exception):
                # After an error, the process's CUDA context may be unusable.
                ray.kill(actor)
            else:
                self._idle.append(actor)
            if isinstance(outcome, RESTARTABLE_ERRORS):
                restart_counts[index] += 1
                if (
                    index is None
                    and restart_counts[None] > self._max_restarts * self.size.max_actors
                ):
                    raise RunError(f"worker processes die while starting: {outcome}")
                if index is not None and restart_counts[index] <= self._max_restarts:
                    queue.appendleft(index)
                    continue
                outcome = WorkerDiedError(
                    f"a worker process kept dying, perhaps out of memory ({type(outcome).__name__})"
                )
            if index is not None:
                remaining -= 1
                yield index, outcome

    def close(self) -> None:
        """Kill the actors, which frees their resources and GPU memory."""
        for actor in [*self._idle, *(actor for actor, _ in self._busy.values())]:
            ray.kill(actor)
        self._idle.clear()
        self._busy.clear()

    def _start_actor(self) -> None:
        actor_class: Any = ray.remote(TaskActor)
        options = {"num_cpus": self.size.cpus_per_actor, "num_gpus": self.size.gpus_per_actor}
        actor = actor_class.options(**options).remote()
        if self._is_elastic:
            self._busy[actor.ping.remote()] = (actor, None)
        else:
            self._idle.append(actor)


def _get_outcome(object_ref: Any) -> Any:
    """Return the task's result, the exception that it raised, or Ray's error if its actor died."""
    try:
        return ray.get(object_ref)
    except RayTaskError as error:
        error.cause.add_note(str(error))
        return error.cause
    except RayError as error:
        return error
