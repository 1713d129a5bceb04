"""Idempotent, blocking writes of run states to one MLflow experiment."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self, cast

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag

from pipeline.tracking.artifacts import is_local_destination, upload_artifact
from pipeline.tracking.run_state import (
    DESCRIPTION_TAG,
    DIGEST_LENGTH,
    PARENT_KEY,
    RunState,
    RunStatus,
    compute_content_digest,
)
from pipeline.tracking.sqlite_client import open_transaction
from pipeline.tracking.store import get_database_path, is_databricks

logger = logging.getLogger(__name__)

_PLAN_TAG = "plan.id"
_KEY_TAG = "plan.key"
_PARENT_RUN_TAG = "mlflow.parentRunId"
_STATE_DIGEST_TAG = "plan.digest"
_ARTIFACT_DIGEST_TAG = "plan.artifacts"
_FAILURE_TAGS = {"reason", DESCRIPTION_TAG}

_MetricKey = tuple[str, int, int]
"""The name, the timestamp in milliseconds and the step of a metric's point."""


@dataclass
class _StoredRun:
    """A local copy of what MLflow contains for one run."""

    run_id: str
    artifact_uri: str
    status: str
    tags: dict[str, str]
    param_names: set[str]
    initial_metric_names: list[str]
    metric_keys: set[_MetricKey] | None = None
    """Read before the first write, since that takes a request for each metric."""

    @classmethod
    def from_run(cls, run: Run) -> Self:
        return cls(
            run.info.run_id,
            run.info.artifact_uri,
            run.info.status,
            dict(run.data.tags),
            set(run.data.params),
            list(run.data.metrics),
        )


def can_write_as_sql(key: str, state: RunState) -> bool:
    """Return whether this is a child run in SQLite, with only parameters, tags and metrics."""
    has_other_content = (
        state.artifacts or state.experiment_tags or state.model or state.child_plan_id
    )
    return key != PARENT_KEY and not has_other_content and get_database_path() is not None


class RunWriter:
    """Writes the parent and child runs of one plan, reusing those that the experiment has.

    Discard the writer after an exception: a request may have succeeded although its response was
    lost, so the writer's copy of the store may be stale.
    """

    def __init__(
        self, client: MlflowClient, experiment_id: str, plan_id: str, dataset: Dataset
    ) -> None:
        self._client, self._experiment_id = client, experiment_id
        self._plan_id, self._dataset = plan_id, dataset
        self._runs = {
            run.data.tags[_KEY_TAG]: _StoredRun.from_run(run) for run in self._iter_runs(plan_id)
        }

    @property
    def has_parent_run(self) -> bool:
        return PARENT_KEY in self._runs

    def write(self, key: str, state: RunState) -> None:
        """Make the run with `key` equal to `state`. The parent run must be written first."""
        if key not in self._runs:
            self._runs[key] = self._create_run(key, state)
        run, digest = self._runs[key], state.compute_digest()
        if run.tags.get(_STATE_DIGEST_TAG) == digest:
            return
        if run.tags.get(_STATE_DIGEST_TAG):
            # After a crash below, the run must not match the digest of its previous state.
            self._set_tag(run, _STATE_DIGEST_TAG, "")
        self._log_values(run, state)
        self._log_artifacts(run, state)
        for name, value in state.experiment_tags.items():
            self._client.set_experiment_tag(self._experiment_id, name, value)
        if state.child_plan_id:
            for child in self._iter_runs(state.child_plan_id, PARENT_KEY):
                self._client.set_tag(child.info.run_id, _PARENT_RUN_TAG, run.run_id)
        self._set_status(run, state.status)
        if state.model and is_databricks():
            logger.warning(
                "The model is not registered, because Unity Catalog is not supported. It is in "
                "the run's artifacts, as best/."
            )
        elif state.model:
            # Imported here because mlflow.pyfunc is slow to import, and only needed at the end.
            from pipeline.tracking.registry import register_model

            register_model(self._client, run.run_id, state.model)
        if state.status != RunStatus.RUNNING:
            self._set_tag(run, _STATE_DIGEST_TAG, digest)

    def write_as_sql(self, states: Mapping[str, RunState]) -> None:
        """Write all of `states` or none of them, in one transaction. See `can_write_as_sql`."""
        mlflow_client, database_path = self._client, get_database_path()
        assert database_path
        try:
            with open_transaction(database_path) as sql_client:
                self._client = cast("MlflowClient", sql_client)
                for key, state in states.items():
                    self.write(key, state)
        finally:
            self._client = mlflow_client

    def _iter_runs(self, plan_id: str, key: str | None = None) -> Iterator[Run]:
        query, page_token = f"tags.`{_PLAN_TAG}` = '{plan_id}'", None
        query += f" AND tags.`{_KEY_TAG}` = '{key}'" if key else ""
        while True:
            page = self._client.search_runs([self._experiment_id], query, page_token=page_token)
            yield from page
            if not (page_token := page.token):
                return

    def _create_run(self, key: str, state: RunState) -> _StoredRun:
        tags = state.tags | {_PLAN_TAG: self._plan_id, _KEY_TAG: key}
        if key != PARENT_KEY:
            tags[_PARENT_RUN_TAG] = self._runs[PARENT_KEY].run_id
        run = self._client.create_run(self._experiment_id, tags=tags, run_name=state.name)
        return _StoredRun.from_run(run)

    def _log_values(self, run: _StoredRun, state: RunState) -> None:
        """Log the dataset, parameters, metrics and tags that the run does not have yet."""
        if run.metric_keys is None:
            self._client.log_inputs(run.run_id, [DatasetInput(self._dataset)])
            run.metric_keys = self._read_metric_keys(run)
        # MLflow rejects a changed parameter, and duplicates a point whose value was rounded anew.
        params = [Param(*item) for item in state.params.items() if item[0] not in run.param_names]
        points = {
            (point.name, round(point.timestamp * 1000), point.step): point.value
            for point in state.metrics
        }
        metrics = [
            Metric(name, value, timestamp, step)
            for (name, timestamp, step), value in points.items()
            if (name, timestamp, step) not in run.metric_keys
        ]
        tags = {name: value for name, value in state.tags.items() if run.tags.get(name) != value}
        self._client.log_batch(run.run_id, metrics, params, [RunTag(*tag) for tag in tags.items()])
        run.tags |= tags
        run.param_names |= state.params.keys()
        run.metric_keys |= points.keys()
        is_retry = "reason" in run.tags and "reason" not in state.tags
        if is_retry:
            for name in (run.tags.keys() & _FAILURE_TAGS) - state.tags.keys():
                self._client.delete_tag(run.run_id, name)
                del run.tags[name]

    def _read_metric_keys(self, run: _StoredRun) -> set[_MetricKey]:
        return {
            (name, metric.timestamp, metric.step)
            for name in run.initial_metric_names
            for metric in self._client.get_metric_history(run.run_id, name)
        }

    def _log_artifacts(self, run: _StoredRun, state: RunState) -> None:
        include_images = state.upload_images or is_local_destination(run.artifact_uri)
        digest = compute_content_digest(item.path for item in state.artifacts)[:DIGEST_LENGTH]
        digest += "" if include_images else "-without-images"
        if state.artifacts and run.tags.get(_ARTIFACT_DIGEST_TAG) != digest:
            for artifact in state.artifacts:
                upload_artifact(self._client, run.run_id, artifact, include_images=include_images)
            self._set_tag(run, _ARTIFACT_DIGEST_TAG, digest)

    def _set_status(self, run: _StoredRun, status: RunStatus) -> None:
        if status == run.status:
            return
        if status == RunStatus.RUNNING:
            self._client.update_run(run.run_id, status.value)
        else:
            self._client.set_terminated(run.run_id, status.value)
        run.status = status

    def _set_tag(self, run: _StoredRun, name: str, value: str) -> None:
        self._client.set_tag(run.run_id, name, value)
        run.tags[name] = value
