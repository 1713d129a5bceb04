"""Writes run states to MLflow from a background thread, with retries.

The run directory is the source of truth, so a failed write never stops training. It is retried,
and a later run of the same command sends whatever is still missing.
"""

import json
import logging
import sys
import threading
import time
from itertools import batched, groupby
from pathlib import Path

from mlflow.entities import Dataset

from pipeline.core.errors import UserError
from pipeline.schemas.result import DatasetIdentity
from pipeline.tracking.run_state import DIGEST_LENGTH, RunState
from pipeline.tracking.run_writer import RunWriter, can_write_as_sql
from pipeline.tracking.server_errors import format_cause, translate_authentication_error
from pipeline.tracking.store import (
    get_experiment_name,
    get_server_url,
    is_server,
    lock_store,
    open_experiment,
)

logger = logging.getLogger(__name__)

_RETRY_INTERVAL_SECONDS = 5
# Of the states that a run has within this interval, only the last is written.
_DEBOUNCE_SECONDS = 1
# How long start-up, and shutdown after Ctrl-C, wait for an unresponsive server.
_TIMEOUT_SECONDS = 4
# A transaction blocks the store's other writers.
_MAX_BATCH_SIZE = 100


class RunSynchronizer:
    """Keeps the MLflow runs of one plan equal to the latest states that were published.

    Args:
        plan_id: Identifies the runs, so that a resumed command reuses them.
        dataset: Attached to every run. Its name is the default experiment name.
        shard_directory: Recorded as the dataset's source.

    Raises:
        UserError: If the store is misconfigured or rejects the credentials. An unreachable
            server is not an error.
    """

    def __init__(self, plan_id: str, dataset: DatasetIdentity, shard_directory: Path) -> None:
        self.experiment_id: str | None = None
        """None until the store has been reached."""
        self._plan_id, self._experiment_name = plan_id, get_experiment_name(dataset["name"])
        self._server_url = get_server_url() if is_server() else None
        self._dataset = Dataset(
            name=dataset["name"],
            digest=dataset["fingerprint"][:DIGEST_LENGTH],
            source_type="local",
            source=json.dumps({"uri": str(shard_directory)}),
        )
        self._writer: RunWriter | None = None
        self._pending_states: dict[str, RunState] = {}
        self._pending_lock = threading.Lock()
        self._has_work = threading.Event()
        self._has_attempted_connection = threading.Event()
        self._is_closing = threading.Event()
        self._last_error: Exception | None = None
        self._last_progress_time = 0.0
        self._has_started = self._has_warned = False
        self._thread = threading.Thread(target=self._run_sync_loop, daemon=True)
        self._thread.start()
        self._has_attempted_connection.wait(_TIMEOUT_SECONDS if self._server_url else None)
        if self.experiment_id is None:
            self._handle_connection_failure()
        self._has_started = True

    def publish(self, key: str, state: RunState) -> None:
        """Queue `state` for the run with `key`, without blocking. Publish the parent run first."""
        with self._pending_lock:
            self._pending_states[key] = state
        self._has_work.set()

    def close(self) -> None:
        """Make a last attempt to write the pending states, and warn about any that remain.

        While a KeyboardInterrupt is being handled, this returns once writes stop progressing.
        """
        self._last_progress_time = time.time()
        self._request_stop()
        is_interrupted = isinstance(sys.exception(), KeyboardInterrupt)
        while self._thread.is_alive():
            self._thread.join(0.1)
            if is_interrupted and time.time() - self._last_progress_time > _TIMEOUT_SECONDS:
                break
        if self._pending_states:
            cause = self._format_last_error()
            logger.warning(
                f"{len(self._pending_states)} runs did not reach MLflow ({cause}). "
                "Run the same command again to send them."
            )

    def _request_stop(self) -> None:
        self._is_closing.set()
        self._has_work.set()

    def _handle_connection_failure(self) -> None:
        if self._server_url and not isinstance(self._last_error, UserError):
            logger.warning(
                f"MLflow at {self._server_url} does not answer. Runs will be sent when it does."
            )
            return
        self._request_stop()
        if isinstance(self._last_error, UserError):
            raise self._last_error
        raise UserError(
            f"cannot open the MLflow store: {self._format_last_error()}\nCheck "
            "MLFLOW_TRACKING_URI, or that mlflow.db is writable in the working directory."
        )

    def _format_last_error(self) -> str:
        return format_cause(self._last_error) if self._last_error else "no response"

    def _record_error(self, error: Exception) -> None:
        """Store the error. After start-up, warn about the first authentication failure at once."""
        authentication_error = translate_authentication_error(error)
        self._last_error = authentication_error or error
        if authentication_error and self._has_started and not self._has_warned:
            self._has_warned = True
            logger.warning(f"Runs are not being sent: {authentication_error}")

    def _run_sync_loop(self) -> None:
        while True:
            is_last_attempt = self._is_closing.is_set()
            try:
                if self._writer is None or self._pending_states:
                    with lock_store():
                        self._connect()
                        self._has_attempted_connection.set()
                        self._write_pending_states()
            except Exception as error:
                self._record_error(error)
            self._has_attempted_connection.set()
            if is_last_attempt or (self._is_closing.is_set() and not self._pending_states):
                return
            self._has_work.wait(_RETRY_INTERVAL_SECONDS)
            self._is_closing.wait(_DEBOUNCE_SECONDS)
            self._has_work.clear()

    def _write_pending_states(self) -> None:
        with self._pending_lock:
            pending_items = list(self._pending_states.items())
        for is_sql, group in groupby(pending_items, lambda item: can_write_as_sql(*item)):
            for batch in batched(group, _MAX_BATCH_SIZE):
                if is_sql and self._try_write_as_sql(dict(batch)):
                    continue
                # One at a time, so that a rejected state blocks no other.
                for key, _ in batch:
                    # An unreachable store ends the loop here.
                    writer, state = self._connect(), self._pending_states[key]
                    try:
                        writer.write(key, state)
                    except Exception as error:
                        self._record_error(error)
                        self._writer = None
                        if not writer.has_parent_run:
                            return
                    else:
                        self._mark_written({key: state})

    def _try_write_as_sql(self, states: dict[str, RunState]) -> bool:
        writer = self._connect()
        try:
            writer.write_as_sql(states)
        except Exception as error:
            logger.debug(f"A transaction of {len(states)} runs was rolled back: {error!r}")
            self._writer = None
            return False
        self._mark_written(states)
        return True

    def _mark_written(self, states: dict[str, RunState]) -> None:
        self._last_progress_time = time.time()
        with self._pending_lock:
            for key, state in states.items():
                if self._pending_states[key] is state:
                    del self._pending_states[key]

    def _connect(self) -> RunWriter:
        if self._writer is None:
            client, experiment_id = open_experiment(self._experiment_name)
            self._writer = RunWriter(client, experiment_id, self._plan_id, self._dataset)
            self.experiment_id = experiment_id
        return self._writer
