"""Progress on standard error: a log line for each event, and a live bar on a terminal."""

import logging
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

logger = logging.getLogger(__name__)

_STATUS_LOG_INTERVAL_SECONDS = 30


def format_duration(seconds: float) -> str:
    """Format as `45s`, `3m05s` or `1h30m`. A negative duration counts as zero."""
    minutes, remainder = divmod(round(max(seconds, 0)), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{remainder:02}s" if minutes else f"{remainder}s"


class Progress:
    """A context manager that shows the remaining time. Set `expected_end_time` to update it."""

    def __init__(self, start_time: float, expected_end_time: float) -> None:
        self.expected_end_time = expected_end_time
        self._start_time = start_time
        self._status = ""
        self._last_log_time = time.time()
        self._console = Console(stderr=True)
        self._live = Live(
            console=self._console,
            get_renderable=self._render_bar,
            refresh_per_second=1,
            transient=True,
            redirect_stdout=False,
        )

    def __enter__(self) -> Self:
        if self._console.is_terminal and logger.isEnabledFor(logging.INFO):
            self._live.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._live.stop()

    def log_event(self, message: str, level: int = logging.INFO) -> None:
        """Log `message`, prefixed with the remaining time."""
        self._last_log_time = time.time()
        remaining = format_duration(self.expected_end_time - time.time())
        logger.log(level, f"[{remaining:>6} left] {message}")

    def set_status(self, status: str) -> None:
        """Show `status` beside the bar. Without a terminal, log it if nothing was logged lately."""
        self._status = status
        is_log_due = time.time() - self._last_log_time > _STATUS_LOG_INTERVAL_SECONDS
        if is_log_due and not self._console.is_terminal:
            self.log_event(status)

    def start_stage(self, name: str) -> None:
        """Log `name`, and make it the status."""
        self.log_event(name)
        self.set_status(name)

    def _render_bar(self) -> Table:
        now = time.time()
        total_seconds = max(self.expected_end_time, now) - self._start_time
        row = Table.grid(padding=(0, 1))
        row.add_row(
            ProgressBar(total_seconds, now - self._start_time, width=16),
            f"{format_duration(self.expected_end_time - now)} left",
            Text(self._status, no_wrap=True, overflow="ellipsis"),
        )
        return row
