"""Uploading a run's files, without the user's images if the store is remote."""

import tempfile
from pathlib import Path

from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from pipeline.tracking.relocation import get_local_path
from pipeline.tracking.run_state import Artifact
from pipeline.tracking.store import get_database_path


def is_local_destination(artifact_uri: str) -> bool:
    """Return whether both the store and the artifact location `artifact_uri` are local files.

    A server on the loopback interface is not local, because it may be a tunnel or a proxy.
    """
    return get_database_path() is not None and get_local_path(artifact_uri) is not None


def upload_artifact(
    client: MlflowClient, run_id: str, artifact: Artifact, *, include_images: bool
) -> None:
    """Add `artifact` to a run, replacing any earlier version of it."""
    with tempfile.TemporaryDirectory() as temp_directory:
        path = artifact.path
        if artifact.write_without_images and not include_images:
            artifact.write_without_images(path := Path(temp_directory, path.name))
        if path.is_dir():
            _delete_stale_files(client, run_id, path)
        client.log_artifact(run_id, str(path))


def _delete_stale_files(client: MlflowClient, run_id: str, directory: Path) -> None:
    """Delete the uploaded files that `directory` lacks, since they belong to an earlier model."""
    for file in client.list_artifacts(run_id, directory.name):
        if not (directory.parent / file.path).exists():
            artifact_uri = client.get_run(run_id).info.artifact_uri
            get_artifact_repository(artifact_uri, client.tracking_uri).delete_artifacts(file.path)
