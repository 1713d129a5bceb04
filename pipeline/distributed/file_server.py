"""An actor beside the driver that serves its files to workers, and collects their status lines."""

import threading
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.core.atomic_io import write_atomically
from pipeline.core.errors import RunError

# Unique, because each search has its own Ray namespace.
_ACTOR_NAME = "file-server"
_MAX_CONCURRENT_TRANSFERS = 4


class HeadFileServer:
    """Exits with the driver, so that nothing writes to a run directory that is not locked."""

    def __init__(self) -> None:
        self._status = ""
        self._write_lock = threading.Lock()

    def list_files(self, directory: Path, prefix: str) -> list[str]:
        """Return the names in `directory` that start with `prefix`."""
        paths = directory.iterdir() if directory.exists() else ()
        return [path.name for path in paths if path.name.startswith(prefix)]

    def read_file(self, path: Path) -> bytes:
        """Return the content of `path`."""
        return path.read_bytes()

    def write_file(self, path: Path, content: bytes) -> None:
        """Write `path` atomically. A checkpoint keeps its previous version."""
        # A node that Ray considers lost may still send the same file as its replacement.
        with self._write_lock:
            write_atomically(path, content, keep_previous=path.suffix == ".pt")

    def set_status(self, status: str) -> None:
        """Replace the status line."""
        self._status = status

    def pop_status(self) -> str:
        """Return the status line if it was set since the last call, and otherwise ""."""
        status, self._status = self._status, ""
        return status


class HeadConnectionError(RunError):
    """A worker cannot reach the file server, for example while its node shuts down."""


def start_file_server() -> Any:
    """Start the actor on this node. It runs for as long as the returned handle exists."""
    node_id = ray.get_runtime_context().get_node_id()
    actor_class: Any = ray.remote(HeadFileServer)
    return actor_class.options(
        name=_ACTOR_NAME,
        num_cpus=0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        max_concurrency=_MAX_CONCURRENT_TRANSFERS,
        max_restarts=-1,
        max_task_retries=-1,
    ).remote()


def call_file_server(method_name: str, *arguments: object) -> Any:
    """Call a method of `HeadFileServer` from a worker, or raise HeadConnectionError."""
    try:
        return ray.get(getattr(_get_file_server(), method_name).remote(*arguments))
    except RayTaskError as error:
        raise error.cause from error
    except Exception as error:
        raise HeadConnectionError(
            f"a worker lost its connection to the head ({error}). Run the same command again to "
            "resume."
        ) from error


@cache
def _get_file_server() -> Any:
    return ray.get_actor(_ACTOR_NAME)
