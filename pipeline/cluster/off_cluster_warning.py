"""Warn a user who has configured a cluster but starts a search without `--cluster`."""

import shlex
import tempfile
from contextlib import suppress
from pathlib import Path

from pipeline.cluster.config_file import PLACEHOLDER, read_cluster_file
from pipeline.core.cluster_info import METADATA_KEY, detect_cluster
from pipeline.core.errors import UserError


def get_off_cluster_warning() -> str | None:
    """Return the warning, or None on a head node and for a user with no configured cluster.

    Only local files are read: cluster files in the working directory, and the cache of `ray up`.
    """
    if detect_cluster():
        return None
    if path := _find_valid_cluster_file():
        argument = shlex.quote(str(path))
    elif _has_cached_cluster_config():
        argument = "FILE"  # `ray up` caches the file's content, but not its path.
    else:
        return None
    return (
        "This search runs on this machine, NOT on your cluster. To use the cluster, add "
        f"--cluster {argument}"
    )


def _find_valid_cluster_file() -> Path | None:
    for path in sorted(Path().glob("*cluster*.y*ml")):
        with suppress(UserError):
            return read_cluster_file(path).path
    return None


def _has_cached_cluster_config() -> bool:
    for path in Path(tempfile.gettempdir()).glob("ray-config-*"):
        with suppress(OSError):
            content = path.read_bytes()
            if METADATA_KEY.encode() in content and PLACEHOLDER.encode() not in content:
                return True
    return False
