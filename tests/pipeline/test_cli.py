"""The log levels that `--quiet` and `--verbose` select."""

import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.integration

COMMAND_SOURCE = """
import logging
from pipeline.cli import create_parser, run_command
from pipeline.core.errors import UserError

def main():
    create_parser("example", None).parse_args()
    logger = logging.getLogger("pipeline.example")
    logger.debug("debug message")
    logger.info("info message")
    logger.warning("warning message")
    logging.getLogger("other_library").info("third-party message")
    print("result")
    raise UserError("invalid input")

run_command(main)
"""


def run_example_command(*arguments):
    """Return the lines of standard error, after checking the status and standard output."""
    command = [sys.executable, "-c", COMMAND_SOURCE, *arguments]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (2, "result\n"), process.stderr
    return process.stderr.splitlines()


def test_the_default_prints_info_messages_and_no_traceback():
    assert run_example_command() == ["info message", "warning message", "error: invalid input"]


def test_quiet_prints_only_warnings_and_errors():
    assert run_example_command("--quiet") == ["warning message", "error: invalid input"]


def test_verbose_adds_debug_messages_and_the_traceback():
    lines = run_example_command("--verbose")
    assert lines[:3] == ["debug message", "info message", "warning message"]
    assert "Traceback (most recent call last):" in lines and "third-party message" not in lines
    assert lines[-1] == "error: invalid input"
