"""The `MlflowClient` calls that write a trial's run, as plain SQL in one SQLite transaction.

MLflow's client spends several ORM sessions on each call. The rows here are the same as its rows,
which tests/pipeline/tracking/test_sqlite_client.py verifies.
"""

import math
import sqlite3
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from mlflow.entities import DatasetInput, Metric, Param, Run, RunData, RunInfo, RunTag
from mlflow.utils.uri import append_to_uri_path
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH, MAX_TAG_VAL_LENGTH, _validate_metric_name

_BUSY_TIMEOUT_SECONDS = 20
_NAME_TAG = "mlflow.runName"
_INSERT_RUN = """
    INSERT INTO runs (run_uuid, name, experiment_id, artifact_uri, start_time, status, user_id,
        lifecycle_stage, source_type, source_name, source_version, entry_point_name)
    VALUES (?, ?, ?, ?, ?, 'RUNNING', ?, 'active', 'UNKNOWN', '', '', '')"""
_SELECT_DATASET = """
    SELECT dataset_uuid FROM datasets JOIN runs USING (experiment_id)
    WHERE run_uuid = ? AND datasets.name = ? AND digest = ?"""
_INSERT_INPUT = """
    INSERT OR IGNORE INTO inputs
    (input_uuid, source_id, destination_id, source_type, destination_type)
    VALUES (?, ?, ?, 'DATASET', 'RUN')"""
_METRIC_ROW = "(run_uuid, key, step, timestamp, value, is_nan) VALUES (?, ?, ?, ?, ?, ?)"
_UPSERT_LATEST_METRIC = f"""
    INSERT INTO latest_metrics {_METRIC_ROW} ON CONFLICT (key, run_uuid) DO UPDATE
    SET (step, timestamp, value, is_nan) =
        (excluded.step, excluded.timestamp, excluded.value, excluded.is_nan)
    WHERE (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)"""

_check_metric_name = cache(_validate_metric_name)


class SqliteRunClient:
    """Each method has the arguments and the effect of `MlflowClient`'s method of that name."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def create_run(self, experiment_id: str, tags: dict[str, str], run_name: str) -> Run:
        query = (
            "SELECT artifact_location FROM experiments "
            "WHERE experiment_id = ? AND lifecycle_stage = 'active'"
        )
        (location,) = self._connection.execute(query, (int(experiment_id),)).fetchone()
        run_id, start_time = uuid.uuid4().hex, _get_time_milliseconds()
        uri, user = (
            append_to_uri_path(location, run_id, "artifacts"),
            tags.get("mlflow.user", "unknown"),
        )
        self._connection.execute(
            _INSERT_RUN, (run_id, run_name, int(experiment_id), uri, start_time, user)
        )
        run_tags = [RunTag(*item) for item in (tags | {_NAME_TAG: run_name}).items()]
        self._set_tags(run_id, run_tags)
        info = RunInfo(run_id, experiment_id, user, "RUNNING", start_time, None, "active", uri)
        return Run(info, RunData(tags=run_tags))

    def log_inputs(self, run_id: str, datasets: Sequence[DatasetInput]) -> None:
        """The experiment must have the datasets already, as it does from the parent run."""
        for item in datasets:
            row = (run_id, item.dataset.name, item.dataset.digest)
            (dataset_id,) = self._connection.execute(_SELECT_DATASET, row).fetchone()
            self._connection.execute(_INSERT_INPUT, (uuid.uuid4().hex, dataset_id, run_id))

    def log_batch(
        self,
        run_id: str,
        metrics: Sequence[Metric],
        params: Sequence[Param],
        tags: Sequence[RunTag],
    ) -> None:
        self._connection.executemany(
            "INSERT INTO params (run_uuid, key, value) VALUES (?, ?, ?)",
            [(run_id, param.key, param.value[:MAX_PARAM_VAL_LENGTH]) for param in params],
        )
        rows = []
        for metric in metrics:
            _check_metric_name(metric.key)
            is_nan, limit = math.isnan(metric.value), sys.float_info.max
            value = 0 if is_nan else min(max(float(metric.value), -limit), limit)
            rows.append((run_id, metric.key, metric.step, metric.timestamp, value, is_nan))
        self._connection.executemany(f"INSERT OR IGNORE INTO metrics {_METRIC_ROW}", rows)
        self._connection.executemany(_UPSERT_LATEST_METRIC, rows)
        self._set_tags(run_id, tags)

    def get_metric_history(self, run_id: str, key: str) -> list[Metric]:
        query = "SELECT value, is_nan, timestamp, step FROM metrics WHERE run_uuid = ? AND key = ?"
        return [
            Metric(key, math.nan if is_nan else value, timestamp, step)
            for value, is_nan, timestamp, step in self._connection.execute(query, (run_id, key))
        ]

    def set_tag(self, run_id: str, key: str, value: str) -> None:
        self._set_tags(run_id, [RunTag(key, value)])

    def delete_tag(self, run_id: str, key: str) -> None:
        self._connection.execute("DELETE FROM tags WHERE run_uuid = ? AND key = ?", (run_id, key))

    def update_run(self, run_id: str, status: str) -> None:
        self._connection.execute("UPDATE runs SET status = ? WHERE run_uuid = ?", (status, run_id))

    def set_terminated(self, run_id: str, status: str) -> None:
        statement = "UPDATE runs SET status = ?, end_time = ? WHERE run_uuid = ?"
        self._connection.execute(statement, (status, _get_time_milliseconds(), run_id))

    def _set_tags(self, run_id: str, tags: Sequence[RunTag]) -> None:
        values = {tag.key: tag.value[:MAX_TAG_VAL_LENGTH] for tag in tags}
        self._connection.executemany(
            "INSERT OR REPLACE INTO tags (run_uuid, key, value) VALUES (?, ?, ?)",
            [(run_id, *item) for item in values.items()],
        )
        if name := values.get(_NAME_TAG):
            self._connection.execute("UPDATE runs SET name = ? WHERE run_uuid = ?", (name, run_id))


@contextmanager
def open_transaction(database_path: Path) -> Iterator[SqliteRunClient]:
    """Yield a client of an existing store. Its writes are committed unless the context raises."""
    uri = f"{database_path.absolute().as_uri()}?mode=rw"
    connection = sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, uri=True)
    with closing(connection), connection:
        connection.execute("BEGIN IMMEDIATE")
        yield SqliteRunClient(connection)


def _get_time_milliseconds() -> int:
    return int(time.time() * 1000)
