"""Input and output paths of model directories."""

from pathlib import Path

from pipeline.core.errors import UserError

MLFLOW_MODEL_SUBDIRECTORY = Path("data", "model")


def find_model_directory(path: str | Path) -> Path:
    """Return `path` or, if it is an MLflow model, the model directory inside it."""
    directory = Path(path).expanduser()
    return directory / MLFLOW_MODEL_SUBDIRECTORY if (directory / "MLmodel").is_file() else directory


def check_output_path(path: Path) -> None:
    """Raise UserError if `path` exists and is not an empty directory."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} exists, and would be overwritten. Remove it, or pass a new path.")
