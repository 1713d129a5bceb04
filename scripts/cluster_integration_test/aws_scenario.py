"""The route of cluster.yaml: Ray's AWS provider and autoscaler v2, against moto."""

import json
import re
import shutil
import signal
import time
from pathlib import Path

import yaml

from pipeline.core.devices import LOGICAL_GPUS_VARIABLE
from scripts.cluster_integration_test.client_project import (
    PROJECT_ROOT,
    copy_project,
    patch_install_script,
)
from scripts.cluster_integration_test.hosts import (
    IP_ADDRESSES,
    HostProcess,
    generate_ssh_key,
    start_hosts,
    wait_until,
)
from scripts.cluster_integration_test.mlflow_checks import check_fetched_store
from scripts.cluster_integration_test.scenario import (
    SEARCH_OPTIONS,
    SHARED_DIRECTORY,
    TRIAL_COUNT,
    Scenario,
    parse_finished_trials,
    verify_search,
)

_MOTO_PORT = 4566
_AWS_ENVIRONMENT = {
    "AWS_ENDPOINT_URL": f"http://{IP_ADDRESSES['client']}:{_MOTO_PORT}",
    "AWS_ACCESS_KEY_ID": "none",
    "AWS_SECRET_ACCESS_KEY": "none",
    "AWS_EC2_METADATA_DISABLED": "true",
    "MOTO_EC2_LOAD_DEFAULT_AMIS": "false",
}
_DEPLOY_SCRIPT = """\
import json, pathlib, boto3
client = boto3.client("cloudformation", "us-west-2")
client.create_stack(
    StackName="fewshot",
    TemplateBody=pathlib.Path("cluster-access.yaml").read_text(),
    Parameters=[{"ParameterKey": "SshFrom", "ParameterValue": "10.77.0.1/32"}],
)
print(json.dumps(client.describe_stacks()["Stacks"][0]["Outputs"]))
"""
_RUN_DIRECTORY = "runs/main"


class AwsScenario(Scenario):
    """A client that also runs moto, two successive heads, and two workers."""

    def __init__(self, hosts_directory: Path) -> None:
        public_key = generate_ssh_key(hosts_directory / "shared/key")
        hosts = start_hosts(hosts_directory, public_key, list(IP_ADDRESSES))
        self.client, self.head, *self.workers, self.new_head = hosts
        self.client.environment = dict(_AWS_ENVIRONMENT)
        self.project_directory = project = self.client.home_directory / "project"
        copy_project(project)
        patch_install_script(project / "scripts/node/install.sh")
        with (project / "scripts/node/environment.sh").open("a") as script:
            for name, value in (_AWS_ENVIRONMENT | {LOGICAL_GPUS_VARIABLE: "1"}).items():
                script.write(f"export {name}={value}\n")
        shutil.copy(PROJECT_ROOT / "cluster-access.yaml", project)
        shutil.copy(Path(__file__).with_name("mock_aws.py"), project)
        addresses = {
            "m6i.xlarge": [self.head.ip_address, self.new_head.ip_address],
            "g5.xlarge": [worker.ip_address for worker in self.workers],
        }
        self._set_quota(0)
        moto = self._start_command("python", "mock_aws.py", str(_MOTO_PORT), json.dumps(addresses))
        moto.wait_for_output("listening")

    def _start_command(self, *command: str) -> HostProcess:
        return self.client.start_command(*command, cwd="project")

    def _set_quota(self, worker_count: int) -> None:
        (self.project_directory / "quota").write_text(str(worker_count))

    def _submit_search(self, *options: str) -> HostProcess:
        command = ["python", "-m", "pipeline.search", "--cluster=cluster.yaml", *SEARCH_OPTIONS]
        return self._start_command(
            *command, f"--out={_RUN_DIRECTORY}", "--gpus-per-trial=1", *options
        )

    def _launch_head(self, disk_gigabytes: int) -> str:
        """Write cluster.yaml with the stack's outputs, run `ray up`, and return its output."""
        text = (PROJECT_ROOT / "cluster.yaml").read_text()
        for key, value in (self.settings | {"max_workers": 2, "worker_cpus": 1}).items():
            text = re.sub(rf"(?m)^(    {key}: (&\w+ )?)\S+", rf"\g<1>{value}", text, count=1)
        config = yaml.safe_load(text.replace("VolumeSize: 150", f"VolumeSize: {disk_gigabytes}"))
        # The hosts have no cloud-init and no package mirror, and accept one key for root.
        config["setup_commands"] = config["setup_commands"][-1:]
        config["auth"] = {"ssh_user": "root", "ssh_private_key": f"{SHARED_DIRECTORY}/key"}
        for node_type in config["available_node_types"].values():
            node_type["node_config"]["KeyName"] = "key"
        (self.project_directory / "cluster.yaml").write_text(json.dumps(config))
        return self._start_command("ray", "up", "--yes", "cluster.yaml").wait_for_exit().stdout

    def _read_first_head_log(self) -> str:
        paths = self.head.home_directory.glob("fewshot-search/searches/*/log.txt")
        return "".join(path.read_text() for path in paths)

    def check_ray_up(self) -> str:
        outputs = json.loads(
            self._start_command("python", "-c", _DEPLOY_SCRIPT).wait_for_exit().stdout
        )
        self.settings = {item["Description"].split()[0]: item["OutputValue"] for item in outputs}
        self._launch_head(150)
        assert self.head.has_process("autoscaler/v2/monitor.py")
        return "the stack was deployed, and ray up started a head with autoscaler v2"

    def check_zero_quota(self) -> str:
        stderr = self._submit_search("--worker-timeout=25s").wait_for_exit(1).stderr
        error = stderr.partition("error: ")[2]
        assert "MaxSpotInstanceCountExceeded" in error and "ray down" in error, stderr
        assert "All G and VT Spot Instance Requests" in error, stderr
        assert (self.project_directory / "requests").read_text().split()[0] == "2"
        return "both workers were requested at once; the search named the quota of 0, and stopped"

    def check_partial_quota(self) -> str:
        self._set_quota(1)
        (self.workers[0].temp_directory / "pause-validated").touch()
        search = self._submit_search()
        search.wait_until("a trial pauses", lambda: self.workers[0].list_paused_trials("validated"))
        search.wait_for_output("1 at a time")
        assert "1 of 2 workers have started" in search.stderr_path.read_text()
        search.send_signal(signal.SIGINT)
        search.wait_for_exit(130)
        self._set_quota(2)
        wait_until(
            "the second worker has run the other trials",
            lambda: len(parse_finished_trials(self._read_first_head_log())) == TRIAL_COUNT - 1,
        )
        return "the search planned for the one worker that came, and used a second that came later"

    def check_head_replacement(self) -> str:
        # Two of the mirror's intervals.
        time.sleep(5)
        self.head.power_off()
        (self.workers[0].temp_directory / "pause-validated").unlink()
        assert "Terminated head node" in self._launch_head(200)
        self.log = self._read_first_head_log() + self._submit_search().wait_for_exit().stderr
        run_directory = self.new_head.home_directory / _RUN_DIRECTORY
        summary = verify_search(run_directory, self.log, {"worker1", "worker2"})
        return f"a larger disk replaced the head while no client was attached: {summary}"

    def check_fetch_after_ray_down(self) -> str:
        self._start_command("ray", "down", "--yes", "cluster.yaml").wait_for_exit()
        self.new_head.power_off()
        command = ["python", "-m", "pipeline.cluster", "fetch", "cluster.yaml", "--out=fetched"]
        assert "Fetching from s3://" in self._start_command(*command).wait_for_exit().stderr
        run_directory = self.project_directory / "fetched" / _RUN_DIRECTORY
        verify_search(run_directory, self.log, {"worker1", "worker2"})
        check_fetched_store(self.client, "project/fetched", _RUN_DIRECTORY, 1 + TRIAL_COUNT)
        return "after ray down, fetch read the run, the MLflow store and the model from the bucket"
