"""The interface through which a run's stages execute. This module does not import Ray."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from pipeline.core.devices import check_cuda_works, describe_device
from pipeline.schemas.resources import ResourceAllocation
from pipeline.training.job import TrainingJob

if TYPE_CHECKING:
    from data_prep import Split

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskContext:
    """A task's inputs, with paths and a device that are valid in the process that runs it."""

    job: TrainingJob
    test_split: Split | None
    device: torch.device
    set_status: Callable[[str], None]
    """Shows a line of progress to the user."""
    upload_outputs: Callable[[], None] = lambda: None
    """Blocks until the files written so far are in the run directory."""


@dataclass(frozen=True)
class Task[Result]:
    """A function to call on a worker. Files that it writes beside the job's are kept."""

    function: Callable[[TaskContext], Result]
    """A top-level function, or a `functools.partial` of one, with a picklable result."""
    job: TrainingJob
    test_split: Split | None = None
    """Only for the tasks that must read it."""


class Executor(ABC):
    """Runs tasks on the hardware of `allocation`."""

    def __init__(self, allocation: ResourceAllocation) -> None:
        self.allocation = allocation
        self.on_status: Callable[[str], None] = logger.info
        """Receives what tasks pass to `set_status`."""
        self.stage = ""
        """The name under which `used_devices` records the next tasks."""
        self.used_devices: defaultdict[str, set[str]] = defaultdict(set)

    @property
    def worker_count(self) -> int:
        """How many tasks that are not `trial_sized` run concurrently."""
        return 1

    def wait_for_workers(self) -> None:  # noqa: B027
        """Block until a cluster's workers have started, and reduce `allocation` to those."""

    @abstractmethod
    def iter_outcomes[Result](
        self, tasks: Sequence[Task[Result]], *, trial_sized: bool = False
    ) -> Iterator[tuple[int, Result | Exception]]:
        """Run `tasks`, and yield each one's index with its result or exception as it finishes.

        Each task gets a whole GPU or, without GPUs, a whole node. With `trial_sized`, it gets the
        resources of one trial instead.
        """

    def run_all[Result](self, tasks: Sequence[Task[Result]]) -> list[Result]:
        """Run `tasks`, and return their results in order. The first exception is raised."""
        results: dict[int, Result] = {}
        for index, outcome in self.iter_outcomes(tasks):
            if isinstance(outcome, Exception):
                raise outcome
            results[index] = outcome
        return [results[index] for index in range(len(tasks))]

    def run[Result](self, task: Task[Result]) -> Result:
        """Run one task, and return its result."""
        return self.run_all([task])[0]


class LocalExecutor(Executor):
    """Runs tasks one after another in the calling process."""

    def iter_outcomes[Result](
        self, tasks: Sequence[Task[Result]], *, trial_sized: bool = False
    ) -> Iterator[tuple[int, Result | Exception]]:
        device = torch.device(self.allocation.device_type)
        for index, task in enumerate(tasks):
            if device.type == "cuda":
                check_cuda_works()
            self.used_devices[self.stage].add(describe_device(device))
            context = TaskContext(task.job, task.test_split, device, self.on_status)
            try:
                yield index, task.function(context)
            except Exception as error:
                yield index, error
