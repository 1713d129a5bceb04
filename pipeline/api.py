"""The Python API, for scripts and notebooks."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.core.errors import RunError, UserError
from pipeline.schemas.result import SearchResultData
from search_spaces import format_value

if TYPE_CHECKING:
    from pipeline.prediction.classifier import Classifier

_OUTPUT_TAIL_LINES = 30
_SHUTDOWN_TIMEOUT_SECONDS = 5


def load_model(
    model: str | Path, *, device: str | None = None, precision: str | None = None
) -> Classifier:
    """Load a saved model.

    Args:
        model: A model directory such as `runs/NAME/best`, an exported MLflow model, or a registry
            URI such as `models:/NAME@champion`.
        device: "cpu" or "cuda". The default is CUDA if it is available.
        precision: "fp32" or "bf16". The default is the model's `train.precision`.

    Returns:
        A classifier. Unless the model has a stored support set, call `with_support` on it.

    Raises:
        UserError: If the model is missing or corrupt, or an argument is invalid.
    """
    from pipeline.prediction.classifier import load_classifier
    from pipeline.workflows.model_loading import resolve_model_directory

    return load_classifier(resolve_model_directory(model), device=device, precision=precision)


@dataclass(frozen=True)
class SearchResult:
    """The outputs of a finished search."""

    model: Path
    """The best model's directory, for `load_model`."""
    report: Path
    """The path of report.html."""
    result: SearchResultData = field(repr=False)
    """The content of result.json."""


def run_search(
    space: str | Path,
    data: str | Path | None = None,
    *,
    out: str | Path,
    trials: int | None = None,
    time: str | None = None,
    pins: Mapping[str, Any] | None = None,
    device: str | None = None,
    final_seeds: int | None = None,
    gpus_per_trial: float | None = None,
    cpus_per_trial: int | None = None,
    upload_images: bool = False,
) -> SearchResult:
    """Run `python -m pipeline.search` to completion. Repeating the call resumes the search.

    It runs in a subprocess, because Ray changes signal handlers, the environment and logging.
    Its output goes to `sys.stderr`. An argument that is None takes the command's default.

    Args:
        space: The name of a shipped search space, or a YAML file.
        data: Shards, raw images or a known dataset name.
        out: The run directory, to create or resume.
        trials: The total number of trials.
        time: The time limit, such as "30m".
        pins: Configuration overrides by key, as for `--set`.
        device: "cpu" or "cuda".
        final_seeds: The number of new seeds with which each finalist is retrained.
        gpus_per_trial: The fraction of a GPU for each trial.
        cpus_per_trial: The number of threads for each trial.
        upload_images: Whether support images and thumbnails may go to a remote MLflow.

    Raises:
        UserError: If the input is invalid.
        RunError: If the search ends without a model.
    """
    run_directory = Path(out).expanduser().absolute()
    options = {
        "space": space,
        "data": data,
        "out": run_directory,
        "trials": trials,
        "time": time,
        "device": device,
        "final-seeds": final_seeds,
        "gpus-per-trial": gpus_per_trial,
        "cpus-per-trial": cpus_per_trial,
    }
    arguments = [f"--{name}={value}" for name, value in options.items() if value is not None]
    arguments += [f"--set={key}={format_value(value)}" for key, value in (pins or {}).items()]
    arguments += ["--upload-images"] if upload_images else []
    command = [sys.executable, "-u", "-m", "pipeline.search", *arguments]
    status, output_tail = _run_subprocess(command)
    if status == 130:
        raise KeyboardInterrupt
    if status:
        message = output_tail.rpartition("error: ")[2].strip()
        raise UserError(message) if status == 2 else RunError(f"{message} (exit status {status})")
    result = json.loads((run_directory / "result.json").read_bytes())
    return SearchResult(run_directory / "best", run_directory / "report.html", result)


def _run_subprocess(command: list[str]) -> tuple[int, str]:
    """Return the exit status and the last lines of output.

    Output is copied to `sys.stderr`, because a notebook does not show the inherited descriptor.
    """
    # The subprocess must be able to import the caller's plug-ins.
    python_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    last_lines: deque[str] = deque(maxlen=_OUTPUT_TAIL_LINES)
    with subprocess.Popen(
        command,
        env=os.environ | {"PYTHONPATH": python_path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                print(line, end="", file=sys.stderr, flush=True)
                last_lines.append(line)
        except BaseException:
            _stop_subprocess(process)
            raise
    return process.returncode, "".join(last_lines)


def _stop_subprocess(process: subprocess.Popen[str]) -> None:
    """Wait before terminating: Ctrl-C also reaches `process`, and two signals abort cleanup."""
    try:
        process.communicate(timeout=_SHUTDOWN_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.terminate()
        process.communicate()
