"""Resolving `models:/` URIs, and downloading registered models."""

import atexit
import re
import shutil
import tempfile
from pathlib import Path

from mlflow import MlflowClient, MlflowException
from mlflow.artifacts import download_artifacts

from data_prep.errors import format_truncated_list
from pipeline.core.errors import RunError, UserError
from pipeline.tracking.server_errors import format_cause, translate_authentication_error
from pipeline.tracking.store import open_existing_store

_MODEL_URI = re.compile(r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[\w-]+)|/(?P<version>[0-9]+))")


def download_model(uri: str) -> Path:
    """Download a registered MLflow model to a directory that is deleted when the process exits.

    Args:
        uri: `models:/NAME@ALIAS` or `models:/NAME/VERSION`.

    Raises:
        UserError: If `uri` is malformed, the store or the model does not exist, or
            authentication fails.
        RunError: If the download fails.
    """
    if (match := _MODEL_URI.fullmatch(uri)) is None:
        raise UserError(f"{uri} is not a model URI. Use models:/NAME@champion or models:/NAME/3.")
    try:
        client = open_existing_store()
        version = _resolve_version(client, match["name"], match["alias"], match["version"])
        temp_directory = tempfile.mkdtemp(prefix="fewshot-model-")
        atexit.register(shutil.rmtree, temp_directory, ignore_errors=True)
        return download_version(client, match["name"], version, Path(temp_directory))
    except MlflowException as error:
        raise translate_authentication_error(error) or RunError(
            f"cannot download {uri} from MLflow: {format_cause(error)}"
        ) from error


def download_version(
    client: MlflowClient, name: str, version: str, output_directory: Path, file: str | None = None
) -> Path:
    """Download a model version, or only the `file` inside it, and return the local path."""
    uri = client.get_model_version_download_uri(name, str(version)) + (f"/{file}" if file else "")
    return Path(
        download_artifacts(uri, dst_path=str(output_directory), tracking_uri=client.tracking_uri)
    )


def _resolve_version(client: MlflowClient, name: str, alias: str | None, version: str) -> str:
    try:
        if alias is not None:
            return str(client.get_model_version_by_alias(name, alias).version)
        return str(client.get_model_version(name, version).version)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
        uris = [
            f"models:/{model.name}@{known_alias}"
            for model in client.search_registered_models()
            for known_alias in model.aliases
        ]
        remedy = f"Choose from {format_truncated_list(uris, 10)}" if uris else "Run a search first"
        raise UserError(f"{error.message.rstrip('.')}. {remedy}.") from None
