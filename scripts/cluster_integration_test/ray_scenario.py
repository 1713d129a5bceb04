"""The routes onto a running Ray: `--ray-address`, a Ray job, and the entry point of rayjob.yaml."""

import secrets
import shlex
from pathlib import Path

import yaml

from scripts.cluster_integration_test.client_project import PROJECT_ROOT, copy_project
from scripts.cluster_integration_test.hosts import Host, HostProcess, start_hosts
from scripts.cluster_integration_test.scenario import (
    FAST_HEALTH_CHECKS,
    SEARCH_OPTIONS,
    TRIAL_COUNT,
    Scenario,
    parse_finished_trials,
    verify_search,
)

_SEARCH_COMMAND = ["python", "-m", "pipeline.search", *SEARCH_OPTIONS]


class RayScenario(Scenario):
    """A cluster from `ray start`, with workers of two sizes, and a client that is not a node."""

    def __init__(self, hosts_directory: Path) -> None:
        hosts = start_hosts(hosts_directory)
        self.client, self.head, self.large_worker, self.small_worker = hosts
        self.address = f"{self.head.ip_address}:6379"
        self.submit_command = ["ray", "job", "submit", f"--address=http://{self.head.name}:8265"]
        token = secrets.token_hex(32)
        for host in hosts:
            host.environment = {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
            (host.home_directory / ".ray").mkdir()
            (host.home_directory / ".ray/auth_token").write_text(token)
        (self.head.home_directory / "ray_bootstrap_config.yaml").write_text("{}")
        self.head.environment |= FAST_HEALTH_CHECKS
        self.project_directory = self.client.home_directory / "project"
        copy_project(self.project_directory)
        # As in the Dockerfile's image.
        copy_project(self.head.home_directory / "image")
        self.head.environment["PYTHONPATH"] = str(self.head.internal_home_directory / "image")
        head_options = ["--head", "--num-cpus=0", "--dashboard-host=0.0.0.0"]
        self.head.run_command("ray", "start", "--disable-usage-stats", *head_options)

    def _start_worker(self, worker: Host, cpu_count: int, *variables: str) -> None:
        options = [f"--address={self.address}", f"--num-cpus={cpu_count}", "--memory=8000000000"]
        worker.run_command("env", *variables, "ray", "start", *options)

    def _start_search(self, *options: str, variable: str = "LANG=C.UTF-8") -> HostProcess:
        command = [*_SEARCH_COMMAND, f"--ray-address={self.address}", "--out=out", *options]
        return self.client.start_command("env", variable, *command, cwd="project")

    def check_connection_errors(self) -> str:
        stderr = (
            self._start_search(f"--ray-address={self.head.ip_address}:1").wait_for_exit(2).stderr
        )
        assert "cannot join the Ray cluster" in stderr, stderr
        stderr = self._start_search(variable="RAY_AUTH_TOKEN=outdated").wait_for_exit(2).stderr
        assert "requires another token" in stderr, stderr
        return "a closed port and an outdated token were each reported"

    def check_library_mismatch(self) -> str:
        metadata_directory = self.small_worker.temp_directory / "old/torch-1.13.1.dist-info"
        metadata_directory.mkdir(parents=True)
        (metadata_directory / "METADATA").write_text("Name: torch\nVersion: 1.13.1\n")
        self._start_worker(self.small_worker, 1, "PYTHONPATH=/tmp/old")
        stderr = self._start_search().wait_for_exit(2).stderr
        expected = f"{self.small_worker.name} ({self.small_worker.ip_address}): torch is 1.13.1"
        assert expected in stderr, stderr
        assert not (self.project_directory / "out").exists()
        # This host has its own PID namespace, so no other Ray is affected.
        self.small_worker.run_command("ray", "stop", "--force")
        return "a worker with another version of torch was named before the search started"

    def check_ray_job(self) -> str:
        self._start_worker(self.large_worker, 2)
        self._start_worker(self.small_worker, 1)
        output = self.client.run_command(
            *self.submit_command,
            "--working-dir=.",
            "--",
            *_SEARCH_COMMAND,
            "--out=runs/job",
            cwd="project",
        ).stdout
        assert "one node with 2 CPU cores; one node with 1 CPU cores" in output, output
        assert (self.head.home_directory / "mlflow.db").exists()
        summary = verify_search(
            self.head.home_directory / "runs/job", output, {"worker1", "worker2"}
        )
        return f"the bare command in `ray job submit --working-dir`: {summary}"

    def check_rayjob_manifest(self) -> str:
        _, job = yaml.safe_load_all((PROJECT_ROOT / "rayjob.yaml").read_text())
        pod = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
        (volume_mount,) = pod["containers"][0]["volumeMounts"]
        (volume := self.head.home_directory / "volume").mkdir()
        entrypoint = job["spec"]["entrypoint"].replace(
            volume_mount["mountPath"], "/home/head/volume"
        )
        # Later options replace the manifest's.
        options = [*SEARCH_OPTIONS, "--space=protonet", "--set=model.backbone=conv4_pooled"]
        # KubeRay's submitter also passes the entry point through a shell, without quotes.
        command = f"{shlex.join(self.submit_command)} -- {entrypoint} {shlex.join(options)}"
        output = self.client.run_command("bash", "-c", command).stdout
        (run_directory,) = volume.glob("runs/*")
        assert (volume / "mlflow.db").exists()
        summary = verify_search(run_directory, output, {"worker1", "worker2"})
        return f"the entry point of rayjob.yaml wrote to the volume: {summary}"

    def check_joining_and_lost_nodes(self) -> str:
        self.small_worker.run_command("ray", "stop", "--force")
        (self.large_worker.temp_directory / "pause-validated").touch()
        search = self._start_search()
        search.wait_until(
            "two trials have checkpoints",
            lambda: len(self.large_worker.list_paused_trials("validated")) == 2,
        )
        assert "2 at a time" in search.stderr_path.read_text()
        self._start_worker(self.small_worker, 1)
        search.wait_until(
            "the new worker has run the other trials",
            lambda: len(parse_finished_trials(search.stderr_path.read_text())) == TRIAL_COUNT - 2,
        )
        self.large_worker.power_off()
        log = search.wait_for_exit().stderr
        summary = verify_search(self.project_directory / "out", log, {"worker1", "worker2"})
        assert not self.client.has_process("/ray/", "ray::")
        assert self.head.has_process("gcs_server") and self.small_worker.has_process("raylet")
        return f"--ray-address, with a node that joined and one that was lost: {summary}"
