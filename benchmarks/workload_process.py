"""A workload in a process of its own, so that no implementation's settings affect another."""

import time
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

import torch

from benchmarks.implementations import WORKLOAD_FACTORIES
from benchmarks.timing import measure_throughput, warm_up_workload
from pipeline.core.devices import select_device
from pipeline.schemas.config import Config
from search_spaces import ConfigValues

_COMMANDS = {"warm_up": warm_up_workload, "measure": measure_throughput}


class WorkloadError(Exception):
    """A workload's process exited or timed out. Any traceback is on standard error."""


def _serve_requests(
    connection: Connection, stage: str, implementation: str, values: ConfigValues, images: Path
) -> None:
    device = select_device()
    workload = WORKLOAD_FACTORIES[stage][implementation](Config.from_values(values), images, device)
    connection.send(None)
    while True:
        command, min_seconds, thread_count = connection.recv()
        torch.set_num_threads(thread_count or torch.get_num_threads())
        connection.send(_COMMANDS[command](workload, device, min_seconds))


class WorkloadProcess:
    """Creates the workload in the background, and then runs it on request.

    The process sends one response when the workload is ready, and one for each request.
    """

    def __init__(
        self, stage: str, implementation: str, config: Config, image_directory: Path
    ) -> None:
        self._description = f"the {implementation} {stage} workload on {config.model.backbone}"
        context = get_context("spawn")
        self._connection, child_connection = context.Pipe()
        arguments = child_connection, stage, implementation, config.to_values(), image_directory
        self._process = context.Process(target=_serve_requests, args=arguments)
        self._process.start()
        # While this end stays open, sending to a process that has exited raises no error.
        self._child_connection = child_connection

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        # It has nothing to save, and an orderly exit of torch takes seconds.
        self._process.kill()
        self._process.join()

    def send_request(self, command: str, min_seconds: float, thread_count: int = 0) -> None:
        """Start `warm_up` or `measure`. A `thread_count` of 0 keeps the current one."""
        self._connection.send((command, min_seconds, thread_count))

    def receive_response(self, deadline: float) -> Any:
        """Return the next response: items per second after `measure`, and otherwise None.

        Raises:
            WorkloadError: If the process exits, or `time.monotonic()` passes `deadline`.
        """
        timeout = max(0, deadline - time.monotonic())
        ready = wait([self._connection, self._process.sentinel], timeout)
        if self._connection in ready:
            return self._connection.recv()
        self._process.kill()
        raise WorkloadError(f"{self._description} {'failed' if ready else 'timed out'}")
