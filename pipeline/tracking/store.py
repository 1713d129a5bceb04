"""The location of the MLflow store, and opening it."""

import glob
import logging
import os
import sqlite3
import uuid
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.utils.databricks_utils import get_databricks_host_creds

from pipeline.core.atomic_io import PARTIAL_SUFFIX
from pipeline.core.errors import UserError
from pipeline.core.network_filesystem import is_on_network_filesystem, lock_across_hosts
from pipeline.tracking.relocation import ARTIFACT_DIRECTORY_NAME, relocate_store

logger = logging.getLogger(__name__)

DEFAULT_UI_PORT = 5000
_SQLITE_PREFIX = "sqlite:///"


def get_tracking_uri() -> str:
    """Return `MLFLOW_TRACKING_URI`, or by default the URI of mlflow.db in the working directory."""
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE_PREFIX}mlflow.db"


def get_database_path() -> Path | None:
    """Return the store's SQLite file, which may not exist yet, or None for any other store."""
    uri = get_tracking_uri()
    if not uri.startswith(_SQLITE_PREFIX):
        return None
    return Path(uri.removeprefix(_SQLITE_PREFIX).partition("?")[0])


def is_databricks() -> bool:
    """Return whether the store is a Databricks workspace."""
    return get_tracking_uri().partition("://")[0] == "databricks"


def is_server() -> bool:
    """Return whether the store is accessed over HTTP, and not as a database."""
    return is_databricks() or urlsplit(get_tracking_uri()).scheme in ("http", "https")


def get_server_url() -> str:
    """Return the URL of the store, which must be a server, without credentials.

    Raises:
        UserError: If the store is Databricks, and no workspace is configured.
    """
    uri = get_tracking_uri()
    if is_databricks():
        try:
            uri = get_databricks_host_creds(uri).host
        except MlflowException as error:
            raise UserError(
                f"MLFLOW_TRACKING_URI is {uri}, but no Databricks credentials were found. Set "
                "DATABRICKS_HOST and DATABRICKS_TOKEN, or configure the profile."
            ) from error
    parts = urlsplit(uri)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")


def get_experiment_url(experiment_id: str, port: int = DEFAULT_UI_PORT) -> str:
    """Return the URL of an experiment's run table. `port` is that of `pipeline.ui`."""
    server_url = get_server_url() if is_server() else f"http://127.0.0.1:{port}"
    page = (
        f"ml/experiments/{experiment_id}"
        if is_databricks()
        else f"#/experiments/{experiment_id}/runs"
    )
    # Without the query, MLflow opens its GenAI page, which lists no runs.
    return f"{server_url}/{page}?workflowType=machine_learning"


def lock_store() -> AbstractContextManager[None]:
    """Return a context in which no other host writes to a SQLite store on a network filesystem."""
    database_path = get_database_path()
    return lock_across_hosts(Path(f"{database_path}.lease")) if database_path else nullcontext()


def open_existing_store() -> MlflowClient:
    """Return a client of the store, after updating its paths if it has been moved or copied.

    Raises:
        UserError: If the store is a SQLite file that does not exist.
    """
    database_path = get_database_path()
    if database_path and not database_path.exists():
        raise UserError(
            f"the MLflow store {database_path.absolute()} does not exist. Change to the directory "
            "in which the search ran, or set MLFLOW_TRACKING_URI."
        )
    if database_path is None:
        return MlflowClient(get_tracking_uri())
    _configure_connection_pool(database_path)
    client = MlflowClient(_get_absolute_uri(database_path))
    try:
        relocate_store(database_path)
    except sqlite3.OperationalError as error:
        if not error.sqlite_errorname.startswith("SQLITE_READONLY"):
            raise
        logger.warning(f"{database_path} is read-only, so it still refers to its old location.")
    return client


def get_experiment_name(dataset_name: str) -> str:
    """Return `MLFLOW_EXPERIMENT_NAME`, or by default `dataset_name`.

    Raises:
        UserError: If the store is Databricks, and the name is not an absolute workspace path.
    """
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or dataset_name
    if is_databricks() and not name.startswith("/"):
        raise UserError(
            f"Databricks needs an absolute workspace path as the experiment name, got {name!r}. "
            f"Set MLFLOW_EXPERIMENT_NAME=/Users/YOUR_EMAIL/{name}."
        )
    return name


def open_experiment(name: str) -> tuple[MlflowClient, str]:
    """Return a client and the id of experiment `name`, creating the store and the experiment.

    Raises:
        UserError: If the experiment has been deleted.
    """
    if database_path := get_database_path():
        _create_database(database_path)
    client = open_existing_store()
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        try:
            return client, client.create_experiment(name, _choose_artifact_location())
        except MlflowException:
            # A concurrent search may have just created it.
            if (experiment := client.get_experiment_by_name(name)) is None:
                raise
    if experiment.lifecycle_stage != "active":
        raise UserError(
            f"the MLflow experiment {name!r} was deleted. Restore it with `mlflow experiments "
            f"restore -x {experiment.experiment_id}`, or remove it permanently with `mlflow gc`."
        )
    return client, experiment.experiment_id


def _configure_connection_pool(database_path: Path) -> None:
    """NFS guarantees another host's writes only to a process that opens the file afterwards."""
    if is_on_network_filesystem(database_path):
        os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")


def _get_absolute_uri(database_path: Path) -> str:
    """Return the store's URI in a form that differs by directory, as MLflow caches by URI."""
    uri, directory = get_tracking_uri(), str(Path.cwd())
    # SQLAlchemy would decode these two characters, and MLflow would not.
    if database_path.is_absolute() or "%" in directory or "?" in directory:
        return uri
    return f"{_SQLITE_PREFIX}{directory}/{uri.removeprefix(_SQLITE_PREFIX)}"


def _choose_artifact_location() -> str | None:
    """Keep a SQLite store's artifacts beside it. MLflow's default is the working directory."""
    database_path = get_database_path()
    if database_path is None or (directory := database_path.parent.resolve()) == Path.cwd():
        return None
    return str(directory / ARTIFACT_DIRECTORY_NAME / uuid.uuid4().hex)


def _create_database(path: Path) -> None:
    """Create the database atomically: MLflow's migrations can neither overlap nor resume."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if path.exists():
            return
        for stale_path in path.parent.glob(f".{glob.escape(path.name)}.*{PARTIAL_SUFFIX}*"):
            stale_path.unlink()
        # The name is unique because MLflow caches one store per URI.
        partial_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
        MlflowClient(f"{_SQLITE_PREFIX}{partial_path}")
        partial_path.replace(path)
