"""Optuna's SQLite storage, with plain SQL for the writes that every trial makes.

`RDBStorage` spends several ORM queries on each write, and two on each parameter. The rows here are
the same as its rows, which tests/pipeline/tuning/test_sqlite_storage.py verifies.
"""

import json
import math
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from optuna.distributions import distribution_to_json
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import Connection

_INSERT_TRIAL = """
    INSERT INTO trials (number, study_id, state, datetime_start)
    SELECT count(*), ?1, 'RUNNING', ?2 FROM trials WHERE study_id = ?1"""
_INSERT_PARAM = """
    INSERT INTO trial_params (trial_id, param_name, param_value, distribution_json)
    VALUES (?, ?, ?, ?)"""
_UPSERT_ATTRIBUTE = """
    INSERT INTO trial_user_attributes (trial_id, key, value_json) VALUES (?, ?, ?)
    ON CONFLICT (trial_id, key) DO UPDATE SET value_json = excluded.value_json"""
_UPSERT_INTERMEDIATE_VALUE = """
    INSERT OR REPLACE INTO trial_intermediate_values
    (trial_id, step, intermediate_value, intermediate_value_type) VALUES (?, ?, ?, 'FINITE')"""
_INSERT_VALUE = """
    INSERT INTO trial_values (trial_id, objective, value, value_type) VALUES (?, ?, ?, 'FINITE')"""
_FINISH_TRIAL = "UPDATE trials SET state = ?, datetime_complete = ? WHERE trial_id = ?"


class SqliteStorage(RDBStorage):
    """For a study that one process writes. Any other kind of write uses the base class."""

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> int:
        trial = template_trial
        if (
            not trial
            or trial.state != TrialState.RUNNING
            or trial.system_attrs
            or trial.intermediate_values
        ):
            return super().create_new_trial(study_id, trial)
        with self.engine.begin() as connection:
            row = (study_id, _format_time(trial.datetime_start or datetime.now()))
            trial_id = connection.exec_driver_sql(_INSERT_TRIAL, row).lastrowid
            if params := [
                (
                    trial_id,
                    name,
                    kind.to_internal_repr(trial.params[name]),
                    distribution_to_json(kind),
                )
                for name, kind in trial.distributions.items()
            ]:
                connection.exec_driver_sql(_INSERT_PARAM, params)
            for key, value in trial.user_attrs.items():
                connection.exec_driver_sql(_UPSERT_ATTRIBUTE, (trial_id, key, json.dumps(value)))
        return trial_id

    def set_trial_user_attr(self, trial_id: int, key: str, value: Any) -> None:
        with self.engine.begin() as connection:
            _check_is_unfinished(connection, trial_id)
            connection.exec_driver_sql(_UPSERT_ATTRIBUTE, (trial_id, key, json.dumps(value)))

    def set_trial_intermediate_value(
        self, trial_id: int, step: int, intermediate_value: float
    ) -> None:
        if not math.isfinite(intermediate_value):
            super().set_trial_intermediate_value(trial_id, step, intermediate_value)
            return
        with self.engine.begin() as connection:
            _check_is_unfinished(connection, trial_id)
            connection.exec_driver_sql(
                _UPSERT_INTERMEDIATE_VALUE, (trial_id, step, intermediate_value)
            )

    def set_trial_state_values(
        self, trial_id: int, state: TrialState, values: Sequence[float] | None = None
    ) -> bool:
        if not state.is_finished() or not all(map(math.isfinite, values or ())):
            return super().set_trial_state_values(trial_id, state, values)
        with self.engine.begin() as connection:
            _check_is_unfinished(connection, trial_id)
            for objective, value in enumerate(values or ()):
                connection.exec_driver_sql(_INSERT_VALUE, (trial_id, objective, value))
            row = (state.name, _format_time(datetime.now()), trial_id)
            connection.exec_driver_sql(_FINISH_TRIAL, row)
        return True


def _check_is_unfinished(connection: Connection, trial_id: int) -> None:
    query = "SELECT state FROM trials WHERE trial_id = ?"
    state = TrialState[connection.exec_driver_sql(query, (trial_id,)).scalar_one()]
    if state.is_finished():
        raise UpdateFinishedTrialError(f"the trial with id {trial_id} is already {state.name}")


def _format_time(time: datetime) -> str:
    """Return SQLAlchemy's representation in SQLite."""
    return time.isoformat(" ", "microseconds")
