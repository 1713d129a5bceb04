"""The client's commands against the real agent, with an `ssh` stub that runs it locally."""

import os
import shlex
import sys
from pathlib import Path

import pytest

from pipeline.cluster.jobs import DetachedJob, list_jobs
from tests.support import run_module

pytestmark = pytest.mark.integration


@pytest.fixture
def run_client(home_directory, cluster_file_path, monkeypatch):
    """A function that runs a module. The client and the head share `home_directory`."""
    stub_directory = home_directory / "bin"
    stub_directory.mkdir()
    for name, script in {"ssh": 'exec bash -c "${@: -1}"', "rsync": "exit 1"}.items():
        (stub_directory / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (stub_directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(stub_directory), prepend=os.pathsep)
    environment_script = home_directory / "fewshot-search/node/environment.sh"
    environment_script.parent.mkdir(parents=True)
    environment_script.write_text(f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH\n")
    return lambda *command, **options: run_module(*command, cwd=home_directory, **options)


@pytest.mark.parametrize(
    ("flags", "expects_info", "expects_debug"),
    [([], True, False), (["--quiet"], False, False), (["--verbose"], True, True)],
)
def test_stop_logs_at_the_requested_level(
    run_client, cluster_file_path, flags, expects_info, expects_debug
):
    job = DetachedJob("job")
    with job.lock():
        job.start("title", ["sleep", "60"], {})
    stderr = run_client("pipeline.cluster", "stop", cluster_file_path, *flags).stderr
    assert not job.is_running
    assert ("Stopped search job" in stderr) == expects_info
    assert ("pipeline.cluster.agent stop" in stderr) == expects_debug


def test_quiet_fetch_prints_its_results(run_client, cluster_file_path, home_directory):
    for name in ("finished/plan.json", "finished/result.json", "interrupted/plan.json"):
        (path := home_directory / "runs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    process = run_client("pipeline.cluster", "--quiet", "fetch", cluster_file_path, "--out=copy")
    assert process.stdout.splitlines() == [
        "Fetched into copy",
        "Model      copy/runs/finished/best",
        "Unfinished copy/runs/interrupted",
    ]
    assert (home_directory / "copy/runs/finished/result.json").read_text() == "finished/result.json"


def test_quiet_search_passes_its_log_level_to_the_head(
    run_client, cluster_file_path, home_directory, simulate_head
):
    # The agent starts `pipeline.search` with its own sys.executable. Replace that with `echo`.
    (home_directory / "hooks").mkdir()
    (home_directory / "hooks/sitecustomize.py").write_text("import sys; sys.executable = 'echo'\n")
    with (home_directory / "fewshot-search/node/environment.sh").open("a") as script:
        script.write('export PYTHONPATH="$HOME/hooks:$PYTHONPATH"\n')
    simulate_head(cluster_file_path)
    process = run_client(
        "pipeline.search", "--cluster", cluster_file_path, "--quiet", "--space", "lmpnet"
    )
    assert process.stdout == "-m pipeline.search --space=lmpnet --data=omniglot --quiet\n"
    assert process.stderr == ""
    (job,) = list_jobs()
    assert not job.has_unread_output
