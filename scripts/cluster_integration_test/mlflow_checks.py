"""Query MLflow from the client host: through the SSH tunnel, and in a fetched store."""

import json
from typing import Any

from scripts.cluster_integration_test.hosts import Host, HostProcess

_SERVER_ADDRESS = "127.0.0.1:5000"
_CHECK_STORE_SCRIPT = """\
import sys
from pathlib import Path
import mlflow

mlflow.set_tracking_uri("sqlite:///mlflow.db")
client = mlflow.MlflowClient()
run_directory, expected_run_count = Path(sys.argv[1]), int(sys.argv[2])
experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
runs = client.search_runs(experiment_ids, order_by=["start_time"])
assert len(runs) == expected_run_count, len(runs)
parent_run_id = next(run.info.run_id for run in runs if "mlflow.parentRunId" not in run.data.tags)
(weights_path,) = (run_directory / "best").glob("*.safetensors")
artifact_path = client.download_artifacts(parent_run_id, f"best/{weights_path.name}")
assert Path(artifact_path).read_bytes() == weights_path.read_bytes()
(version,) = client.search_model_versions(f"run_id = '{parent_run_id}'")
model_path = mlflow.artifacts.download_artifacts(f"models:/{version.name}/{version.version}")
assert next(Path(model_path).rglob(weights_path.name)).read_bytes() == weights_path.read_bytes()
"""


def list_runs_through_tunnel(client: Host, ui_process: HostProcess) -> list[dict[str, Any]]:
    """Wait until `ui_process` serves MLflow on `client`, and return every run from its REST API."""

    def post_request(endpoint: str, body: dict[str, Any]) -> Any:
        options = ["--silent", "--fail", "--header", "Content-Type: application/json"]
        url = f"{_SERVER_ADDRESS}/api/2.0/mlflow/{endpoint}"
        response = client.run_command("curl", *options, "--data", json.dumps(body), url)
        return json.loads(response.stdout)

    health_check = f"curl --silent {_SERVER_ADDRESS}/health || true"
    ui_process.wait_until(
        "MLflow responds", lambda: client.run_command("sh", "-c", health_check).stdout
    )
    link = f"http://{_SERVER_ADDRESS}/#/experiments/"
    ui_process.wait_until("it prints links", lambda: link in ui_process.stdout_path.read_text())
    experiments = post_request("experiments/search", {"max_results": 100})["experiments"]
    experiment_ids = [experiment["experiment_id"] for experiment in experiments]
    return list(post_request("runs/search", {"experiment_ids": experiment_ids})["runs"])


def check_fetched_store(
    client: Host, fetch_directory: str, run_directory: str, expected_run_count: int
) -> None:
    """Assert that the fetched MLflow store has the first search's model, logged and registered.

    Args:
        client: The host that ran `fetch`.
        fetch_directory: The output of `fetch`, relative to the client's home directory.
        run_directory: The first search's `--out`, relative to `fetch_directory`.
        expected_run_count: The number of MLflow runs, counting both searches and trials.
    """
    client.run_command(
        *("env", "MLFLOW_DISABLE_TELEMETRY=true", "MLFLOW_MODEL_CATALOG_URI="),
        *("python", "-c", _CHECK_STORE_SCRIPT, run_directory, str(expected_run_count)),
        cwd=fetch_directory,
    )
