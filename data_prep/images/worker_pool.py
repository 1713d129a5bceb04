"""An ordered parallel map whose workers write images into a shared-memory ring buffer."""

import math
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
MAX_CHUNK_BYTES = 2 * 2**20
MIN_IMAGES_PER_WORKER = 16

# Set in each worker: [slots, chunk_size, *image_shape]. Returning the pixels through a pipe would
# add a third to the decoding time of a small image.
_ring_buffer: Pixels


def count_usable_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def map_into_buffers[T, R](
    function: Callable[[T, Pixels], R], values: Sequence[T], image_shape: tuple[int, ...]
) -> Generator[tuple[R, Pixels], None, None]:
    """Call `function(value, buffer)` for each value, in worker processes if there are enough.

    Args:
        function: A picklable function that writes one image into `buffer`.
        values: The picklable inputs.
        image_shape: The shape of each uint8 buffer.

    Yields:
        The return value and the buffer of each call, in the order of `values`. Buffers are reused:
        one is valid only until the generator is advanced.
    """
    worker_count = min(count_usable_cores(), len(values) // MIN_IMAGES_PER_WORKER)
    if worker_count < 2 or multiprocessing.current_process().daemon:
        buffer = np.empty(image_shape, np.uint8)
        yield from ((function(value, buffer), buffer) for value in values)
        return
    max_chunk_size = MAX_CHUNK_BYTES // math.prod(image_shape)
    chunk_size = max(1, min(max_chunk_size, len(values) // (8 * worker_count)))
    slot_count = 2 * worker_count + 12
    ring_shape = (slot_count, chunk_size, *image_shape)
    # Forked workers start immediately, and do not re-import the caller's main module.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    shared_memory = context.RawArray("B", math.prod(ring_shape))
    ring_buffer = np.frombuffer(shared_memory, np.uint8).reshape(ring_shape)
    pool = ProcessPoolExecutor(worker_count, context, _init_worker, (shared_memory, ring_shape))
    pending: deque[tuple[Future[list[R]], Pixels]] = deque()
    try:
        for chunk_index, start in enumerate(range(0, len(values), chunk_size)):
            slot = chunk_index % slot_count
            future = pool.submit(_process_chunk, function, values[start : start + chunk_size], slot)
            pending.append((future, ring_buffer[slot]))
            is_last_chunk = start + chunk_size >= len(values)
            while len(pending) == slot_count or (pending and is_last_chunk):
                future, buffers = pending.popleft()
                yield from zip(future.result(), buffers, strict=False)
    finally:
        pool.shutdown(cancel_futures=True)


def _process_chunk[T, R](
    function: Callable[[T, Pixels], R], values: Sequence[T], slot: int
) -> list[R]:
    return list(map(function, values, _ring_buffer[slot]))


def _init_worker(shared_memory: Any, ring_shape: tuple[int, ...]) -> None:
    global _ring_buffer
    _ring_buffer = np.frombuffer(shared_memory, np.uint8).reshape(ring_shape)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent()


def exit_with_parent() -> None:
    """Make this child process exit when its parent does, so that it keeps no lock or GPU."""

    def wait_and_exit() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
