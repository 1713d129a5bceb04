"""Trials' runs written as plain SQL, compared with those that `MlflowClient` writes."""

import math
import re
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from mlflow import MlflowClient

from pipeline.tracking.run_state import PARENT_KEY, MetricPoint, RunState, RunStatus
from pipeline.tracking.run_sync import RunSynchronizer
from tests.pipeline.mlflow_store import read_runs

pytestmark = pytest.mark.integration

DATASET = {"name": "data", "fingerprint": "f" * 64}
POINTS = [MetricPoint("score", 50, 2, 9.0), MetricPoint("score", 60, 1, 8.0)]
FAILED = RunState("trial", RunStatus.FAILED, {"a": "x" * 7000}, {"reason": "error"}, POINTS)
RETRIED = RunState(
    "renamed",
    RunStatus.RUNNING,
    {"a": "changed", "b": "2"},
    {"mlflow.runName": "renamed"},
    [*POINTS, MetricPoint("score", math.nan, 3, 9.5), MetricPoint("loss", -math.inf, 3, 9.5)],
)


def publish_trials(directory, plan_id, *trials):
    synchronizer = RunSynchronizer(plan_id, DATASET, directory)
    synchronizer.publish(PARENT_KEY, RunState("search", RunStatus.FINISHED))
    for number, trial in enumerate(trials):
        synchronizer.publish(str(number), trial)
    synchronizer.close()


def read_trial_rows(directory, plan_id):
    """Return every row of any table that mentions the plan's trial, without ids and times."""
    _, runs = read_runs(directory)
    (run_id,) = [
        run.info.run_id
        for run in runs
        if (run.data.tags["plan.id"], run.data.tags["plan.key"]) == (plan_id, "0")
    ]
    with closing(sqlite3.connect(directory / "mlflow.db")) as connection:
        lines = [line for line in connection.iterdump() if run_id in line]
    return sorted(re.sub(rf"[0-9a-f]{{32}}|\b\d{{13}}\b|{plan_id}", "*", line) for line in lines)


def test_the_rows_equal_those_that_mlflow_writes(project, monkeypatch):
    for state in (FAILED, RETRIED, replace(RETRIED, status=RunStatus.FINISHED)):
        with monkeypatch.context() as patch:
            patch.setattr("pipeline.tracking.run_sync.can_write_as_sql", lambda *_: False)
            publish_trials(project, "by-mlflow", state)
        with monkeypatch.context() as patch:
            if state is not FAILED:  # The parent run exists, so nothing needs MLflow's writes.
                patch.setattr(MlflowClient, "log_batch", None)
            publish_trials(project, "by-sql", state)
        assert read_trial_rows(project, "by-sql") == read_trial_rows(project, "by-mlflow")


def test_a_rejected_run_does_not_block_the_others_in_its_transaction(project, info_log):
    invalid = replace(FAILED, name="invalid", metrics=[MetricPoint("acc@1", 1, 1, 1.0)])
    publish_trials(project, "plan", FAILED, invalid, replace(FAILED, name="last"))
    assert "1 runs did not reach MLflow" in info_log.text
    _, runs = read_runs(project)
    assert sorted(run.info.run_name for run in runs if run.data.metrics) == ["last", "trial"]
