"""Searches whose study database, MLflow server or disk is shared, unavailable or full."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from pipeline.tuning.study_storage import URL_VARIABLE
from tests.pipeline.mlflow_store import find_free_port, read_runs, run_server
from tests.pipeline.tuning.search_process import (
    TRIAL_FINISHED_PATTERN,
    build_search_command,
    parse_finished_trials,
    read_result,
    read_until,
)
from tests.support import ROOT, run_module, start_module

pytestmark = [pytest.mark.integration, pytest.mark.slow]

PASSWORD = "c0rrect-h0rse"
# Mounts a 20 MB disk at $0. Then, for each line of input, runs "$@" and prints its exit status.
SMALL_DISK_SCRIPT = """
mount -t tmpfs -o size=20m none "$0" && echo mounted || exit
while read -r _; do "$@" 2>&1; echo "status $?"; done
"""


class PostgresServer:
    """A new PostgreSQL cluster in `directory`, on a loopback port."""

    def __init__(self, bin_directory, directory):
        self._bin_directory, self._directory = bin_directory, directory
        self._port = find_free_port()
        self.url = f"postgresql://me:{PASSWORD}@127.0.0.1:{self._port}/postgres"
        # PostgreSQL does not run as root.
        self._user = "nobody" if os.getuid() == 0 else None
        if self._user:
            shutil.chown(directory, self._user)
        (directory / "password").write_text(PASSWORD)
        self._run_program("initdb", "-U", "me", "--pwfile=password", "-A", "scram-sha-256", "-N")

    def start(self):
        options = f"-p {self._port} -k {self._directory}"
        self._run_program("pg_ctl", "-l", "log", "-o", options, "start")

    def stop(self):
        self._run_program("pg_ctl", "-m", "immediate", "stop")

    def _run_program(self, name, *arguments):
        command = [self._bin_directory / name, "-D", "data", *arguments]
        subprocess.run(
            command, cwd=self._directory, user=self._user, check=True, stdout=subprocess.DEVNULL
        )


@pytest.fixture
def postgres():
    debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not (initdb := shutil.which("initdb") or next(iter(debian_paths), None)):
        pytest.skip("PostgreSQL's initdb is not installed")
    # Not under tmp_path, which only the current user can enter.
    with tempfile.TemporaryDirectory() as directory:
        server = PostgresServer(Path(initdb).resolve().parent, Path(directory))
        server.start()
        try:
            yield server
        finally:
            with suppress(subprocess.CalledProcessError):
                server.stop()


def test_a_search_resumes_after_outages_of_postgres_and_mlflow(blobs, postgres, tmp_path):
    port, mlflow_directory = find_free_port(), tmp_path / "mlflow"
    mlflow_directory.mkdir()
    env = {
        URL_VARIABLE: postgres.url,
        "MLFLOW_TRACKING_URI": f"http://me:{PASSWORD}@127.0.0.1:{port}",
    }
    command = [*build_search_command(blobs, episode_count=180), "--trials", 8, "--out", "out"]

    def run_mlflow_server():
        return run_server("mlflow", "server", "--workers", 1, port=port, cwd=mlflow_directory)

    with ExitStack() as stack:
        with run_mlflow_server():
            driver = stack.enter_context(start_module(*command, cwd=tmp_path, env=env))
            stack.callback(driver.kill)
            output = read_until(driver.stderr, TRIAL_FINISHED_PATTERN)
        output += read_until(driver.stderr, TRIAL_FINISHED_PATTERN)
        postgres.stop()
        output += driver.stderr.read()
        assert driver.wait() == 1
    assert "cannot be written" in output and "did not reach MLflow" in output

    rejected = run_module(*command, cwd=tmp_path, env=env | {URL_VARIABLE: None}, status=2)
    assert "was stored in postgresql://127.0.0.1" in rejected.stderr

    postgres.start()
    with start_module(*command, cwd=tmp_path, env=env) as driver:
        output += read_until(driver.stderr, "does not answer")
        with run_mlflow_server():
            output += "".join(driver.communicate(timeout=600))
            assert driver.returncode == 0, output
            # This uploads the runs if the search finished before the server had started.
            output += run_module(*command, cwd=tmp_path, env=env).stdout

    assert sorted(parse_finished_trials(output)) == list(range(8))
    assert not (tmp_path / "out/study.db").exists()
    _, runs = read_runs(mlflow_directory)
    assert len(runs) == 9 and "RUNNING" not in {run.info.status for run in runs}
    assert list(mlflow_directory.rglob("report.html"))
    assert PASSWORD not in output + rejected.stderr and "Traceback" not in output
    for path in tmp_path.rglob("*"):
        assert not path.is_file() or PASSWORD.encode() not in path.read_bytes(), path


def test_two_searches_can_initialize_the_same_databases_concurrently(blobs, postgres, tmp_path):
    command, env = [*build_search_command(blobs), "--trials", 1], {URL_VARIABLE: postgres.url}
    drivers = [start_module(*command, "--out", name, cwd=tmp_path, env=env) for name in ("a", "b")]
    for driver in drivers:
        _, stderr = driver.communicate(timeout=600)
        assert driver.returncode == 0 and "did not reach" not in stderr, stderr
    assert [run.info.status for run in read_runs(tmp_path)[1]] == ["FINISHED"] * 4


def test_a_full_disk_aborts_the_search_without_failing_a_trial(blobs, tmp_path):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    command = [*build_search_command(blobs, episode_count=180), "--trials", 6, "--out", "disk/out"]
    unshare_command = ["unshare", "--map-root-user", "--mount", "sh", "-c", SMALL_DISK_SCRIPT]
    with subprocess.Popen(
        [*unshare_command, mount_point, sys.executable, "-m", *map(str, command)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
    ) as shell:
        if shell.stdout.readline() != "mounted\n":
            pytest.skip("cannot create a mount namespace")
        disk_directory = Path(f"/proc/{shell.pid}/root{mount_point}")
        filler_path = disk_directory / "filler"

        shell.stdin.write("\n")
        output = read_until(shell.stdout, TRIAL_FINISHED_PATTERN)
        with filler_path.open("wb", buffering=0) as filler_file:
            # Keep writing, because the search frees space when it prunes checkpoints.
            while psutil.Process(shell.pid).children():
                with suppress(OSError):
                    filler_file.write(bytes(2**20))
                time.sleep(0.01)
        output += read_until(shell.stdout, r"status \d+")
        assert output.endswith("status 1\n"), output
        assert "is full" in output and "Traceback" not in output, output

        filler_path.unlink()
        shell.stdin.write("\n")
        output += read_until(shell.stdout, r"status \d+")
        assert output.endswith("status 0\n"), output
        trials = read_result(disk_directory)["trials"]

    finished_numbers = parse_finished_trials(output)
    assert len(finished_numbers) == len(set(finished_numbers))
    assert len(trials) == 6 and {trial["state"] for trial in trials} <= {"complete", "stopped"}
