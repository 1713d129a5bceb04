"""Run `pipeline.search` to a registered model, sampling GPU utilization every second.

All arguments are passed to `pipeline.search`, which runs in a temporary directory, so --data must
be an absolute path or a known name. Without Ray, Optuna or MLflow, this exits with a message.
"""

import argparse
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.run_stores import open_mlflow_store, read_study
from benchmarks.subprocesses import get_child_environment
from pipeline.schemas.run_directory import RunDirectory

Interval = tuple[float, float]
"""A start and an end, as Unix times."""

_REQUIRED_PACKAGES = ("ray", "optuna", "mlflow")
_SAMPLE_INTERVAL_SECONDS = 1
_QUERY_TIMEOUT_SECONDS = 5
_QUERY_OPTIONS = ("--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits")


class GpuSample(NamedTuple):
    timestamp: float
    utilization: float
    """In percent, averaged over the GPUs."""
    memory_mebibytes: float
    """In use on the fullest GPU."""


def read_gpu_sample() -> GpuSample | None:
    """Return the current values of `nvidia-smi`, or None if it is missing or reports none."""
    if not shutil.which("nvidia-smi"):
        return None
    try:
        output = subprocess.check_output(
            ["nvidia-smi", *_QUERY_OPTIONS], text=True, timeout=_QUERY_TIMEOUT_SECONDS
        )
        rows = (map(float, line.split(",")) for line in output.splitlines())
        utilizations, memory_sizes = zip(*rows, strict=True)
    except (subprocess.SubprocessError, ValueError):
        return None
    return GpuSample(time.time(), fmean(utilizations), max(memory_sizes))


def run_sampled_search(arguments: Sequence[str], directory: Path) -> tuple[int, list[GpuSample]]:
    """Run the search in `directory`, and print its summary and the samples, even if interrupted.

    Returns:
        The exit status and the samples.
    """
    samples, stdout_path = [], directory / "stdout.txt"
    with stdout_path.open("w") as stdout:
        process = subprocess.Popen(
            [sys.executable, "-m", "pipeline.search", *arguments, "--out=out"],
            cwd=directory,
            env=get_child_environment(),
            stdout=stdout,
        )
    try:
        while process.poll() is None:
            next_sample_time = time.monotonic() + _SAMPLE_INTERVAL_SECONDS
            if sample := read_gpu_sample():
                samples.append(sample)
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, next_sample_time - time.monotonic()))
    finally:
        process.terminate()
        if summary := stdout_path.read_text().strip():
            print(f"```\n{summary}\n```\n")
        timeline = " ".join(f"{sample.utilization:.0f}" for sample in samples)
        print(f"GPU utilization each second, in percent: {timeline or 'no nvidia-smi samples'}.")
    return process.returncode, samples


def read_trial_intervals(directory: RunDirectory) -> dict[str, list[Interval]]:
    """Return, by description, the periods of the search over which to summarize utilization."""
    trials = read_study(directory)
    lifetimes = [
        (trial.datetime_start.timestamp(), trial.datetime_complete.timestamp())
        for trial, _ in trials
        if trial.datetime_start and trial.datetime_complete
    ]
    return {
        "While a trial exists, including worker start-up": lifetimes,
        "While a trial trains or validates": [
            (validation.timestamp - validation.seconds, validation.timestamp)
            for _, record in trials
            for validation in record.validations
        ],
    }


def print_utilization_table(
    samples: Sequence[GpuSample], intervals_by_period: dict[str, list[Interval]]
) -> None:
    """Print statistics of the samples that fall within each period's intervals."""
    print_table_header("Period", "Samples", "Mean utilization", "Median", "Peak memory, MiB")
    for period, intervals in intervals_by_period.items():
        selected = [s for s in samples if any(a <= s.timestamp <= b for a, b in intervals)]
        if not selected:
            print_table_row(period, 0, "", "", "")
            continue
        values = [sample.utilization for sample in selected]
        peak_memory = max(sample.memory_mebibytes for sample in selected)
        print_table_row(
            period, len(values), f"{fmean(values):.0f}%", f"{median(values):.0f}%", int(peak_memory)
        )


def print_trial_table(result: dict[str, Any]) -> None:
    """Print the trials of a parsed result.json, with the devices that their attempts recorded."""
    print(f"\nHardware in result.json: {result['hardware']}.")
    print_table_header("Trial", "State", "Backbone", "Episodes", "Seconds", "Score", "Devices")
    for trial in result["trials"]:
        devices = {str(attempt.get("device") or "not recorded") for attempt in trial["starts"]}
        print_table_row(
            trial["number"],
            " ".join([trial["state"], *trial["reason"].split()]),
            trial["config"]["model.backbone"],
            f"{trial['episodes']:,}",
            f"{trial['seconds']:.1f}",
            "" if trial["score"] is None else f"{trial['score']:.2f}",
            ", ".join(sorted(devices)),
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.search_utilization", description=__doc__
    )
    _, search_arguments = parser.parse_known_args()
    if missing_packages := [name for name in _REQUIRED_PACKAGES if not find_spec(name)]:
        sys.exit(
            f"No search was run, because these packages are missing: {', '.join(missing_packages)}."
            " Install them, or see scripts/build_offline_bundle.sh."
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp_name:
        directory, start_time = Path(temp_name), time.time()
        exit_status, samples = run_sampled_search(search_arguments, directory)
        if exit_status:
            sys.exit(f"pipeline.search exited with status {exit_status}.")
        run_directory = RunDirectory(directory / "out")
        whole_command = {"The whole command": [(start_time, time.time())]}
        print_utilization_table(samples, whole_command | read_trial_intervals(run_directory))
        print_trial_table(json.loads(run_directory.result_file.read_text()))
        versions = open_mlflow_store(directory).search_model_versions()
    if not versions:
        sys.exit("The search registered no model in MLflow.")
    print(f"\nRegistered in MLflow: `{versions[0].name}`, version {versions[0].version}.")


if __name__ == "__main__":
    main()
