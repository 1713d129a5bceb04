"""The environment of child processes that run in another working directory."""

import os
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]


def get_child_environment() -> dict[str, str]:
    """Return an environment that imports this checkout, and uses no shared MLflow or study."""
    inherited_paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [PROJECT_DIRECTORY, *(Path(path).resolve() for path in inherited_paths)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "FEWSHOT_STUDY_URL"):
        environment.pop(name, None)
    return environment
