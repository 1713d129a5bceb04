"""Writing runs to stores that are down, unresponsive, invalid or new."""

import socket
from dataclasses import replace

import pytest

from pipeline.core.errors import UserError
from pipeline.tracking.run_state import PARENT_KEY, MetricPoint, RunState, RunStatus
from pipeline.tracking.run_sync import RunSynchronizer
from tests.pipeline.mlflow_store import find_free_port, read_runs, run_server
from tests.support import start_module

pytestmark = pytest.mark.integration

DATASET = {"name": "it's data", "fingerprint": "f" * 64}
PARENT = RunState("search", RunStatus.FINISHED)
TRIAL = RunState("trial", RunStatus.FINISHED, {"a": "1"}, {}, [MetricPoint("score", 50, 1, 9.0)])


def publish_runs(directory, trial=TRIAL):
    synchronizer = RunSynchronizer("plan", DATASET, directory)
    synchronizer.publish(PARENT_KEY, PARENT)
    synchronizer.publish("0", trial)
    synchronizer.close()


def test_runs_missed_during_an_outage_are_written_once(project, monkeypatch, info_log):
    port = find_free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    publish_runs(project)
    assert "2 runs did not reach MLflow" in info_log.text
    with run_server("mlflow", "server", "--workers", 1, port=port, cwd=project):
        publish_runs(project)
        publish_runs(project)
    client, runs = read_runs(project)
    assert sorted(run.info.run_name for run in runs) == ["search", "trial"]
    assert sum(len(client.get_metric_history(run.info.run_id, "score")) for run in runs) == 1


def test_resumed_run_keeps_its_parameters_and_gets_no_duplicate_points(project):
    """An earlier release may have formatted a parameter, or rounded a metric, differently."""
    publish_runs(project)
    points = [MetricPoint("score", 50.01, 1, 9.0), MetricPoint("score", 60, 2, 10.0)]
    publish_runs(project, replace(TRIAL, params={"a": "1.0", "b": "2"}, metrics=points))
    client, runs = read_runs(project)
    (run,) = [run for run in runs if run.info.run_name == "trial"]
    assert run.data.params == {"a": "1", "b": "2"}
    assert [point.value for point in client.get_metric_history(run.info.run_id, "score")] == [
        50,
        60,
    ]


def test_invalid_tracking_uri_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlte:///typo.db")
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI"):
        RunSynchronizer("plan", DATASET, tmp_path)


def test_unresponsive_server_blocks_neither_startup_nor_ctrl_c(tmp_path, monkeypatch, info_log):
    monkeypatch.setattr("pipeline.tracking.run_sync._TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{listener.getsockname()[1]}")
        synchronizer = RunSynchronizer("plan", DATASET, tmp_path)
        synchronizer.publish(PARENT_KEY, PARENT)
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            synchronizer.close()
        # Had either call waited for the request to time out, that would be the cause.
        assert "1 runs did not reach MLflow (no response)" in info_log.text
    synchronizer.close()


def test_concurrent_processes_share_one_new_database(tmp_path):
    code = "from pipeline.tracking.store import open_experiment; print(open_experiment('data')[1])"
    (tmp_path / "open_store.py").write_text(code)
    (tmp_path / ".mlflow.db.killed.partial").write_text("from a process killed during migrations")
    processes = [start_module("open_store", cwd=tmp_path) for _ in range(2)]
    assert [process.communicate()[0] for process in processes] == ["1\n", "1\n"]
    assert not list(tmp_path.glob("*.partial"))
