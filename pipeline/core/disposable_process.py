"""A child process for work that may crash, hang or corrupt its CUDA context."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress

from data_prep.images.worker_pool import exit_with_parent


class DisposableProcess:
    """Runs submitted calls in order in one new interpreter, which keeps its globals."""

    def __init__(self) -> None:
        # CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
        self._executor = ProcessPoolExecutor(1, context, initializer=exit_with_parent)
        self._pid = self._executor.submit(os.getpid)

    def submit[*Arguments, Result](
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Future[Result]:
        """Queue a call. If the process dies, the future raises BrokenProcessPool."""
        return self._executor.submit(function, *arguments)

    def close(self) -> None:
        """Kill the process, whatever it is doing."""
        if self._pid.exception() is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid.result(), signal.SIGKILL)
        self._executor.shutdown(cancel_futures=True)
