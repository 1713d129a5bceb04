"""Logging for the command-line entry points. Library code only calls `logging.getLogger`."""

import argparse
import logging
import sys
from typing import Any

LOGGER_NAMES = ("__main__", "data_prep", "fsl_models", "pipeline", "search_spaces")


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def configure_logging(level: int = logging.INFO) -> None:
    """Write this project's log records of at least `level` to standard error."""
    for logger in map(logging.getLogger, LOGGER_NAMES):
        logger.setLevel(level)
        logger.handlers = [_StderrHandler()]
        # Ray and Alembic add handlers to the root logger, which would print each record twice.
        logger.propagate = False


class _SetLogLevel(argparse.Action):
    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        configure_logging(self.const)


def add_verbosity_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--quiet` and `--verbose`. They set the log level, and add nothing to the namespace."""
    for option, level, description in (
        ("--quiet", logging.WARNING, "print only results, warnings and errors"),
        ("--verbose", logging.DEBUG, "also print debug messages and tracebacks"),
    ):
        parser.add_argument(
            option,
            action=_SetLogLevel,
            nargs=0,
            const=level,
            default=argparse.SUPPRESS,
            help=description,
        )
