"""Call a function periodically in the background."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def run_periodically(function: Callable[[], object], interval_seconds: float) -> Iterator[None]:
    """Call `function` in a thread, with `interval_seconds` before each call, until the exit.

    The exit waits for a call in progress. An exception from `function` ends the thread.
    """
    is_finished = threading.Event()

    def run_until_finished() -> None:
        while not is_finished.wait(interval_seconds):
            function()

    thread = threading.Thread(target=run_until_finished, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_finished.set()
        thread.join()
