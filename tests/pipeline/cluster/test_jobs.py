"""Detached jobs and the agent that manages them, with real processes."""

import io
import json
import os
import signal
import time

import pytest

from pipeline.cluster import agent
from pipeline.cluster.job_spec import JobSpec
from pipeline.cluster.jobs import DetachedJob
from pipeline.core.errors import RunError, UserError

pytestmark = pytest.mark.usefixtures("home_directory")

# A request as the first release serializes it, and the job ID that it derives.
RELEASED_REQUEST = {
    "cluster_file": "cluster.yaml",
    "title": "--space=space.yaml --data=cifar_fs",
    "arguments": ["--space=lmpnet", "--data=cifar_fs", "--time=1h", "--trials=9"],
    "environment": {"MLFLOW_TRACKING_URI": "https://mlflow.invalid"},
    "plugin_folders": ["fewshot-search/inputs/0123"],
    "code": {"pipeline/search.py": "0123456789abcdef"},
    "format_version": 1,
}
RELEASED_JOB_ID = "5eed6550"


def start_shell_job(job_id, script, *arguments):
    job = DetachedJob(job_id)
    with job.lock():
        command = ["bash", "-c", script, job_id, *arguments]
        job.start(f"--space={job_id}", command, {"VARIABLE": "value"})
    return job


def start_sleeping_job(job_id):
    """Start a job that exits with code 130 on SIGTERM, and wait until its trap is installed."""
    job = start_shell_job(job_id, "trap 'exit 130' TERM; sleep 60 & echo ready; wait")
    deadline = time.monotonic() + 30
    while not job.stdout_path.read_text():
        assert time.monotonic() < deadline, job.stderr_path.read_text()
        time.sleep(0.01)
    return job


def test_job_spec_keeps_the_released_wire_format():
    spec = JobSpec.from_json(json.dumps(RELEASED_REQUEST))
    assert json.loads(spec.to_json()) == RELEASED_REQUEST
    assert spec.job_id == RELEASED_JOB_ID
    with pytest.raises(UserError, match=r"format version 2.*ray up"):
        JobSpec.from_json(json.dumps(RELEASED_REQUEST | {"format_version": 2}))


def test_agent_keeps_the_released_verbs(cluster_file_path, simulate_head, capsys):
    released_verbs = {"start", "follow", "seen", "status", "stop", "pack", "worker-options"}
    assert agent.VERBS.keys() >= released_verbs
    simulate_head(cluster_file_path)
    agent.VERBS["worker-options"]()
    assert capsys.readouterr().out == "--num-cpus=4 --num-gpus=1\n"


def test_agent_rejects_a_job_without_ray_or_with_outdated_code(
    cluster_file_path, simulate_head, monkeypatch
):
    def check_rejection(expected_message):
        monkeypatch.setattr("sys.stdin", io.StringIO(json.dumps(RELEASED_REQUEST)))
        with pytest.raises(UserError, match=expected_message):
            agent.start_job()

    monkeypatch.setattr(DetachedJob, "start", lambda *_: pytest.fail("the job was started"))
    check_rejection("Ray is not running")
    simulate_head(cluster_file_path)
    check_rejection(r"pipeline/search\.py changed.*ray rsync-up cluster\.yaml")


@pytest.mark.integration
def test_job_preserves_arguments_streams_and_exit_code(home_directory, capfd):
    script = 'echo "$1"; echo $VARIABLE in $PWD >&2; exit 3'
    job = start_shell_job("job", script, "it's $(this); that")
    assert job.follow_output() == 3
    assert capfd.readouterr() == ("it's $(this); that\n", f"value in {home_directory}\n")
    assert job.has_unread_output
    job.mark_output_read()
    assert not job.has_unread_output

    job_directory = home_directory / "fewshot-search/searches/job"
    released_files = {"search.json", "status", "seen", "alive", "output.txt", "log.txt"}
    assert {path.name for path in job_directory.iterdir()} == released_files
    assert json.loads((job_directory / "search.json").read_text()).keys() == {"title", "group"}
    assert job_directory.parent.stat().st_mode & 0o077 == 0


@pytest.mark.integration
def test_stop_terminates_only_the_selected_job(capfd):
    first, second = start_sleeping_job("first"), start_sleeping_job("second")
    with pytest.raises(UserError, match="several searches"):
        agent.stop_jobs()
    with pytest.raises(UserError, match="no running search has the ID third"):
        agent.stop_jobs("third")
    agent.stop_jobs("first")
    assert (first.exit_code, first.has_unread_output, second.is_running) == (130, False, True)
    agent.print_status()
    assert "first  stopped   --space=first\nsecond  running" in capfd.readouterr().out
    agent.stop_jobs()
    assert not second.is_running


@pytest.mark.integration
def test_killed_job_is_neither_running_nor_finished():
    job = start_sleeping_job("job")
    os.killpg(job.process_group_id, signal.SIGKILL)
    with pytest.raises(RunError, match="killed on the head"):
        job.follow_output()
    assert not job.has_unread_output
