"""A worker node's disk cache, which keeps only what is in use and the latest dataset."""

import fcntl
import os
import shutil
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from data_prep import DataError
from data_prep.cache import get_cache_directory
from data_prep.shards.integrity import verify_shard
from data_prep.shards.manifest import Shard
from pipeline.core.atomic_io import write_atomically
from pipeline.core.network_filesystem import is_on_network_filesystem

NODE_CACHE_VARIABLE = "FEWSHOT_NODE_CACHE"
"""Replaces `node/` in the cache directory, which under Slurm is shared by all nodes."""


@contextmanager
def lock_cache_directory(category: str, name: str) -> Iterator[Path]:
    """Yield a cache directory under a shared lock. Creating one evicts its unlocked siblings.

    The kernel releases a lock when its process dies, so a crash leaks no directory.
    """
    parent = _get_node_cache_directory() / category
    directory = parent / name
    parent.mkdir(parents=True, exist_ok=True)
    with FileLock(parent.with_suffix(".lock")):
        if not directory.exists():
            for sibling in parent.iterdir():
                with suppress(BlockingIOError, FileNotFoundError):
                    os.close(_acquire_lock(sibling, fcntl.LOCK_EX))
                    shutil.rmtree(sibling, ignore_errors=True)
            directory.mkdir()
        descriptor = _acquire_lock(directory, fcntl.LOCK_SH)
    try:
        yield directory
    finally:
        os.close(descriptor)


def _get_node_cache_directory() -> Path:
    directory = Path(os.environ.get(NODE_CACHE_VARIABLE) or get_cache_directory() / "node")
    # A directory's lock is not visible to other hosts, which would evict what this one uses.
    return directory / socket.gethostname() if is_on_network_filesystem(directory) else directory


def _acquire_lock(directory: Path, mode: int) -> int:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    return descriptor


def fetch_missing_shards(
    directory: Path, shards: Iterable[Shard], read_shard: Callable[[str], bytes]
) -> None:
    """Write each shard that is missing or corrupt in `directory`, while other processes wait."""
    with FileLock(directory / ".lock"):
        for shard in shards:
            try:
                verify_shard(directory, shard)
            except DataError:
                write_atomically(directory / shard.file, read_shard(shard.file))
                verify_shard(directory, shard)
