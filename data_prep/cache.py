"""The location of the on-disk cache, and helpers that compute its keys."""

import hashlib
import json
import os
from pathlib import Path


def get_cache_directory() -> Path:
    """Return `$FEWSHOT_CACHE`, or else `fewshot-search` in the user's cache directory."""
    if override := os.environ.get("FEWSHOT_CACHE"):
        return Path(override).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fewshot-search"


def get_shard_cache_directory(digest: str) -> Path:
    """Return the cache directory for the shards that the hex string `digest` identifies."""
    return get_cache_directory() / "shards" / digest[:16]


def compute_digest(*values: object) -> str:
    """Return the SHA-256 hex digest of the JSON encoding of `values`."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def get_stat_signature(path: str | Path) -> str:
    """Return the file's size, mtime and ctime as a string, which any write changes."""
    stat = os.stat(path)  # noqa: PTH116 (runs for every image, and Path() costs more than stat)
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
