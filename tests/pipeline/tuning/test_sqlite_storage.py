import sqlite3
from contextlib import closing

import pytest
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import RDBStorage

from pipeline.schemas.trial import TrialState
from pipeline.tuning.sqlite_storage import SqliteStorage
from tests.pipeline.tuning.studies import make_validation, open_study

pytestmark = pytest.mark.integration

SPACE = """
reference: {train.lr: 0.001, model.width: 8}
search: {train.lr: {log: [0.0001, 0.1]}, model.width: {choice: [8, 16]}}
"""


def write_study(directory):
    """Write a trial in each state and a requeued one, and return the rows of the trials' tables."""
    directory.mkdir()
    study = open_study(directory, SPACE)
    for state in TrialState:
        trial = study.create_trial()
        trial.validations.append(make_validation(50.5 + trial.number, resource_step=1))
        study.save_trial(trial)
        if state != TrialState.RUNNING:
            study.finish_trial(trial, state, "reason")
    with pytest.raises(UpdateFinishedTrialError):
        study.save_trial(trial)
    study.requeue_trial(trial)
    assert open_study(directory, SPACE).trials == study.trials
    with closing(sqlite3.connect(directory / "study.db")) as connection:
        connection.execute(
            "UPDATE trials SET datetime_start = length(datetime_start), "
            "datetime_complete = length(datetime_complete)"
        )
        return [line for line in connection.iterdump() if line.startswith('INSERT INTO "trial')]


def test_the_rows_equal_those_that_optuna_writes(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.tuning.study_storage.SqliteStorage", RDBStorage)
    expected_rows = write_study(tmp_path / "optuna")
    monkeypatch.setattr("pipeline.tuning.study_storage.SqliteStorage", SqliteStorage)
    for name in ("create_new_trial", "set_trial_user_attr", "set_trial_state_values"):
        monkeypatch.setattr(RDBStorage, name, None)
    assert write_study(tmp_path / "ours") == expected_rows
    assert len(expected_rows) > 4 * len(TrialState)
