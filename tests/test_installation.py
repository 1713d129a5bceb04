"""Install the last commit in a clean virtual environment, and use it outside the checkout."""

import csv
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.requirements import require_program
from tests.support import QUICK_OVERRIDES, ROOT, format_set_options, run_module

pytestmark = [pytest.mark.integration, pytest.mark.slow]


def run_isolated(*command, cwd):
    """Run `command` without PYTHONPATH, assert that it succeeds, and return its stdout."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def parse_labels(predictions_csv):
    return {row["path"]: row["label"] for row in csv.DictReader(predictions_csv.splitlines())}


@pytest.fixture(scope="module")
def venv_python(tmp_path_factory):
    """An interpreter that the tests share, because the dependencies take minutes to install."""
    require_program("git")
    venv_directory = tmp_path_factory.mktemp("venv")
    run_isolated(sys.executable, "-m", "venv", venv_directory, cwd=venv_directory)
    yield venv_directory / "bin/python"
    shutil.rmtree(venv_directory)


def build_wheel(venv_python, directory):
    # Build from a clone, so that ignored files or a stale build/ cannot hide a missing file.
    run_isolated("git", "clone", "--quiet", ROOT, "clone", cwd=directory)
    run_isolated(venv_python, "-m", "pip", "wheel", "--no-deps", "./clone", cwd=directory)
    shutil.rmtree(directory / "clone")
    return next(directory.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_prepares_searches_and_predicts(
    source, venv_python, blobs_source, tmp_path
):
    def run_installed(module, *arguments):
        return run_isolated(venv_python, "-m", module, *arguments, cwd=tmp_path)

    requirement = f"git+{ROOT.as_uri()}" if source == "git" else build_wheel(venv_python, tmp_path)
    run_installed("pip", "uninstall", "--yes", "fewshot-search")
    run_installed("pip", "install", "--no-compile", requirement)
    script = "import pipeline; print(pipeline.__file__)"
    package_path = run_isolated(venv_python, "-c", script, cwd=tmp_path)
    assert package_path.startswith(str(venv_python.parents[1]))

    run_installed("data_prep", blobs_source, "--out", "shards")
    search_options = ["--space", "lmpnet", "--data", "shards", "--out", "out", "--trials", "2"]
    run_installed("pipeline.search", *search_options, *format_set_options(QUICK_OVERRIDES))
    assert (tmp_path / "out/report.html").is_file()
    trials = json.loads((tmp_path / "out/result.json").read_text())["trials"]
    assert [trial["state"] in ("complete", "stopped") for trial in trials] == [True, True]

    image_arguments = ["--support", blobs_source / "test", blobs_source / "test"]
    predictions = run_installed("pipeline.predict", "out/best", *image_arguments)
    expected = run_module("pipeline.predict", "out/best", *image_arguments, cwd=tmp_path).stdout
    assert len(parse_labels(predictions)) == 192
    assert parse_labels(predictions) == parse_labels(expected)
    champion_uri = "models:/blobs-5way-5shot@champion"
    assert run_installed("pipeline.predict", champion_uri, *image_arguments) == predictions
