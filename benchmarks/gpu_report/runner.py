"""Running the parts of the report as child processes, and writing their output as it arrives."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.subprocesses import PROJECT_DIRECTORY

PASSED = "passed"
_POLL_INTERVAL_SECONDS = 0.2
TERMINATION_TIMEOUT_SECONDS = 5
_MIN_SECONDS_TO_START = 10
_FAILURE_TAIL_LINES, _SUCCESS_TAIL_LINES = 40, 8
_MAX_LINE_LENGTH = 240


@dataclass(frozen=True)
class Part:
    """One section of the report."""

    name: str
    title: str
    arguments: Sequence[str]
    """The arguments of `python`."""
    timeout_seconds: float
    prints_markdown: bool = True
    """If False, the report includes only the last lines of standard output."""


def _format_tail(path: Path, line_count: int) -> str:
    lines = path.read_text(errors="replace").strip().splitlines()[-line_count:]
    return (
        "\n".join(["````", *(line[:_MAX_LINE_LENGTH] for line in lines), "````"]) if lines else ""
    )


class PartRun:
    """The process, the status and the log files of one part."""

    def __init__(self, part: Part, log_directory: Path) -> None:
        self.part = part
        self.status = "not started"
        self.elapsed_seconds = 0.0
        self._stdout_path = log_directory / f"{part.name}.stdout.txt"
        self._stderr_path = log_directory / f"{part.name}.stderr.txt"
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, environment: Mapping[str, str], deadline: float) -> None:
        """Start the part in a new process group, unless `deadline` (monotonic) is too close."""
        self._start_time = time.monotonic()
        if deadline - self._start_time < _MIN_SECONDS_TO_START:
            self.status = "not run: the overall time limit was reached"
            return
        self._deadline = min(deadline, self._start_time + self.part.timeout_seconds)
        with self._stdout_path.open("w") as stdout, self._stderr_path.open("w") as stderr:
            self._process = subprocess.Popen(
                [sys.executable, *self.part.arguments],
                cwd=PROJECT_DIRECTORY,
                env={**environment, "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                process_group=0,
            )
        self.status = "running"

    def poll(self) -> bool:
        """Update the status, enforce the timeout, and return whether the part is still running."""
        if self._process is None:
            return False
        self.elapsed_seconds = time.monotonic() - self._start_time
        if (exit_status := self._process.poll()) is not None:
            self.stop(f"failed with exit status {exit_status}" if exit_status else PASSED)
        elif time.monotonic() > self._deadline:
            self.stop("timed out")
        return self._process is not None

    def stop(self, status: str) -> None:
        """If the part is running, end its whole process group and record `status`."""
        if (process := self._process) is None:
            return
        self._process, self.status = None, status
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(TERMINATION_TIMEOUT_SECONDS)
            os.killpg(process.pid, signal.SIGKILL)

    def format_section(self) -> str:
        """Return the part's section of the report, with its output so far."""
        heading = f"## {self.part.title}"
        if not self._stdout_path.exists():
            return f"{heading}\n\nStatus: {self.status}."
        command = shlex.join(["python", *self.part.arguments])
        line_count = _SUCCESS_TAIL_LINES if self.status == PASSED else _FAILURE_TAIL_LINES
        stdout = self._stdout_path.read_text(errors="replace").strip()
        stderr_tail = _format_tail(self._stderr_path, line_count)
        paragraphs = [
            heading,
            f"Status: {self.status} ({self.elapsed_seconds:.0f} s). Command: `{command}`",
            stdout if self.part.prints_markdown else _format_tail(self._stdout_path, line_count),
            stderr_tail and f"Last lines of standard error:\n\n{stderr_tail}",
        ]
        return "\n\n".join(filter(None, paragraphs))


class Report:
    """A Markdown file that is rewritten while its parts run.

    Args:
        path: The file to write.
        introduction: The Markdown that precedes the summary table.
        stages: The parts, in order. Those of one stage run concurrently.
        log_directory: An existing directory for the complete output of each part.
    """

    def __init__(
        self, path: Path, introduction: str, stages: Sequence[Sequence[Part]], log_directory: Path
    ) -> None:
        self._path, self._introduction = path, introduction
        self._stages = [[PartRun(part, log_directory) for part in stage] for stage in stages]
        self.runs = [run for stage in self._stages for run in stage]

    def run_parts(self, environment: Mapping[str, str], deadline: float) -> None:
        """Run every stage, whatever the outcome of earlier ones, until `deadline` (monotonic)."""
        try:
            for stage in self._stages:
                for run in stage:
                    run.start(environment, deadline)
                while sum(run.poll() for run in stage):
                    self._write_file()
                    time.sleep(_POLL_INTERVAL_SECONDS)
                for run in stage:
                    print(
                        f"{run.part.name}: {run.status} ({run.elapsed_seconds:.0f} s)", flush=True
                    )
        finally:
            for run in self.runs:
                run.stop("interrupted")
            self._write_file()

    def _write_file(self) -> None:
        rows = [f"| {r.part.name} | {r.status} | {r.elapsed_seconds:.0f} |" for r in self.runs]
        summary = "\n".join(["| Part | Status | Seconds |", "|---|---|---|", *rows])
        sections = [self._introduction, summary, *(run.format_section() for run in self.runs)]
        partial_path = self._path.with_name(f".{self._path.name}.partial")
        partial_path.write_text("\n\n".join(sections) + "\n")
        partial_path.replace(self._path)
