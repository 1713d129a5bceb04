"""Updating a SQLite store's artifact paths after it has been moved or copied.

MLflow stores absolute paths, and has no API that changes them, so this module edits its tables.
It does not import MLflow.
"""

import logging
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.request import url2pathname

logger = logging.getLogger(__name__)

ARTIFACT_DIRECTORY_NAME = "mlruns"
_BUSY_TIMEOUT_SECONDS = 20
_ARTIFACT_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def relocate_store(database_path: Path) -> None:
    """Point each experiment that moved with the database at the `mlruns/` beside it.

    This is idempotent. An artifact location that is remote, or that was deliberately placed
    elsewhere and is still there, is not changed.
    """
    database_path = database_path.parent.resolve() / database_path.name
    with closing(sqlite3.connect(database_path, timeout=_BUSY_TIMEOUT_SECONDS)) as connection:
        experiments = connection.execute("SELECT experiment_id, artifact_location FROM experiments")
        for experiment_id, location in experiments.fetchall():
            old_path = get_local_path(location)
            if old_path is None or old_path.parent.name != ARTIFACT_DIRECTORY_NAME:
                continue
            new_path = _find_artifact_directory(connection, database_path, experiment_id, old_path)
            if new_path != old_path:
                logger.debug(f"Moving MLflow's artifact location from {old_path} to {new_path}")
                for table, column in _ARTIFACT_PATH_COLUMNS:
                    _replace_prefix(connection, table, column, location, new_path)
                runs = f"SELECT run_uuid FROM runs WHERE experiment_id = {int(experiment_id)}"
                condition = f"key = 'folder' AND run_uuid IN ({runs})"
                old_root, new_root = str(old_path.parents[1]), new_path.parents[1]
                _replace_prefix(connection, "tags", "value", old_root, new_root, condition)
                connection.commit()


def get_local_path(artifact_uri: str) -> Path | None:
    """Return the directory of an artifact location, or None if it is not on this machine."""
    if artifact_uri.startswith("file:///"):
        return Path(url2pathname(artifact_uri.removeprefix("file://")))
    return Path(artifact_uri) if artifact_uri.startswith("/") else None


def _find_artifact_directory(
    connection: sqlite3.Connection, database_path: Path, experiment_id: int, stored_path: Path
) -> Path:
    """Return where an experiment's artifacts belong, given the path that the database stores."""
    beside_database, in_working_directory = (
        root / ARTIFACT_DIRECTORY_NAME / stored_path.name
        for root in (database_path.parent, Path.cwd())
    )

    def has_artifacts(directory: Path) -> bool:
        query = "SELECT 1 FROM runs WHERE run_uuid = ? AND experiment_id = ?"
        return any(
            connection.execute(query, (path.name, experiment_id)).fetchone()
            for path in directory.glob("*")
        )

    if has_artifacts(beside_database):
        return beside_database
    if _is_copy(database_path, stored_path.parents[1] / database_path.name):
        return beside_database
    # With the database elsewhere, MLflow by default keeps artifacts in the working directory.
    if not has_artifacts(stored_path) and has_artifacts(in_working_directory):
        return in_working_directory
    return stored_path if stored_path.parent.is_dir() else beside_database


def _is_copy(database_path: Path, other_path: Path) -> bool:
    """Return whether two different files were created as the same store."""
    try:
        if other_path.samefile(database_path):
            return False
        return _read_creation_time(other_path) == _read_creation_time(database_path)
    except (OSError, sqlite3.DatabaseError):
        return False


def _read_creation_time(database_path: Path) -> int:
    uri = f"{database_path.as_uri()}?mode=ro"
    with closing(sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, uri=True)) as connection:
        (time,) = connection.execute("SELECT min(creation_time) FROM experiments").fetchone()
    return int(time)


def _replace_prefix(
    connection: sqlite3.Connection,
    table: str,
    column: str,
    old_prefix: str,
    new_prefix: Path,
    condition: str = "TRUE",
) -> None:
    """Replace whole leading path components in `column`, in the rows that meet `condition`."""
    connection.execute(
        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
        f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/' AND {condition}",
        {"old": old_prefix, "new": str(new_prefix)},
    )
