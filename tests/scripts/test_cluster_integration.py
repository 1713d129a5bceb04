"""Run the multi-host cluster integration test under pytest."""

import subprocess
import sys

import pytest

from scripts.cluster_integration_test.__main__ import REQUIRED_PROGRAMS, can_create_namespaces
from tests.requirements import require_program
from tests.support import ROOT

pytestmark = [pytest.mark.integration, pytest.mark.slow]


@pytest.mark.parametrize(
    ("route", "last_step"),
    [
        ("ssh", "ray down left no Ray process"),
        ("ray", "one that was lost"),
        ("slurm", "is intact"),
        ("aws", "from the bucket"),
    ],
)
def test_route_runs_from_start_to_end(route, last_step, tmp_path, monkeypatch):
    for program in REQUIRED_PROGRAMS[route]:
        require_program(program)
    if not can_create_namespaces():
        pytest.skip("creating namespaces needs root, outside an unprivileged container")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-m", "scripts.cluster_integration_test", route]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1800)
    print(process.stdout)
    assert process.returncode == 0, process.stderr
    assert last_step in process.stdout
    assert not any(tmp_path.iterdir())
