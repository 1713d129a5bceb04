"""Packaging a saved model as an MLflow model, and serving it.

The package contains safetensors, JSON and source code, and no pickle or image. Exported models
store this module's path and call its `_load_pyfunc`, so neither can be renamed.
"""

from __future__ import annotations

import shlex
import tempfile
import threading
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlflow.pyfunc
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import Array, ColSpec, Object, ParamSchema, ParamSpec, Property, Schema

from data_prep.errors import DataError
from fsl_models import get_plugin_module
from pipeline.core.errors import UserError
from pipeline.core.source_files import (
    copy_source_files,
    find_plugin_sources,
    list_project_files,
    list_source_files,
)
from pipeline.prediction.adapted_state import write_model_without_images
from pipeline.prediction.model_paths import MLFLOW_MODEL_SUBDIRECTORY
from pipeline.schemas.model_metadata import read_model_metadata

if TYPE_CHECKING:
    from pipeline.prediction.classifier import Classifier

# The distributions that loading a model and predicting import. A test checks this list.
_REQUIREMENTS = (
    "filelock",
    "mlflow",
    "numpy",
    "pandas",
    "pillow",
    "pillow-heif",
    "pyarrow",
    "pyyaml",
    "rich",
    "safetensors",
    "simplejpeg",
    "torch",
)
_RANKING_TYPE = Array(Object([Property("label", "string"), Property("probability", "double")]))
_SIGNATURE = ModelSignature(
    inputs=Schema([ColSpec("binary", "image"), ColSpec("string", "label", required=False)]),
    outputs=Schema(
        [
            ColSpec("string", "label"),
            ColSpec("double", "probability"),
            ColSpec(_RANKING_TYPE, "top"),
        ]
    ),
    params=ParamSchema(
        [ParamSpec("top_k", "long", 1), ParamSpec("reject_unknown", "boolean", False)]
    ),
)


def write_mlflow_model(
    model_directory: Path,
    output_directory: Path,
    *,
    run_id: str | None = None,
    model_id: str | None = None,
) -> None:
    """Write an MLflow model that includes this release's source, and that of any plug-in.

    Args:
        model_directory: A saved model.
        output_directory: Must not exist yet.
        run_id: The MLflow run that produced the model, if any.
        model_id: The id of the logged model that the output will be uploaded to, if any.
    """
    options = read_model_metadata(model_directory).config.model
    components = (options.head, options.backbone)
    source_files = list_project_files() | list_source_files(find_plugin_sources(components))
    distributions = {*_REQUIREMENTS, *(["timm"] if options.uses_timm_backbone else [])}
    distributions |= _find_plugin_distributions(components, source_files)
    with tempfile.TemporaryDirectory() as temp_directory:
        code_directory = Path(temp_directory, "code")
        data_directory = Path(temp_directory, MLFLOW_MODEL_SUBDIRECTORY.name)
        copy_source_files(source_files, code_directory)
        write_model_without_images(model_directory, data_directory)
        mlflow.pyfunc.save_model(
            output_directory,
            loader_module=__name__,
            data_path=data_directory,
            code_paths=sorted(map(str, code_directory.iterdir())),
            # A local version such as +cpu cannot be installed from an index.
            pip_requirements=[
                f"{name}=={version(name).partition('+')[0]}" for name in sorted(distributions)
            ],
            # As an argument, the signature needs an input example, on which MLflow runs the model.
            mlflow_model=Model(run_id=run_id, model_id=model_id, signature=_SIGNATURE),
        )


def _find_plugin_distributions(
    component_names: tuple[str, ...], source_files: dict[str, Path]
) -> set[str]:
    """Return the installed distributions of the plug-ins that are not in `source_files`."""
    modules = filter(None, map(get_plugin_module, component_names))
    bundled = {Path(path).parts[0].partition(".")[0] for path in source_files}
    packages = {module.partition(".")[0] for module in modules} - bundled
    return {name for package in packages for name in packages_distributions().get(package, ())}


def export_mlflow(classifier: Classifier, output_directory: Path) -> str:
    """Write `classifier` atomically as an MLflow model, and return the command that serves it."""
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory.parent, prefix=".") as temp_directory:
        model_directory, package = Path(temp_directory, "model"), Path(temp_directory, "package")
        classifier.save(model_directory)
        write_mlflow_model(model_directory, package)
        package.rename(output_directory)
    command = ["mlflow", "models", "serve", "-m", str(output_directory), "--env-manager", "local"]
    return f"MLFLOW_DISABLE_TELEMETRY=true {shlex.join(command)}"


class _PyfuncModel:
    """Adapts a `Classifier` to MLflow's `python_function` interface."""

    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        # Requests arrive on several threads, and MAML swaps its weights while it scores.
        self._lock = threading.Lock()

    def predict(self, rows: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        """Classify the rows that have no `label`. Those that have one are the support set."""
        support: dict[str, list[bytes]] = {}
        queries: list[bytes] = []
        for image, label in zip(rows["image"], rows.get("label", [None] * len(rows)), strict=True):
            images = queries if pd.isna(label) else support.setdefault(label, [])
            # As bytes, so that no value in a request is interpreted as a path on the server.
            images.append(bytes(image))
        try:
            if not support and not self._classifier.has_support:
                raise UserError(
                    "this model has no stored support set. Send the support images as rows with a "
                    "`label`, or store them with `python -m pipeline.export MODEL --support DIR`."
                )
            with self._lock:
                classifier = self._classifier.with_support(support) if support else self._classifier
                predictions = classifier.predict(queries, **params)
        except (UserError, DataError) as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        return pd.DataFrame(
            [(item.label, item.probability, item.get_ranked_labels()) for item in predictions],
            columns=["label", "probability", "top"],
        )


def _load_pyfunc(model_directory: str) -> _PyfuncModel:
    """Load the model for MLflow, which calls this function by name."""
    from pipeline.core.devices import configure_allocator
    from pipeline.prediction.classifier import load_classifier

    configure_allocator()
    return _PyfuncModel(load_classifier(Path(model_directory)))
