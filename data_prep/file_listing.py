"""List the files of a source, excluding hidden files and operating-system metadata."""

import os
from collections.abc import Iterator
from pathlib import Path

from data_prep.errors import DataError
from data_prep.shards.manifest import is_shard_directory

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".hif"),
)
_SYSTEM_FILE_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}


def is_system_file(name: str) -> bool:
    """Return whether a file or directory name is hidden, or is operating-system metadata."""
    return name.startswith(".") or name in _SYSTEM_FILE_NAMES


def filter_by_suffix(files: list[str], *suffixes: str) -> list[str]:
    """Return the files that end with one of the lowercase `suffixes`, ignoring case."""
    return [file for file in files if file.lower().endswith(suffixes)]


def list_files(root: Path) -> list[str]:
    """Return the sorted relative paths of all files under `root`.

    Symbolic links are followed. System files and shard directories are excluded.

    Raises:
        DataError: If a directory cannot be listed.
    """
    try:
        return sorted(_iter_files(root, "", frozenset()))
    except OSError as error:
        raise DataError(
            f"Cannot list {error.filename}: {error.strerror}. Make it readable, or move it out of "
            "the source."
        ) from None


def list_subdirectories(directory: Path) -> list[str]:
    """Return the names of the subdirectories of `directory` that `list_files` would enter."""
    return [
        path.name
        for path in directory.iterdir()
        if not is_system_file(path.name)
        and path.is_dir()
        and not directory.resolve().is_relative_to(path.resolve())
        and not is_shard_directory(path)
    ]


def _iter_files(directory: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    """Yield files recursively. `ancestors` has the resolved parents, to detect symlink loops."""
    resolved = directory.resolve()
    if resolved in ancestors or is_shard_directory(directory):
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            if is_system_file(entry.name):
                continue
            if entry.is_dir():
                child_prefix = f"{prefix}{entry.name}/"
                yield from _iter_files(Path(entry.path), child_prefix, ancestors | {resolved})
            elif entry.is_file() or entry.is_symlink():  # Broken links are reported as unreadable.
                yield prefix + entry.name
