"""Progress reporting: a bar on a terminal, and periodic log messages otherwise."""

import logging
import math
import sys
import time
from collections.abc import Generator, Iterable

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 10


def track_progress[T](
    values: Iterable[T], total: int, description: str
) -> Generator[T, None, None]:
    """Yield `values` and report progress toward `total`, if the INFO log level is enabled."""
    if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        yield from progress.track(values, description, total, console=console, transient=True)
        return
    last_log_time = time.monotonic()
    for completed_count, value in enumerate(values, 1):
        yield value
        if time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            logger.info(f"{description}: {completed_count:,} of {total:,}")


def track_bytes(
    chunks: Iterable[bytes], offset: int, total: int | None, description: str
) -> Generator[bytes, None, None]:
    """Yield `chunks` and report the progress of a transfer, if the INFO log level is enabled.

    Args:
        chunks: The content from `offset` onward.
        offset: The number of bytes that an earlier attempt transferred.
        total: The size of the whole content, or None if it is unknown.
        description: Names the transfer.
    """
    if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
        from rich import progress
        from rich.console import Console

        columns = (progress.DownloadColumn(), progress.TransferSpeedColumn())
        with progress.Progress(
            *progress.Progress.get_default_columns(),
            *columns,
            console=Console(stderr=True),
            transient=True,
        ) as bar:
            task = bar.add_task(description, total=total, completed=offset)
            for chunk in chunks:
                yield chunk
                bar.advance(task, len(chunk))
        return
    start_time = last_log_time = time.monotonic()
    completed = offset
    for chunk in chunks:
        yield chunk
        completed += len(chunk)
        if (now := time.monotonic()) - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = now
            rate = (completed - offset) / (now - start_time)
            text = f"{completed / 1e6:,.1f} MB"
            if total:
                remaining_minutes = math.ceil((total - completed) / rate / 60)
                text += f" of {total / 1e6:,.1f} MB, {remaining_minutes} min left"
            logger.info(f"{description}: {text} ({rate / 1e6:.2f} MB/s)")
