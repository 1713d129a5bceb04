"""Arguments and exit codes that the commands share. Light imports keep `--help` instant."""

import argparse
import gc
import logging
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from data_prep.errors import DataError
from data_prep.logging_setup import add_verbosity_arguments, configure_logging
from fsl_models import ModelError
from pipeline.core.cluster_info import detect_cluster
from pipeline.core.errors import RunError, UserError
from pipeline.core.stop_request import request_stop
from pipeline.schemas.request import RunRequest
from search_spaces import SpaceError, list_shipped_spaces

logger = logging.getLogger(__name__)

RESUME_HINT = "Stopped. Run the same command again to resume."
# timm imports triton, through torchvision.
_NANOBIND_PACKAGES = {"triton", "onnx"}
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_TERM = r"(\d+(?:\.\d+)?)([smhd])"


def parse_duration(text: str) -> float:
    """Convert a duration such as `1h30m` to seconds, as an argparse type."""
    terms = re.findall(_DURATION_TERM, text)
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in terms)
    if not re.fullmatch(f"({_DURATION_TERM})+", text) or not seconds:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 90s, 30m or 1h30m")
    return seconds


def make_integer_parser(minimum: int, maximum: int = 1_000_000) -> Callable[[str], int]:
    """Return an argparse type for integers from `minimum` to `maximum`, inclusive."""

    def parse_integer(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not an integer from {minimum} to {maximum:,}"
            )
        return int(text)

    return parse_integer


def _parse_gpu_fraction(text: str) -> float:
    with suppress(ValueError):
        if 0.01 <= (fraction := float(text)) <= 1:
            return fraction
    raise argparse.ArgumentTypeError(f"{text!r} is not a fraction of one GPU, from 0.01 to 1")


def create_parser(
    command: str, description: str | None, *, allow_abbrev: bool = True
) -> argparse.ArgumentParser:
    """Return the parser of `python -m pipeline.COMMAND`, with `--quiet` and `--verbose`."""
    parser = argparse.ArgumentParser(
        prog=f"python -m pipeline.{command}", description=description, allow_abbrev=allow_abbrev
    )
    add_verbosity_arguments(parser)
    return parser


def create_run_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the arguments that `search`, `train` and `compare` share."""
    # No abbreviations, because --cluster forwards the arguments to the head.
    parser = create_parser(command, description, allow_abbrev=False)
    add: Callable[..., object] = parser.add_argument
    spaces = ", ".join(list_shipped_spaces())
    add(
        "--spaces" if command == "compare" else "--space",
        nargs="+" if command == "compare" else None,
        required=True,
        metavar="NAME|FILE",
        help=f"{spaces}, or a YAML file",
    )
    add("--data", metavar="D", help="shards, raw images or a known name (default: glyphs, a demo)")
    add(
        "--out",
        dest="output_directory",
        type=Path,
        metavar="DIR",
        help="the run directory, to create or resume (default: under runs/)",
    )
    add(
        "--time",
        dest="time_limit",
        type=parse_duration,
        metavar="30m",
        help="plan the work to end within this time",
    )
    add(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key, which is then not searched; may repeat",
    )
    add(
        "--upload-images",
        action="store_true",
        help="also send the support images and the report's thumbnails to a remote MLflow",
    )
    add_device_argument(parser)
    return parser


def add_resource_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that say where the trials of `search` and `compare` run."""
    add = parser.add_argument
    add(
        "--gpus-per-trial",
        type=_parse_gpu_fraction,
        metavar="FRACTION",
        help="0.25 runs four trials on each GPU",
    )
    add("--cpus-per-trial", type=make_integer_parser(1), metavar="N", help="threads for each trial")
    add(
        "--cluster", type=Path, metavar="FILE", help="run on the cluster that `ray up FILE` started"
    )


def create_request(command: str, arguments: argparse.Namespace) -> RunRequest:
    """Convert parsed arguments, whose destinations are the fields of `RunRequest`."""
    fields = vars(arguments).copy()
    if not arguments.data and (cluster := detect_cluster()):
        fields["data"] = cluster.dataset
    return RunRequest(command=command, start_time=time.time(), **fields)


def create_model_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose first positional argument is a saved model."""
    parser = create_parser(command, description)
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a directory such as runs/NAME/best, or models:/NAME@champion",
    )
    return parser


def add_support_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--support`."""
    parser.add_argument(
        "--support",
        metavar="DIR",
        help="one subdirectory of images for each class; a closed-set model has its own",
    )


def add_refinement_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--refinement`."""
    parser.add_argument(
        "--refinement",
        choices=["means", "descriptors"],
        help="what the unlabelled images update (default: by the head)",
    )


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--device`."""
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")


def run_command(main: Callable[[], None], *, interrupted: str = "Stopped.") -> NoReturn:
    """Call `main`, and exit with 0, 2 for invalid input, 1 for a failed run or 130 for a signal.

    `interrupted` is the message to print after SIGINT, SIGTERM, SIGHUP or SIGUSR2.
    """
    configure_logging()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGUSR2, lambda signal_number, frame: request_stop())
    # Under nohup, SIGHUP stays ignored.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, _interrupt_once)
    try:
        main()
    except (UserError, SpaceError, DataError, ModelError) as error:
        _exit_with_message(2, f"error: {error}")
    except (RunError, OSError) as error:
        _exit_with_message(1, f"error: {error}")
    except KeyboardInterrupt:
        _exit_with_message(130, interrupted)
    finally:
        _configure_gc_for_exit()
    sys.exit(0)


def _interrupt_once(signal_number: int, frame: object) -> NoReturn:
    """A closing terminal and its shell each send SIGHUP, and the second must not end cleanup."""
    signal.signal(signal_number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _configure_gc_for_exit() -> None:
    """Skip the slow garbage collection at exit, unless a nanobind module would report leaks."""
    if sys.modules.keys() & _NANOBIND_PACKAGES:
        gc.unfreeze()
    else:
        gc.freeze()


def _exit_with_message(status: int, message: str) -> NoReturn:
    logger.debug("The command ended with this exception:", exc_info=True)
    logger.error(message)
    sys.exit(status)
