"""Helpers for tests that run `pipeline.search` as a subprocess, the driver."""

import json
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import QUICK_OVERRIDES, ROOT, format_set_options

PLUGIN_DIRECTORY = Path(__file__).parent / "plugins"
PLUGIN_ENVIRONMENT = {"PYTHONPATH": f"{ROOT}:{PLUGIN_DIRECTORY}"}
TRIAL_FINISHED_PATTERN = r"left\] Trial (\d+)"

_TIMEOUT_SECONDS = 300


def build_search_command(dataset, episode_count=18):
    """Return the module and the arguments of a search over the smallest ProtoNet models."""
    values = QUICK_OVERRIDES | {"model.backbone": "conv4_pooled", "train.episodes": episode_count}
    arguments = ["--space", "protonet", "--data", dataset.path, *format_set_options(values)]
    return ["pipeline.search", *arguments]


def read_result(working_directory):
    """Return the result of a search that ran with `--out out`."""
    return json.loads((working_directory / "out/result.json").read_text())


def parse_finished_trials(stderr):
    """Return the numbers of the trials whose end the log reports, including any duplicates."""
    return [int(number) for number in re.findall(TRIAL_FINISHED_PATTERN, stderr)]


def read_until(stream, pattern):
    """Return the lines of `stream` up to the first match of `pattern`. Fail if it ends before."""
    text = ""
    while not re.search(pattern, text):
        line = stream.readline()
        assert line, text
        text += line
    return text


def wait_until(get_value, driver):
    """Return the first true result of `get_value`. Fail if `driver` exits or on a timeout."""
    deadline = time.time() + _TIMEOUT_SECONDS
    while not (value := get_value()):
        assert driver.poll() is None, driver.stderr.read()
        assert time.time() < deadline
        time.sleep(0.2)
    return value


def list_descendants(driver):
    return psutil.Process(driver.pid).children(recursive=True)


def kill_process_tree(driver):
    for process in [psutil.Process(driver.pid), *list_descendants(driver)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def assert_processes_exit(processes):
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
