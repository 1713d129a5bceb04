"""Read access to the Optuna study and the MLflow store that a benchmark's search wrote."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.schemas.run_directory import RunDirectory
from pipeline.schemas.trial import TrialRecord
from pipeline.tracking.environment import configure_mlflow_environment

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from optuna.trial import FrozenTrial


def read_study(directory: RunDirectory) -> list[tuple[FrozenTrial, TrialRecord]]:
    """Return each Optuna trial with its record, oldest first.

    This reads a copy, since opening the database would roll back an interrupted transaction.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    database = directory.study_database
    with tempfile.TemporaryDirectory() as temp_directory:
        for path in database.parent.glob(f"{database.name}*"):
            shutil.copy(path, temp_directory)
        storage = f"sqlite:///{temp_directory}/{database.name}"
        study = optuna.create_study(storage=storage, study_name="search", load_if_exists=True)
        return [
            (trial, TrialRecord.from_json(trial.user_attrs["record"]))
            for trial in study.trials
            if "record" in trial.user_attrs
        ]


def open_mlflow_store(working_directory: Path) -> MlflowClient:
    """Return a client for the default store of a command that ran in `working_directory`."""
    configure_mlflow_environment()
    from mlflow import MlflowClient

    uri = f"sqlite:///{working_directory.resolve() / 'mlflow.db'}"
    return MlflowClient(tracking_uri=uri, registry_uri=uri)
