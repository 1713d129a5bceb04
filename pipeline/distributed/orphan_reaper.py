"""A script that outlives a killed driver, to end the Ray processes that would otherwise stay.

Run as `python orphan_reaper.py NAME=VALUE DIRECTORY...`. When its standard input closes, it kills
every process whose environment contains NAME=VALUE, and deletes the directories.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path


def main() -> None:
    marker, *directories = sys.argv[1:]
    sys.stdin.read()
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if marker.encode() in path.read_bytes().split(b"\0"):
                os.kill(int(path.parent.name), signal.SIGKILL)
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main()
