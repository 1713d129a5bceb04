"""Passing the driver's stop request to its workers, through Ray's key-value store.

A worker that is training cannot receive an actor call.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import ray
from ray.experimental import internal_kv

from pipeline.core.periodic_thread import run_periodically
from pipeline.core.stop_request import StopRequested, is_stop_requested, request_stop

_POLL_SECONDS = 1
_CHECKPOINT_TIMEOUT_SECONDS = 60


def stop_workers_if_requested(busy_actors: Iterable[Any]) -> None:
    """After a stop request, wait for the actors' checkpoints, and raise StopRequested."""
    if not is_stop_requested():
        return
    internal_kv._internal_kv_put(_get_stop_key(), b"")
    # An actor answers when its current call has ended, which includes the upload of its files.
    replies = [actor.__ray_ready__.remote() for actor in busy_actors]
    ray.wait(replies, num_returns=len(replies), timeout=_CHECKPOINT_TIMEOUT_SECONDS)
    internal_kv._internal_kv_del(_get_stop_key())
    raise StopRequested


def watch_stop_request() -> AbstractContextManager[None]:
    """Return a context in which a worker follows its driver's stop request."""
    key = _get_stop_key()

    def poll_stop_key() -> None:
        if internal_kv._internal_kv_exists(key):
            request_stop()

    return run_periodically(poll_stop_key, _POLL_SECONDS)


def _get_stop_key() -> str:
    return f"fewshot-stop-{ray.get_runtime_context().get_job_id()}"
