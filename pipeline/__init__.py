"""Hyperparameter search, training and prediction for few-shot image classifiers.

The commands are run with `python -m pipeline.COMMAND`. The Python API is:

    from pipeline import load_model, run_search
"""

from importlib import import_module
from typing import TYPE_CHECKING

# MLflow puts a model's own copy of these packages first on sys.path. Importing them here keeps
# them from the same release as this package.
import data_prep  # noqa: F401
import fsl_models  # noqa: F401
import search_spaces  # noqa: F401
from pipeline.core.errors import RunError, UserError

if TYPE_CHECKING:
    from pipeline.api import SearchResult, load_model, run_search
    from pipeline.prediction.classifier import Classifier
    from pipeline.prediction.predictions import Prediction

__all__ = [
    "Classifier",
    "Prediction",
    "RunError",
    "SearchResult",
    "UserError",
    "load_model",
    "run_search",
]

# Imported on first use, because every command imports this package at startup.
_LAZY_ATTRIBUTE_MODULES = {
    "Classifier": "pipeline.prediction.classifier",
    "Prediction": "pipeline.prediction.predictions",
    "SearchResult": "pipeline.api",
    "load_model": "pipeline.api",
    "run_search": "pipeline.api",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _LAZY_ATTRIBUTE_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY_ATTRIBUTE_MODULES[name]), name)
