"""Detached jobs on the head: processes that outlive the SSH connection that started them."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from pipeline.core.errors import RunError

# Runs a command and writes its exit code to the file $1. The trap lets the shell survive a SIGTERM
# to the process group, so that it also records the exit code of a stopped job.
_WRAPPER_SCRIPT = 'trap : TERM; exit_file=$1; shift; "$@" < /dev/null; echo $? > "$exit_file"'
_METADATA_FILE = "search.json"
_POLL_INTERVAL_SECONDS = 0.2
_STOP_TIMEOUT_SECONDS = 60


def _get_jobs_directory() -> Path:
    return Path.home() / "fewshot-search" / "searches"


class DetachedJob:
    """A handle on one job, which need not have been started.

    All state is in files under `directory`, because each request runs in a new agent process.
    Their names are a stored format: a job can outlive an upgrade of the head.
    """

    def __init__(self, job_id: str) -> None:
        self.id = job_id
        self.directory = _get_jobs_directory() / job_id
        self.stdout_path = self.directory / "output.txt"
        self.stderr_path = self.directory / "log.txt"
        self._metadata_path = self.directory / _METADATA_FILE
        self._exit_code_path = self.directory / "status"
        self._read_marker_path = self.directory / "seen"
        self._liveness_lock_path = self.directory / "alive"

    @property
    def title(self) -> str:
        return str(json.loads(self._metadata_path.read_bytes())["title"])

    @property
    def process_group_id(self) -> int:
        return int(json.loads(self._metadata_path.read_bytes())["group"])

    @property
    def is_running(self) -> bool:
        """Whether the job holds its liveness lock, which unlike a PID cannot become stale."""
        if not self._metadata_path.exists():
            return False
        with self._liveness_lock_path.open() as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    @property
    def exit_code(self) -> int | None:
        """The job's exit code, or None if it is running, was killed or was never started."""
        text = self._exit_code_path.read_text() if self._exit_code_path.exists() else ""
        return int(text) if text else None

    @property
    def has_unread_output(self) -> bool:
        """Whether the job is running, or has exited without a client receiving its exit code."""
        return self.is_running or (
            self.exit_code is not None and not self._read_marker_path.exists()
        )

    def mark_output_read(self) -> None:
        """Clear `has_unread_output`, so that the same command starts the job again."""
        self._read_marker_path.touch()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold an exclusive lock, so that two connections cannot both start this job."""
        # Owner-only, because a job's arguments and output can contain passwords.
        self.directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.directory.parent / f"{self.id}.lock"):
            yield

    def start(self, title: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Start `command` in a new session in the home directory. The caller must hold `lock()`.

        Args:
            title: The description that `status` lists.
            command: The program and its arguments.
            environment: Variables to add to this process's environment.
        """
        self.directory.mkdir(exist_ok=True)
        self._exit_code_path.unlink(missing_ok=True)
        self._read_marker_path.unlink(missing_ok=True)
        with (
            self._liveness_lock_path.open("w") as lock_file,
            self.stdout_path.open("wb") as stdout,
            self.stderr_path.open("wb") as stderr,
        ):
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            # The lock is passed as the wrapper's stdin, which the command does not inherit, so an
            # orphaned child process cannot keep it.
            process = subprocess.Popen(
                ["bash", "-c", _WRAPPER_SCRIPT, "search", str(self._exit_code_path), *command],
                cwd=Path.home(),
                env=os.environ | environment,
                stdin=lock_file,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self._metadata_path.write_text(json.dumps({"title": title, "group": process.pid}))

    def follow_output(self) -> int:
        """Copy the job's stdout and stderr, from the start, to this process's until the job ends.

        Returns:
            The job's exit code.

        Raises:
            RunError: The job was killed before it could record an exit code.
        """
        with self.stdout_path.open("rb") as stdout, self.stderr_path.open("rb") as stderr:
            while True:
                # Checked before copying, so that the last iteration copies all remaining output.
                was_running = self.is_running
                for source, target in ((stderr, sys.stderr.buffer), (stdout, sys.stdout.buffer)):
                    shutil.copyfileobj(source, target)
                    target.flush()
                if not was_running:
                    break
                time.sleep(_POLL_INTERVAL_SECONDS)
        if (exit_code := self.exit_code) is None:
            raise RunError(
                f"search {self.id} was killed on the head. Run the same command to resume it."
            )
        return exit_code

    def stop(self) -> None:
        """Send SIGTERM to the job's process group and wait for the job to exit.

        Raises:
            RunError: The job is still running after the timeout.
        """
        os.killpg(self.process_group_id, signal.SIGTERM)
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        while self.is_running:
            if time.monotonic() > deadline:
                raise RunError(
                    f"search {self.id} is still running {_STOP_TIMEOUT_SECONDS} s after SIGTERM. "
                    "Check it again with `status`."
                )
            time.sleep(_POLL_INTERVAL_SECONDS)
        self.mark_output_read()


def list_jobs() -> list[DetachedJob]:
    """Return every job that was started on this head, in order of its latest start."""
    metadata_paths = _get_jobs_directory().glob(f"*/{_METADATA_FILE}")
    return [
        DetachedJob(path.parent.name)
        for path in sorted(metadata_paths, key=lambda path: path.stat().st_mtime)
    ]
