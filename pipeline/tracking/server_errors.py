"""Distinguishing a tracking server's refusal, which a retry cannot fix, from an outage."""

from http import HTTPStatus

from mlflow import MlflowException
from mlflow.exceptions import RestException
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request

from pipeline.core.errors import UserError, redact_password
from pipeline.tracking.store import get_server_url, get_tracking_uri, is_databricks, is_server

_MAX_CAUSE_LENGTH = 200


def format_cause(error: Exception) -> str:
    """Return the start of `error`'s message, without the store's password."""
    return redact_password(str(error), get_tracking_uri()).partition("\n")[0][:_MAX_CAUSE_LENGTH]


def translate_authentication_error(error: Exception) -> UserError | None:
    """Return an error with the remedy if the server responded with 401 or 403, else None."""
    status = _get_http_status(error) if is_server() else None
    if status not in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return None
    credentials = (
        "DATABRICKS_TOKEN or the Databricks profile"
        if is_databricks()
        else "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
    )
    remedy = f"Check {credentials}"
    if status == HTTPStatus.FORBIDDEN:
        remedy += ", the account's permissions, and the server's --allowed-hosts"
    return UserError(
        f"authentication with MLflow at {get_server_url()} failed: HTTP {status} "
        f"{HTTPStatus(status).phrase}. {remedy}."
    )


def _get_http_status(error: Exception) -> int | None:
    if isinstance(error, RestException) and "error_code" not in error.json and not is_databricks():
        return _request_http_status()
    if isinstance(error, MlflowException):
        return int(error.get_http_status_code())
    # Artifact uploads raise the HTTPError of `requests`.
    return getattr(getattr(error, "response", None), "status_code", None)


def _request_http_status() -> int | None:
    """Send a request for its status. MLflow discards that of a proxy's JSON error response."""
    credentials = get_default_host_creds(get_tracking_uri())
    try:
        response = http_request(credentials, "/api/2.0/mlflow/experiments/get-by-name", "GET")
    except MlflowException:
        return None
    return int(response.status_code)
