"""The report survives failing and hanging parts, and summarizes utilization correctly."""

import os
import time

import psutil
import pytest

from benchmarks.gpu_report.parts import PART_NAMES, create_stages
from benchmarks.gpu_report.runner import Part, Report
from benchmarks.search_utilization import GpuSample, print_utilization_table, read_gpu_sample

HANGING_SCRIPT = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print(f"child {child.pid}")
time.sleep(600)
"""
# This exits only if the report is written while the part runs.
WAITING_SCRIPT = """
import pathlib, time
while "| last | " + "running" not in pathlib.Path("{report_path}").read_text():
    time.sleep(0.05)
"""


def run_report(directory, scripts, *, time_limit=600, timeouts=None):
    stages = [
        [Part(name, name, ["-c", script], (timeouts or {}).get(name, 60))]
        for name, script in scripts.items()
    ]
    report = Report(directory / "report.md", "# Title", stages, directory)
    report.run_parts(os.environ, time.monotonic() + time_limit)
    return [run.status for run in report.runs], (directory / "report.md").read_text()


@pytest.mark.integration
def test_failing_and_hanging_parts_do_not_stop_later_parts(tmp_path):
    scripts = {
        "failing": "raise ValueError('invalid ' + 'shape')",
        "hanging": HANGING_SCRIPT,
        "last": WAITING_SCRIPT.format(report_path=tmp_path / "report.md"),
    }
    statuses, text = run_report(tmp_path, scripts, timeouts={"hanging": 3})
    assert statuses == ["failed with exit status 1", "timed out", "passed"]
    assert "ValueError: invalid shape" in text
    child_pid = int((tmp_path / "hanging.stdout.txt").read_text().split()[1])
    assert f"child {child_pid}" in text
    assert not psutil.pid_exists(child_pid) or psutil.Process(child_pid).status() == "zombie"


def test_no_part_starts_after_the_time_limit(tmp_path):
    statuses, text = run_report(tmp_path, {"late": "print(1)"}, time_limit=0)
    assert statuses == ["not run: the overall time limit was reached"]
    assert statuses[0] in text


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["search"], [["setup"], ["search"]]),
        (["test"], [["setup"], ["compile"], ["test"]]),
        (PART_NAMES, [["setup"], ["tests", "compile"], *([name] for name in PART_NAMES[1:])]),
    ],
)
def test_timed_parts_run_alone(names, expected, tmp_path):
    stages = create_stages(
        names, has_gpu=True, data=None, work_directory=tmp_path, search_arguments=None
    )
    assert [[part.name for part in stage] for stage in stages] == expected


def test_utilization_counts_each_sample_within_the_intervals_once(capsys):
    samples = [
        GpuSample(second, value, 100 + second) for second, value in enumerate([0, 80, 90, 7])
    ]
    print_utilization_table(samples, {"trials": [(0.5, 2.5), (1.5, 2.2)], "empty": []})
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "| trials | 2 | 85% | 85% | 102 |",
        "| empty | 0 |  |  |  |",
    ]


@pytest.mark.parametrize(
    ("output", "expected"), [("90, 1000\\n70, 3000\\n", (80, 3000)), ("[N/A], 0\\n", None)]
)
def test_nvidia_smi_output_is_parsed(output, expected, tmp_path, monkeypatch):
    executable = tmp_path / "nvidia-smi"
    executable.write_text(f"#!/bin/sh\nprintf '{output}'\n")
    executable.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    sample = read_gpu_sample()
    assert (sample and sample[1:]) == expected
