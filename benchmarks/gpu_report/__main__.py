"""Run the GPU tests, the benchmarks, a kernel profile and a search, and write one report.

It needs no installation, and a part that fails or hangs does not stop the others. Without a GPU,
every part runs on the CPU at a tiny size. Exits with status 1 unless every part passes.
"""

import argparse
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_report.parts import CPU_TIMEOUT_FACTOR, PART_NAMES, create_stages
from benchmarks.gpu_report.runner import PASSED, TERMINATION_TIMEOUT_SECONDS, Report
from benchmarks.subprocesses import PROJECT_DIRECTORY, get_child_environment

_GPU_TIME_LIMIT_SECONDS = 560
_DETECTION_TIMEOUT_SECONDS = 90
_DETECTION_SCRIPT = "import torch; torch.ones(1, device='cuda').add(1).item()"
_BASELINE_DESCRIPTION = """\
*Plain* is eager fp32 PyTorch with a `DataLoader`. *Expert* keeps the images on the GPU, augments
them there in batches, and uses bf16, channels-last, fused AdamW and `torch.compile` with CUDA
graphs. Both train with Adam or AdamW, while ours also runs Muon, which costs more. An episode is
5-way 5-shot with 15 queries, except at the tiny size."""


def find_gpu_error() -> str | None:
    """Return why PyTorch cannot run a CUDA kernel here, or None if it can."""
    command = [sys.executable, "-c", _DETECTION_SCRIPT]
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, timeout=_DETECTION_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"CUDA did not initialize within {_DETECTION_TIMEOUT_SECONDS} s"
    if process.returncode == 0:
        return None
    error_lines = [line for line in process.stderr.splitlines() if "Error: " in line]
    return error_lines[-1] if error_lines else f"exit status {process.returncode}"


def format_introduction(gpu_error: str | None) -> str:
    """Return the start of the report, which states whether it ran on a GPU."""
    paragraphs = ["# GPU report", _BASELINE_DESCRIPTION]
    if gpu_error:
        paragraphs.insert(
            1,
            "**No GPU was used. Every part ran on the CPU at a tiny size, only to check that it "
            f"works, so the figures below measure nothing.** CUDA is unavailable: `{gpu_error}`",
        )
    return "\n\n".join(paragraphs)


def create_parser() -> argparse.ArgumentParser:
    """Return the command-line parser."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        default=PROJECT_DIRECTORY / "runs/gpu-report",
        metavar="DIR",
        help="the directory for report.md and logs.tar.gz (default: runs/gpu-report)",
    )
    add("--data", metavar="D", help="RGB photos, raw or as shards (default: generated JPEGs)")
    add("--only", nargs="+", choices=PART_NAMES, default=PART_NAMES, help="the parts to run")
    add(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help=f"for the whole command (default: {_GPU_TIME_LIMIT_SECONDS} with a GPU)",
    )
    add(
        "--search-arguments",
        type=shlex.split,
        metavar="'ARGUMENT...'",
        help="replaces the default time, trial and --set arguments of the search",
    )
    return parser


def main() -> None:
    arguments, start_time = create_parser().parse_args(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    arguments.out.mkdir(parents=True, exist_ok=True)
    report_path, gpu_error, data = arguments.out / "report.md", find_gpu_error(), arguments.data
    default_time_limit = _GPU_TIME_LIMIT_SECONDS * (CPU_TIMEOUT_FACTOR if gpu_error else 1)
    time_limit = arguments.time_limit or default_time_limit
    deadline = start_time + time_limit - TERMINATION_TIMEOUT_SECONDS
    with tempfile.TemporaryDirectory(prefix="gpu-report-", ignore_cleanup_errors=True) as temp_name:
        work_directory = Path(temp_name)
        log_directory = work_directory / "logs"
        log_directory.mkdir()
        stages = create_stages(
            arguments.only,
            has_gpu=gpu_error is None,
            data=str(Path(data).resolve()) if data and Path(data).exists() else data,
            work_directory=work_directory,
            search_arguments=arguments.search_arguments,
        )
        environment = get_child_environment()
        if not data:
            environment["FEWSHOT_CACHE"] = str(work_directory / "cache")
        report = Report(report_path, format_introduction(gpu_error), stages, log_directory)
        try:
            report.run_parts(environment, deadline)
        finally:
            shutil.make_archive(str(arguments.out / "logs"), "gztar", work_directory, "logs")
            print(f"Report: {report_path}", flush=True)
    sys.exit(0 if all(run.status == PASSED for run in report.runs) else 1)


if __name__ == "__main__":
    main()
