"""The route of cluster-local.yaml, from `ray up` to `ray down`."""

import json
import shlex
import signal
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

from scripts.cluster_integration_test.client_project import (
    CLUSTER_FILE,
    IMAGE_DIRECTORY,
    PRIVATE_CONTENT,
    SPACE_FILE,
    create_client_project,
)
from scripts.cluster_integration_test.hosts import (
    Host,
    HostProcess,
    generate_ssh_key,
    start_hosts,
    wait_until,
)
from scripts.cluster_integration_test.mlflow_checks import (
    check_fetched_store,
    list_runs_through_tunnel,
)
from scripts.cluster_integration_test.scenario import QUICK_OPTIONS, Scenario

_TRIAL_COUNT = 6
# A parent run and its trials for the main search, and for the one-trial search on the head.
_MLFLOW_RUN_COUNT = (1 + _TRIAL_COUNT) + (1 + 1)
_RUN_DIRECTORY = "runs/Ann's search"
_CURL_CONNECTION_FAILED = 7
# How long a search waits for a worker that it considers to be starting.
_STRAGGLER_SECONDS = 180
_SEARCH_COMMAND = [
    *("python", "-m", "pipeline.search", "--cluster", CLUSTER_FILE, "--space", SPACE_FILE),
    *("--data", IMAGE_DIRECTORY, "--out", _RUN_DIRECTORY, f"--trials={_TRIAL_COUNT}"),
    *("--gpus-per-trial=0.5", *QUICK_OPTIONS),
]


class SshScenario(Scenario):
    """A client, a head and two workers. It generates its own images, to measure their transfer."""

    def __init__(self, hosts_directory: Path) -> None:
        ssh_key_path = hosts_directory / "key"
        public_key = generate_ssh_key(ssh_key_path)
        self.client, self.head, *self.workers = start_hosts(hosts_directory, public_key)
        self.project_directory = create_client_project(self.client, ssh_key_path)

    def _run_on_client(self, *command: str, expected_exit_code: int = 0) -> "CompletedProcess[str]":
        return self.client.run_command(
            *command, cwd="project", expected_exit_code=expected_exit_code
        )

    def _run_cluster_command(
        self, subcommand: str, expected_exit_code: int = 0
    ) -> "CompletedProcess[str]":
        command = ["python", "-m", "pipeline.cluster", subcommand, CLUSTER_FILE]
        return self._run_on_client(*command, expected_exit_code=expected_exit_code)

    def _submit_search(self, *extra_options: str) -> HostProcess:
        return self.client.start_command(*_SEARCH_COMMAND, *extra_options, cwd="project")

    def _read_result(self, run_directory: str) -> dict[str, Any]:
        path = self.head.home_directory / run_directory / "result.json"
        return dict(json.loads(path.read_bytes()))

    def _wait_for_paused_trials(self) -> None:
        self.search_process.wait_until(
            "two trials are paused on each worker",
            lambda: all(len(worker.list_paused_trials("start")) == 2 for worker in self.workers),
        )

    def check_ray_up(self) -> str:
        for host in (self.client, self.head, *self.workers):
            assert host.run_command("ip", "route", "show", "default").stdout == ""
        assert "ray up" in self._run_cluster_command("status", expected_exit_code=2).stderr
        stdout = self._run_on_client("ray", "up", "--yes", CLUSTER_FILE).stdout
        assert "Usage stats collection is disabled" in stdout
        for worker in self.workers:
            address_path = worker.temp_directory / "ray/ray_current_cluster"
            wait_until(f"Ray runs on {worker.name}", address_path.exists)
        return "ray up started a head and two workers, none with a default route"

    def check_isolation(self) -> str:
        for node in (self.head, *self.workers):
            assert (node.home_directory / "fewshot-search/app/pipeline/search.py").exists()
            node.run_command("grep", "-rq", PRIVATE_CONTENT, ".", expected_exit_code=1)
        curl = ["curl", "--silent", "--output", "/dev/null", "--write-out", "%{http_code}"]
        self.client.run_command(
            *curl, f"{self.head.ip_address}:8265", expected_exit_code=_CURL_CONNECTION_FAILED
        )
        assert self.head.run_command(*curl, "127.0.0.1:8265/api/jobs/").stdout == "401"
        return "no private file was uploaded; the dashboard is on loopback and requires the token"

    def check_user_errors(self) -> str:
        def get_error_output(*options: str) -> str:
            command = ["python", "-m", "pipeline.search", "--space=protonet", *options]
            return self._run_on_client(*command, expected_exit_code=2).stderr

        stderr = get_error_output("--data=/nowhere")
        assert f"--cluster {CLUSTER_FILE}" in stderr, stderr
        edited_path = self.project_directory / "search_spaces/protonet.yaml"
        edited_path.write_text(f"{edited_path.read_text()}\n")
        stderr = get_error_output("--cluster", CLUSTER_FILE)
        assert "protonet.yaml changed" in stderr, stderr
        self._run_on_client("ray", "rsync-up", CLUSTER_FILE)
        stderr = get_error_output("--cluster", CLUSTER_FILE, "--data=/nowhere")
        assert "started on the head" in stderr, stderr
        assert "/nowhere" in stderr.partition("error: ")[2], stderr
        return "a missing --cluster, outdated code and an error on the head were each reported"

    def check_gpu_sharing(self) -> str:
        self.initial_byte_counts = {
            worker: worker.count_received_bytes() for worker in self.workers
        }
        for worker in self.workers:
            for phase in ("start", "validated"):
                (worker.temp_directory / f"pause-{phase}").touch()
        self.search_process = self._submit_search()
        self._wait_for_paused_trials()
        expected_allocation = {"gpu_fraction": 0.5, "gpu_ids": "0"}
        for worker in self.workers:
            assert worker.list_paused_trials("start") == [expected_allocation] * 2
        return "--cluster uploaded a space, a plug-in and a dataset; two trials share each GPU"

    def check_stop_and_resume(self) -> str:
        self._run_cluster_command("stop")
        self.search_process.wait_for_exit(130)
        assert "stopped" in self._run_cluster_command("status").stdout
        for worker in self.workers:
            for marker_path in worker.temp_directory.glob("paused-*"):
                marker_path.unlink()
        self.search_process = self._submit_search()
        self._wait_for_paused_trials()
        return "stop ended the search with exit code 130, and the same command resumed it"

    def check_client_disconnection(self) -> str:
        self.search_process.send_signal(signal.SIGINT)
        assert "Detached" in self.search_process.wait_for_exit(130).stderr
        process = self._submit_search()
        process.wait_until(
            "the output is replayed", lambda: "resuming" in process.stderr_path.read_text().lower()
        )
        assert "is already running" in process.stderr_path.read_text()
        self.client.disconnect_network()
        assert "lost the connection" in process.wait_for_exit(1).stderr
        return "the search kept running after Ctrl-C and after the client's network failed"

    def check_shard_transfer(self) -> str:
        for worker in self.workers:
            (worker.temp_directory / "pause-start").unlink()
        self.failing_worker = wait_until(
            "a trial has saved its first checkpoint",
            lambda: next(
                (worker for worker in self.workers if worker.list_paused_trials("validated")),
                None,
            ),
        )
        measurements = []
        for worker in self.workers:
            shard_paths = worker.home_directory.rglob("*.arrow")
            shard_bytes = sum(path.stat().st_size for path in shard_paths)
            received_bytes = worker.count_received_bytes() - self.initial_byte_counts[worker]
            measurements.append(
                f"{worker.name} {received_bytes / 1e6:.1f} MB for {shard_bytes / 1e6:.1f} MB"
            )
            assert 15e6 < shard_bytes < received_bytes < 1.5 * shard_bytes, measurements
        return f"each worker received the shards once in two launches: {', '.join(measurements)}"

    def check_worker_failure(self) -> str:
        self.failing_worker.power_off()
        self.workers.remove(self.failing_worker)
        (remaining_worker,) = self.workers
        (remaining_worker.temp_directory / "pause-validated").unlink()
        wait_until("the search ends", lambda: not self.head.has_process("-m pipeline.search"), 600)
        trials = self._read_result(_RUN_DIRECTORY)["trials"]
        assert len(trials) == _TRIAL_COUNT
        assert {trial["state"] for trial in trials} <= {"complete", "stopped"}, trials
        failed_host, remaining_host = self.failing_worker.name, remaining_worker.name
        migrations = [
            (trial["number"], next_attempt["episode"])
            for trial in trials
            for attempt, next_attempt in pairwise(trial["starts"])
            if (attempt["host"], next_attempt["host"]) == (failed_host, remaining_host)
            and next_attempt["episode"] > 0
        ]
        assert migrations, trials
        host_names = {attempt["host"] for trial in trials for attempt in trial["starts"]}
        assert host_names == {failed_host, remaining_host}
        trial_number, episode = migrations[0]
        return (
            f"{failed_host} was killed; trial {trial_number} resumed from episode {episode} on "
            f"{remaining_host}"
        )

    def check_client_reconnection(self) -> str:
        self.client.reconnect_network()
        output = self._submit_search("--quiet").wait_for_exit()
        assert "ended while no client was attached" in output.stderr
        test_accuracy = self._read_result(_RUN_DIRECTORY)["best"]["test"]["accuracy"]
        assert f"{test_accuracy:.2f}%" in output.stdout
        assert f"pipeline.cluster fetch {CLUSTER_FILE}" in output.stdout
        return "the same command, with --quiet, replayed the result that the client had missed"

    def check_search_started_on_head(self) -> str:
        command = [
            *("python", "-m", "pipeline.search", "--space=protonet", "--out=runs/on-head"),
            *("--trials=1", "--set=model.backbone=conv4", *QUICK_OPTIONS),
        ]
        start_time = time.monotonic()
        self._run_on_client("ray", "exec", CLUSTER_FILE, shlex.join(command))
        assert time.monotonic() - start_time < _STRAGGLER_SECONDS, "it waited for the dead worker"
        result = self._read_result("runs/on-head")
        assert result["dataset"]["name"] == "glyphs"
        host_names = [attempt["host"] for attempt in result["trials"][0]["starts"]]
        assert host_names == [self.workers[0].name]
        return "a search started on the head used the live worker and the cluster file's dataset"

    def check_mlflow_tunnel(self) -> str:
        ui_process = self.client.start_command(
            "python", "-m", "pipeline.cluster", "ui", CLUSTER_FILE, cwd="project"
        )
        runs = list_runs_through_tunnel(self.client, ui_process)
        assert len(runs) == _MLFLOW_RUN_COUNT, runs
        assert {run["info"]["status"] for run in runs} <= {"FINISHED", "KILLED"}
        self.client.run_command(
            *("curl", "--silent", f"{self.head.ip_address}:5000"),
            expected_exit_code=_CURL_CONNECTION_FAILED,
        )
        assert self.head.has_process("mlflow")
        ui_process.send_signal(signal.SIGINT)
        ui_process.wait_for_exit(130)
        wait_until("the MLflow server exits", lambda: not self.head.has_process("mlflow"), 60)
        return f"the tunnel served {len(runs)} runs, none still running, and closed on Ctrl-C"

    def check_fetch(self) -> str:
        summary = self._run_cluster_command("fetch").stdout
        fetch_directory = summary.splitlines()[0].removeprefix("Fetched into ")
        assert f"{fetch_directory}/{_RUN_DIRECTORY}/best" in summary
        for name in ("mlflow.db", "runs/local/x"):
            assert (self.project_directory / name).read_text() == PRIVATE_CONTENT
        check_fetched_store(
            self.client, f"project/{fetch_directory}", _RUN_DIRECTORY, _MLFLOW_RUN_COUNT
        )
        return "fetch downloaded every run, with readable artifacts and a registered model"

    def check_ray_down(self) -> str:
        nodes = (self.head, *self.workers)
        assert not any(_has_ray_exited(node) for node in nodes)
        self._run_on_client("ray", "down", "--yes", CLUSTER_FILE)
        for node in nodes:
            wait_until(f"Ray exits on {node.name}", partial(_has_ray_exited, node))
        assert "not running" in self._run_cluster_command("status").stdout
        assert "Ray is not running" in self._submit_search().wait_for_exit(2).stderr
        return "ray down left no Ray process"


def _has_ray_exited(node: Host) -> bool:
    return not node.has_process("/ray/", "ray::")
