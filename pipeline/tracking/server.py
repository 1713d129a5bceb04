"""The body of `pipeline.ui`: a single-user MLflow server on the loopback interface."""

import logging
import os
import socket
import subprocess
import sys
import time

from mlflow import MlflowException

from pipeline.core.errors import RunError, UserError
from pipeline.tracking.saved_view import list_saved_views
from pipeline.tracking.server_errors import translate_authentication_error
from pipeline.tracking.store import (
    get_experiment_url,
    get_tracking_uri,
    is_server,
    open_existing_store,
)

logger = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_MAX_LISTED_VIEWS = 8


def serve_ui(port: int) -> None:
    """Serve the store on `port` until interrupted, and print its URLs once they respond.

    If the store is already a server, only print the URLs.

    Raises:
        UserError: If `port` is in use, or the store is missing, unreadable or empty.
        RunError: If the server exits with an error.
    """
    if is_server():
        print(_format_urls(port))
        return
    if _is_port_open(port):
        raise UserError(
            f"port {port} is in use, perhaps by another MLflow server. Stop that process, or pass "
            "a different --port."
        )
    urls = _format_urls(port)
    logger.info("Starting MLflow. Ctrl-C stops it.")
    # One worker and no job runner need a sixth of the default's memory.
    environment = os.environ | {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_BACKEND_STORE_URI": get_tracking_uri(),
        "PYTHONWARNINGS": "ignore",
    }
    command = [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port)]
    command += ["--workers", "1", "--uvicorn-opts", "--log-level warning"]
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as server:
        try:
            while server.poll() is None and not _is_port_open(port):
                time.sleep(0.1)
            if server.returncode is None:
                print(urls, flush=True)
            if status := server.wait():
                raise RunError(f"the MLflow server exited with status {status}. See its log above.")
        finally:
            server.terminate()


def _is_port_open(port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex((_HOST, port)) == 0


def _format_urls(port: int) -> str:
    """List the views of the latest searches and trainings, and then each experiment."""
    try:
        experiments = open_existing_store().search_experiments()
    except MlflowException as error:
        raise translate_authentication_error(error) or UserError(
            f"cannot read the MLflow store ({error.error_code}). Check MLFLOW_TRACKING_URI, and "
            "that its server is running."
        ) from error
    views, experiment_entries = [], []
    for experiment in experiments:
        if experiment.name != "Default":
            url = get_experiment_url(experiment.experiment_id, port)
            views += [(view, experiment.name, url) for view in list_saved_views(experiment.tags)]
            experiment_entries.append((f"All runs on {experiment.name}", url))
    if not experiment_entries:
        raise UserError("the MLflow store has no runs yet. Run a search or a training first.")
    view_entries = [
        (f"{view.name} on {experiment_name}", view.get_url(url))
        for view, experiment_name, url in sorted(views, reverse=True)[:_MAX_LISTED_VIEWS]
    ]
    return "\n".join(f"{title}:\n  {url}" for title, url in view_entries + experiment_entries)
