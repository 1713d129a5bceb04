"""Stopping a child process."""

import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress


def stop_process(
    process: subprocess.Popen[bytes], timeout_seconds_by_signal: Mapping[signal.Signals, float]
) -> None:
    """Send each signal in turn and wait for its timeout, until `process` exits. Then kill it."""
    for stop_signal, timeout_seconds in timeout_seconds_by_signal.items():
        process.send_signal(stop_signal)
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout_seconds)
    process.kill()
    process.wait()
