"""The worker's side of a task or a trial: its device, its threads and its files."""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import ray
import torch

from data_prep import Split
from pipeline.core.devices import (
    check_cuda_works,
    configure_training_process,
    describe_device,
    get_logical_gpu_count,
)
from pipeline.distributed.executor import TaskContext
from pipeline.distributed.file_server import call_file_server
from pipeline.distributed.staging import open_staging_session
from pipeline.distributed.stop_broadcast import watch_stop_request
from pipeline.training.job import TrainingJob


@dataclass(frozen=True)
class RemoteJob:
    """A job as it is sent to a worker. Its paths are the driver's."""

    job: TrainingJob = field(repr=False)
    test_split: Split | None = field(repr=False)
    thread_count: int
    shard_cache_key: str | None
    """Identifies the dataset in a node's cache, or is None if no file needs to be copied."""

    @contextmanager
    def open_context(self) -> Iterator[TaskContext]:
        """Prepare this process, and yield the job with paths that are valid here."""
        configure_training_process()
        torch.set_num_threads(self.thread_count)
        device, set_status = get_granted_device(), partial(call_file_server, "set_status")
        if self.shard_cache_key is None:
            with watch_stop_request():
                yield TaskContext(self.job, self.test_split, device, set_status)
            return
        with watch_stop_request(), open_staging_session(self.shard_cache_key) as session:
            job = session.stage_job(self.job)
            test_split = None if self.test_split is None else session.stage_split(self.test_split)
            with session.upload_in_background():
                yield TaskContext(job, test_split, device, set_status, session.upload_outputs)


def get_granted_device() -> torch.device:
    """Return the device that Ray granted, or raise GpuUnavailableError if it does not work.

    A worker without a grant can still see every GPU, so it must use the CPU.
    """
    if not ray.get_gpu_ids() or get_logical_gpu_count():
        return torch.device("cpu")
    check_cuda_works()
    return torch.device("cuda")


def describe_granted_device() -> str:
    """Return, for example, `CPU` or `NVIDIA H100 (GPU 2 of node-1)`."""
    name = describe_device(get_granted_device())
    if not (gpu_ids := ray.get_gpu_ids()):
        return name
    kind = "logical GPU" if get_logical_gpu_count() else "GPU"
    return f"{name} ({kind} {gpu_ids[0]} of {socket.gethostname()})"


class TaskActor:
    """Runs many tasks in one process, since a new one takes seconds to load torch and CUDA."""

    def ping(self) -> None:
        """Return as soon as the actor has started."""

    def run_task[Result](
        self, function: Callable[[TaskContext], Result], remote_job: RemoteJob
    ) -> tuple[Result, str]:
        """Return `function` of the job's context, and a description of the device."""
        with remote_job.open_context() as context:
            return function(context), describe_granted_device()
