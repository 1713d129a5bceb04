"""How scripts/obtain_python.sh selects an interpreter. Stubs replace Python and uv."""

import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration

SCRIPT = Path(__file__).parents[2] / "scripts/obtain_python.sh"
UV_STUB = 'if [ "$2" = find ]; then echo "$UV_PYTHON_INSTALL_DIR/bin/python"; else echo noise; fi'


def write_stub(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def run_script(directory):
    """Run the script in `directory`, with only `directory`/bin on PATH."""
    command = [shutil.which("bash"), SCRIPT, "3.14"]
    environment = {"PATH": str(directory / "bin")}
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


def test_working_interpreter_on_path_is_used(tmp_path):
    write_stub(tmp_path / "bin/python3.14", "exit 0")
    write_stub(tmp_path / ".uv/venv/bin/uv", UV_STUB)
    assert run_script(tmp_path).stdout == f"{tmp_path}/bin/python3.14\n"


@pytest.mark.parametrize("has_failing_shim", [False, True])
def test_uv_provides_a_missing_or_failing_interpreter(tmp_path, has_failing_shim):
    if has_failing_shim:
        write_stub(tmp_path / "bin/python3.14", "exit 127")
    write_stub(tmp_path / ".uv/venv/bin/uv", UV_STUB)
    assert run_script(tmp_path).stdout == f"{tmp_path}/.uv/python/bin/python\n"


def test_python3_runs_outside_the_project(tmp_path):
    (tmp_path / ".python-version").write_text("3.14")
    # Like a pyenv shim, this fails wherever .python-version selects the missing version.
    write_stub(tmp_path / "bin/python3", "[ ! -e .python-version ]")
    write_stub(tmp_path / ".uv/venv/bin/python", "exit 1")
    assert "pip could not install uv" in run_script(tmp_path).stderr


def test_failed_download_reports_the_cause_and_the_remedy(tmp_path):
    write_stub(tmp_path / ".uv/venv/bin/uv", '[ "$2" != install ]')
    process = run_script(tmp_path)
    assert (process.returncode, process.stdout) == (1, "")
    assert "uv could not download it" in process.stderr
    assert "make install PYTHON=" in process.stderr
