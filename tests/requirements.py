"""Skip tests that need an external program which is not installed."""

import os
import shutil

import pytest


def require_program(name: str) -> str:
    """Return the path of the executable `name`, or skip the current test if it is not on PATH.

    With `CI=true` the test fails instead, so that CI cannot lose coverage unnoticed.
    """
    __tracebackhide__ = True  # Report the skip at the caller's line.
    if path := shutil.which(name):
        return path
    if os.environ.get("CI") == "true":
        pytest.fail(f"{name} is not on PATH, and CI=true forbids skipping. Install it in .ci/run.")
    pytest.skip(f"{name} is not installed")
