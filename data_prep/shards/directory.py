"""Verify a shard directory, and replace its contents atomically."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from data_prep.errors import DataError, format_truncated_list
from data_prep.shards.integrity import TIMESTAMP_RESOLUTION_SECONDS, mark_verified, verify_shard
from data_prep.shards.manifest import (
    CONTACT_SHEET_FILENAME,
    MANIFEST_FILENAME,
    SHARD_FILENAME_PATTERN,
    Manifest,
    is_shard_directory,
    read_manifest,
)

logger = logging.getLogger(__name__)

LOCK_FILENAME = ".data_prep.lock"
STAGING_DIRECTORY_NAME = ".data_prep.staging"


def read_verified_manifest(directory: Path) -> Manifest:
    """Read the manifest in `directory`, and verify every shard against it.

    Raises:
        DataError: If the manifest or a shard is missing or corrupt.
    """
    manifest = read_manifest(directory)
    for shard in manifest.shards:
        verify_shard(directory, shard)
    return manifest


def build_if_stale(
    directory: Path, signature: str, write_shards: Callable[[Path], Manifest]
) -> bool:
    """Rebuild `directory` under a file lock, unless it has valid shards with this `signature`.

    Args:
        directory: The shard directory. It is created if necessary.
        signature: The expected `source_signature` of the manifest.
        write_shards: Writes shards into the staging directory that it receives, and returns their
            manifest.

    Returns:
        Whether the shards were rebuilt.

    Raises:
        DataError: If `directory` cannot be written, or contains other files and no manifest.
    """
    if _is_up_to_date(directory, signature):
        return False
    from filelock import FileLock, Timeout

    try:
        if directory.exists() and not is_shard_directory(directory):
            check_no_unrelated_files(str(directory), (entry.name for entry in directory.iterdir()))
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / LOCK_FILENAME)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            logger.info(f"Waiting for another process that is writing {directory}")
            lock.acquire()
        try:
            if _is_up_to_date(directory, signature):
                return False
            _replace_shards(directory, write_shards)
            return True
        finally:
            lock.release()
    except OSError as error:
        raise DataError(
            f"Cannot write {directory}: {error}. Free disk space or choose another directory. "
            "Any existing shards are intact."
        ) from None


def check_no_unrelated_files(location: str, filenames: Iterable[str]) -> None:
    """Check that a directory without a manifest is safe to write shards into.

    Raises:
        DataError: If `filenames` has anything but hidden files and shards of an interrupted run.
    """
    unrelated = sorted(
        name
        for name in filenames
        if not (name.startswith(".") or SHARD_FILENAME_PATTERN.fullmatch(name))
    )
    if unrelated:
        raise DataError(
            f"{location} contains other files ({format_truncated_list(unrelated)}). "
            "Pass a new or empty directory as --out."
        )


def find_stale_shards(filenames: Iterable[str], manifest: Manifest) -> set[str]:
    """Return the shard file names among `filenames` that `manifest` does not list."""
    shard_filenames = set(filter(SHARD_FILENAME_PATTERN.fullmatch, filenames))
    return shard_filenames - {shard.file for shard in manifest.shards}


def _is_up_to_date(directory: Path, signature: str) -> bool:
    with suppress(DataError):
        if read_manifest(directory).source_signature == signature:
            read_verified_manifest(directory)
            return True
    return False


def _replace_shards(directory: Path, write_shards: Callable[[Path], Manifest]) -> None:
    """Build in a staging directory, then move the files. Moving the manifest commits the change."""
    staging_directory = directory / STAGING_DIRECTORY_NAME
    shutil.rmtree(staging_directory, ignore_errors=True)  # A killed process may have left one.
    staging_directory.mkdir()
    try:
        manifest = write_shards(staging_directory)
        (staging_directory / MANIFEST_FILENAME).write_bytes(manifest.to_json())
        filenames = [
            *(shard.file for shard in manifest.shards),
            MANIFEST_FILENAME,
            CONTACT_SHEET_FILENAME,
        ]
        staged_paths = [path for name in filenames if (path := staging_directory / name).exists()]
        # Without fsync, a power failure could lose both the old shards and the new ones.
        if (directory / MANIFEST_FILENAME).exists():
            for path in staged_paths:
                with path.open("r+b") as file:
                    os.fsync(file)
        for path in staged_paths:
            path.replace(directory / path.name)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    for shard in manifest.shards:
        mark_verified(directory, shard)
    time.sleep(TIMESTAMP_RESOLUTION_SECONDS)  # Any later write then changes the stat signature.
    # Existing memory maps of an old shard stay valid after it is unlinked.
    for name in find_stale_shards((entry.name for entry in directory.iterdir()), manifest):
        (directory / name).unlink()
