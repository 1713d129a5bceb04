"""The environment variables that MLflow reads on import. This module does not import MLflow."""

import os

_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # MLflow's links would go to standard output, and open a page that lists no runs.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # By default, one call to an unreachable server blocks for four minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


def configure_mlflow_environment() -> None:
    """Disable MLflow's telemetry and shorten its timeouts. Call this before importing MLflow."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
