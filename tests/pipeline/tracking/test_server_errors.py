"""Authentication failures and Databricks' experiment names, against a mock server."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from pipeline import UserError, load_model
from pipeline.tracking.run_state import PARENT_KEY, RunState, RunStatus
from pipeline.tracking.run_sync import RunSynchronizer
from pipeline.tracking.server import serve_ui
from pipeline.tracking.store import get_experiment_url, open_existing_store

pytestmark = pytest.mark.integration

DATASET = {"name": "photos", "fingerprint": "f" * 64}
PASSWORD = "c0rrect-h0rse"


class MockHandler(BaseHTTPRequestHandler):
    """Has every experiment and no runs. Responds with `server.refusal` if that is set."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        names = parse_qs(urlsplit(self.path).query).get("experiment_name", [])
        self.server.experiment_names += names
        experiment = {"experiment_id": "7", "lifecycle_stage": "active"}
        body = json.dumps({"experiment": experiment} if names else {})
        status, body = self.server.refusal or (200, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.refusal, server.experiment_names = None, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url.replace("//", f"//me:{PASSWORD}@"))
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "refusal",
    [
        (401, "You are not authenticated."),
        (403, '{"error_code": "PERMISSION_DENIED", "message": "Permission denied"}'),
        (401, '{"detail": "the JSON of a gateway"}'),
    ],
)
def test_rejected_credentials_are_an_authentication_error(server, tmp_path, refusal):
    server.refusal = refusal
    for call in (
        lambda: RunSynchronizer("plan", DATASET, tmp_path),
        lambda: load_model("models:/photos@champion"),
        lambda: serve_ui(port=5000),
    ):
        with pytest.raises(UserError, match=f"authentication .* HTTP {refusal[0]}") as error:
            call()
        assert "MLFLOW_TRACKING_TOKEN" in str(error.value) and PASSWORD not in str(error.value)


def test_gateway_error_is_an_outage(server, tmp_path, info_log):
    server.refusal = (404, '{"detail": "no backend"}')
    RunSynchronizer("plan", DATASET, tmp_path).close()
    assert "does not answer" in info_log.text and "authentication" not in info_log.text


def test_credentials_that_expire_are_reported_once_and_before_the_end(server, tmp_path, info_log):
    synchronizer = RunSynchronizer("plan", DATASET, tmp_path)
    server.refusal = (401, "expired")
    synchronizer.publish(PARENT_KEY, RunState("search", RunStatus.RUNNING))
    deadline = time.monotonic() + 60
    while "HTTP 401" not in info_log.text:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    synchronizer.close()
    assert info_log.text.count("Runs are not being sent") == 1


def test_experiment_name_variable_is_honored(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
    RunSynchronizer("plan", DATASET, project).close()
    names = {experiment.name for experiment in open_existing_store().search_experiments()}
    assert names == {"Default", "team"}


def test_databricks_needs_an_absolute_experiment_path(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
    monkeypatch.setenv("DATABRICKS_HOST", server.url)
    monkeypatch.setenv("DATABRICKS_TOKEN", "mock-token")
    with pytest.raises(UserError, match="MLFLOW_EXPERIMENT_NAME=/Users/YOUR_EMAIL/photos"):
        RunSynchronizer("plan", DATASET, tmp_path)

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Users/me/photos")
    synchronizer = RunSynchronizer("plan", DATASET, tmp_path)
    synchronizer.close()
    assert server.experiment_names == ["/Users/me/photos"]
    assert get_experiment_url(synchronizer.experiment_id).startswith(
        f"{server.url}/ml/experiments/7"
    )
