"""model.json: everything in a saved model except its tensors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core.atomic_io import read_versioned_json, write_versioned_json
from pipeline.core.errors import UserError
from pipeline.schemas.config import Config
from pipeline.schemas.result import Calibration, DatasetIdentity

FORMAT_VERSION = 1
_FILE_NAME = "model.json"


@dataclass(frozen=True)
class ModelMetadata:
    """How to rebuild a model, preprocess its input and calibrate its output."""

    config: Config
    channels: int
    preprocessing: dict[str, Any]
    dataset: DatasetIdentity
    train_classes: list[str]
    calibration: Calibration | None = None


def write_model_metadata(model_directory: Path, metadata: ModelMetadata) -> None:
    """Write model.json atomically."""
    stored = {
        "config": metadata.config.to_values(),
        "channels": metadata.channels,
        "preprocessing": metadata.preprocessing,
        "dataset": metadata.dataset,
        "train_classes": metadata.train_classes,
        "calibration": metadata.calibration,
    }
    write_versioned_json(model_directory / _FILE_NAME, FORMAT_VERSION, stored)


def read_model_metadata(model_directory: Path) -> ModelMetadata:
    """Read model.json, or raise UserError if it is missing or corrupt."""
    path = model_directory / _FILE_NAME
    if not path.is_file():
        nested = model_directory / "best"
        remedy = nested if (nested / _FILE_NAME).is_file() else "the best/ directory of a run"
        raise UserError(f"{model_directory} is not a model: it has no {_FILE_NAME}. Pass {remedy}.")
    stored = read_versioned_json(path, FORMAT_VERSION)
    try:
        return ModelMetadata(
            config=Config.from_values(dict(stored["config"])),
            channels=stored["channels"],
            preprocessing=stored["preprocessing"],
            dataset=stored["dataset"],
            train_classes=stored["train_classes"],
            calibration=stored.get("calibration"),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is corrupt ({error!r}). Restore it from a copy.") from None
