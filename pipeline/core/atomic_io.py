"""Atomic file writes, and JSON files with a format version."""

import errno
import json
import os
from pathlib import Path
from typing import Any

from pipeline.core.errors import DiskFullError, UserError

PARTIAL_SUFFIX = ".partial"
PREVIOUS_SUFFIX = ".previous"


def get_previous_path(path: Path) -> Path:
    """Return where `write_atomically` keeps the previous version of `path`."""
    return path.with_name(path.name + PREVIOUS_SUFFIX)


def write_atomically(path: Path, content: bytes, *, keep_previous: bool = False) -> None:
    """Write `content` so that a crash never leaves a partial file at `path`.

    Args:
        path: The target. Its parent directories are created.
        content: The complete content.
        keep_previous: Whether to move an existing file to `get_previous_path(path)`. After a
            crash, only that file may exist.

    Raises:
        DiskFullError: If the disk or the quota is full.
    """
    partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        partial_path.unlink(missing_ok=True)
        raise DiskFullError.from_target(path) from error
    if keep_previous and path.exists():
        path.replace(get_previous_path(path))
    partial_path.replace(path)


def write_versioned_json(path: Path, version: int, fields: dict[str, Any]) -> None:
    """Atomically write `fields` as a JSON object, with `format_version` first."""
    text = json.dumps({"format_version": version} | fields, indent=1, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


def read_versioned_json(path: Path, expected_version: int) -> dict[str, Any]:
    """Return the fields that `write_versioned_json` wrote.

    Raises:
        UserError: If the file is corrupt, or has another format version.
    """
    try:
        fields = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is corrupt ({error}). Restore it from a copy.") from error
    if (version := fields.pop("format_version", None)) != expected_version:
        raise UserError(
            f"{path} has format version {version}, and this release reads version "
            f"{expected_version}. Use the release that wrote it, or a later one."
        )
    return fields
