"""The temporary directory and the environment of Ray processes that this command starts."""

import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_prep.cache import get_cache_directory
from pipeline.distributed import orphan_reaper

OBJECT_STORE_BYTES = 200_000_000
"""Enough, because images are memory-mapped. Larger files in transit spill to disk."""
# Ray appends about 70 bytes, and the path of a Unix socket has at most 107.
_MAX_TEMP_PATH_LENGTH = 32
_SESSION_VARIABLE = "FEWSHOT_RAY_SESSION"


@contextmanager
def open_ray_session() -> Iterator[dict[str, str]]:
    """Yield the environment variables with which to start Ray. `HOME` is a temporary directory.

    On exit, or if this process is killed, exactly the processes that have these variables are
    killed. `ray stop` would also end the user's other Ray processes.
    """
    has_short_path = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_LENGTH
    with tempfile.TemporaryDirectory(
        prefix="fewshot-ray-", dir=None if has_short_path else "/tmp", ignore_cleanup_errors=True
    ) as home:
        # Ray queries three clouds' metadata services unless this file exists.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        variables = {
            "HOME": home,
            # The cache and the packages of `pip install --user` are located through HOME.
            "FEWSHOT_CACHE": str(get_cache_directory()),
            "PYTHONUSERBASE": site.getuserbase(),
            _SESSION_VARIABLE: home,
            # Otherwise setting a process's title overwrites the environment that the reaper reads.
            "SPT_NOENV": "1",
        }
        if not has_short_path:
            variables["RAY_TMPDIR"] = home
        marker = f"{_SESSION_VARIABLE}={home}"
        command = [sys.executable, "-IS", orphan_reaper.__file__, marker, home]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
            yield variables
