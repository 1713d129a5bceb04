"""Helpers that read an MLflow store, and run servers on the loopback interface."""

import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

from mlflow import MlflowClient

from tests.support import start_module

STARTUP_TIMEOUT_SECONDS = 180


def read_runs(directory):
    """Return a client of `directory`/mlflow.db, and the runs of all its experiments."""
    client = MlflowClient(f"sqlite:///{directory}/mlflow.db")
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    return client, client.search_runs(experiment_ids)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch_url(url):
    """Return the response body, bypassing any proxy."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=30) as response:
        return response.read()


@contextmanager
def run_server(*command, port, cwd):
    """Run `python -m COMMAND --port PORT`, and yield the process once /health responds."""
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_TRACKING_URI": None}
    options = {"stderr": subprocess.DEVNULL, "start_new_session": True}
    if command[0] == "mlflow":
        # Its access log would fill a pipe that nothing reads, and block the server.
        options["stdout"] = subprocess.DEVNULL
    with start_module(*command, "--port", port, cwd=cwd, env=env, **options) as server:
        try:
            _wait_until_healthy(server, port)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _wait_until_healthy(server, port):
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while True:
        assert server.poll() is None, f"the server exited with status {server.returncode}"
        assert time.monotonic() < deadline, f"nothing responds on port {port}"
        with suppress(OSError):
            fetch_url(f"http://127.0.0.1:{port}/health")
            return
        time.sleep(0.2)
