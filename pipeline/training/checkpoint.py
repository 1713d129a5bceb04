"""The checkpoint file format, its integrity check, and the fallback to the previous file."""

import io
import logging
import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.core.atomic_io import get_previous_path, write_atomically
from pipeline.core.errors import UserError
from pipeline.models.factory import StateDict
from pipeline.schemas.validation_record import MAX_RESOURCE, ValidationRecord

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2


@dataclass
class ValidationHistory:
    """The validations so far, and the weights that the run would keep."""

    records: list[ValidationRecord] = field(default_factory=list)
    best_state_dict: StateDict = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    """The state from which a training loop resumes."""

    step: int
    module_state: StateDict
    optimizer_state: dict[str, Tensor] | list[Tensor]
    """By name. Version 1 stored the same tensors as a list."""
    loss_totals: Tensor
    """[2]: the sum and the count of the losses since the last validation."""
    history: ValidationHistory
    schedule_state: dict[str, Any] | None = None
    """See `StepSchedule.get_state`."""


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` atomically, keeping the previous file as a fallback."""
    stored = {
        "format_version": FORMAT_VERSION,
        "step": checkpoint.step,
        "module": checkpoint.module_state,
        "optimizer": checkpoint.optimizer_state,
        "losses": checkpoint.loss_totals,
        "schedule": checkpoint.schedule_state,
        "notes": {
            "history": [record.to_json() for record in checkpoint.history.records],
            "best": checkpoint.history.best_state_dict,
        },
    }
    buffer = io.BytesIO()
    torch.save(stored, buffer)
    write_atomically(path, buffer.getvalue(), keep_previous=True)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint onto the CPU, or raise UserError."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise UserError(f"the checkpoint {path} cannot be read: {error}") from error
    if stored["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} is from a later release. Upgrade to resume from it.")
    records = list(map(ValidationRecord.from_json, stored["notes"].get("history", [])))
    history = ValidationHistory(records, stored["notes"].get("best", {}))
    return Checkpoint(
        stored["step"],
        stored["module"],
        stored["optimizer"],
        stored["losses"],
        history,
        stored.get("schedule"),
    )


def is_valid_checkpoint(path: Path) -> bool:
    """Return whether the file exists and matches its CRCs, which `torch.load` does not check."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (FileNotFoundError, zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        return False


def is_final_checkpoint(path: Path) -> bool:
    """Return whether the file is valid, and was written at the end of episodic training."""
    records = read_checkpoint(path).history.records if is_valid_checkpoint(path) else []
    return bool(records) and records[-1].resource_step == MAX_RESOURCE


def load_latest_checkpoint(path: Path) -> tuple[Checkpoint | None, bool]:
    """Return the latest valid checkpoint or None, and whether `path` itself was corrupt."""
    valid_path = next(filter(is_valid_checkpoint, (path, get_previous_path(path))), None)
    is_corrupt = valid_path != path and path.exists()
    if is_corrupt:
        origin = "the previous checkpoint" if valid_path else "step 0"
        logger.warning(f"{path} is corrupt. Resuming from {origin}.")
        # Otherwise the next write would replace the valid fallback with this file.
        path.unlink()
    return read_checkpoint(valid_path) if valid_path else None, is_corrupt
