"""What importing the project does to a new process."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT, run_module

pytestmark = pytest.mark.integration


def test_no_module_changes_process_wide_state_on_import():
    changes = json.loads(run_module("tests.import_probe", cwd=ROOT).stdout)
    assert {"data_prep", "fsl_models", "search_spaces", "pipeline.tuning.runner"} <= changes.keys()
    assert {module: states for module, states in changes.items() if states} == {}


def test_command_modules_do_not_import_slow_libraries():
    source = (
        "import sys, pipeline.search, pipeline.train, pipeline.evaluate, pipeline.ui;"
        "print(*{'torch', 'ray', 'optuna', 'mlflow', 'pyarrow'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", source], cwd=ROOT, text=True) == "\n"
