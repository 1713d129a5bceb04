"""The files that make up a head's results: its runs and its MLflow store."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

MLFLOW_DATABASE = "mlflow.db"
SQLITE_DATABASES = (MLFLOW_DATABASE, "study.db")
RUNS_DIRECTORY = "runs"
_ARTIFACT_DIRECTORIES = ("mlruns", "mlartifacts")
RESULT_NAMES = (MLFLOW_DATABASE, RUNS_DIRECTORY, *_ARTIFACT_DIRECTORIES)
"""The entries of the home directory that contain results."""
_TRANSIENT_SUFFIXES = (".lock", ".lease", ".partial", "-journal", "-wal", "-shm")


def iter_result_files(home_directory: Path, *, include_mlflow: bool = True) -> Iterator[Path]:
    """Yield the result files under `home_directory`, without locks and partial files."""
    # The database comes first, so that every artifact it refers to exists when files are listed.
    if include_mlflow and (home_directory / MLFLOW_DATABASE).exists():
        yield home_directory / MLFLOW_DATABASE
    for name in (RUNS_DIRECTORY, *(_ARTIFACT_DIRECTORIES if include_mlflow else ())):
        for path in sorted((home_directory / name).rglob("*")):
            if path.is_file() and not path.name.endswith(_TRANSIENT_SUFFIXES):
                yield path


def back_up_database(source_path: Path, target_path: Path) -> None:
    """Write a consistent copy of a SQLite database that another process may be writing."""
    with (
        closing(sqlite3.connect(source_path)) as source,
        closing(sqlite3.connect(target_path)) as target,
    ):
        source.backup(target)
