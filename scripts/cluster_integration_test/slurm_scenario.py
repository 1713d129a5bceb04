"""The route of search.sbatch, on a real Slurm whose jobs run in a directory mounted by sshfs."""

import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from pipeline.training.checkpoint import read_checkpoint
from scripts.cluster_integration_test.client_project import (
    PROJECT_ROOT,
    SPACE_FILE,
    copy_project,
)
from scripts.cluster_integration_test.hosts import Host, generate_ssh_key, start_hosts, wait_until
from scripts.cluster_integration_test.scenario import (
    SEARCH_OPTIONS,
    SHARED_DIRECTORY,
    TRIAL_COUNT,
    Scenario,
    parse_finished_trials,
    verify_search,
)

_MAIN_TRIAL_COUNT = 24
_MOUNT_POINT = "/home/network"
# No plug-in uses cgroups, because they would be the real machine's.
_SLURM_CONFIG = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket=/run/munge.socket,cred_expire=10
StateSaveLocation=/tmp/slurm
SlurmdSpoolDir=/tmp/slurm
SlurmctldLogFile=/tmp/slurmctld.log
SlurmdLogFile=/tmp/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SlurmdTimeout=30
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=worker[1-2] CPUs=2 RealMemory=12000
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# Like NFS with `nolock`: a newly opened file is current, and locks stay on their host.
_SSHFS_OPTIONS = "dir_cache=no,attr_timeout=0,entry_timeout=0,StrictHostKeyChecking=accept-new"
_OTHER_SEARCH_OPTIONS = ["--space=protonet", "--set=model.backbone=conv4_pooled"]


class SlurmScenario(Scenario):
    """A controller that also serves the files, and two compute nodes with two CPUs each."""

    def __init__(self, hosts_directory: Path) -> None:
        shared_directory = hosts_directory / "shared"
        public_key = generate_ssh_key(shared_directory / "key")
        hosts = start_hosts(hosts_directory, public_key, ["head", "worker1", "worker2"])
        self.controller, *self.nodes = hosts
        self.interrupted_steps: set[tuple[int, int]] = set()
        copy_project(shared_directory / "project")
        self.job_directory = self.controller.home_directory.parent / Path(_MOUNT_POINT).name
        self.job_directory.mkdir()
        shutil.copy(PROJECT_ROOT / "search.sbatch", self.job_directory)
        shutil.copy(shared_directory / "project" / SPACE_FILE, self.job_directory)
        (shared_directory / "slurm.conf").write_text(_SLURM_CONFIG)
        (shared_directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (shared_directory / "munge.key").write_bytes(os.urandom(128))
        for host in hosts:
            host.environment = {
                "SLURM_CONF": f"{SHARED_DIRECTORY}/slurm.conf",
                "PYTHONPATH": f"{SHARED_DIRECTORY}/project",
            }
            (host.temp_directory / "slurm").mkdir()
            host.run_command(
                *("munged", "--force", f"--key-file={SHARED_DIRECTORY}/munge.key"),
                *("--socket=/run/munge.socket", "--pid-file=/run/munge.pid"),
                *("--log-file=/tmp/munge.log", "--seed-file=/tmp/munge.seed"),
            )
            host.start_command("slurmctld" if host is self.controller else "slurmd", "-D")
        for node in self.nodes:
            options = f"{_SSHFS_OPTIONS},IdentityFile={SHARED_DIRECTORY}/key"
            node.run_command("mkdir", _MOUNT_POINT)
            node.run_command("sshfs", "-o", options, f"head:{_MOUNT_POINT}", _MOUNT_POINT)
        wait_until(
            "both nodes are idle",
            lambda: self._run_command("sinfo", "-hNo%t").count("idle") == 4,
            60,
        )

    def _run_command(self, *command: str) -> str:
        return self.controller.run_command(*command, cwd=_MOUNT_POINT).stdout.strip()

    def _submit_job(self, sbatch_options: list[str], search_options: list[str]) -> str:
        resources = ["--nodes=2", "--cpus-per-task=1", "--mem=5G", "--gres=none", *sbatch_options]
        return self._run_command(
            "sbatch", "--parsable", *resources, "search.sbatch", *SEARCH_OPTIONS, *search_options
        )

    def _read_log(self, job_id: str) -> str:
        path = self.job_directory / f"slurm-{job_id}.out"
        return path.read_text() if path.exists() else ""

    def _get_job_field(self, job_id: str, name: str) -> str:
        return str(
            re.findall(rf"\b{name}=(\S+)", self._run_command("scontrol", "show", "job", job_id))[0]
        )

    def _wait_for_state(self, job_id: str, expected_state: str) -> None:
        def has_state() -> bool:
            state = self._get_job_field(job_id, "JobState")
            assert state not in ("FAILED", "TIMEOUT", "NODE_FAIL"), self._read_log(job_id)
            return state == expected_state

        wait_until(f"job {job_id} is {expected_state}", has_state)

    def _wait_for_paused_trials(self) -> None:
        def are_paused() -> bool:
            state = self._get_job_field(self.job_id, "JobState")
            assert state in ("PENDING", "RUNNING"), self._read_log(self.job_id)
            return all(node.list_paused_trials("validated") for node in self.nodes)

        wait_until("a trial is paused on each node", are_paused)

    def _delete_pause_markers(self, nodes: list[Host]) -> None:
        for node in nodes:
            for marker_path in node.temp_directory.glob("paused-*"):
                marker_path.unlink()

    def _read_interrupted_steps(self) -> set[tuple[int, int]]:
        """Return the trial number and the step of each checkpoint saved between validations."""
        paths = (self.job_directory / "runs/main/checkpoints").glob("*.pt")
        checkpoints = {int(path.name.split("-")[1]): read_checkpoint(path) for path in paths}
        return {
            (number, checkpoint.step)
            for number, checkpoint in checkpoints.items()
            if checkpoint.step not in (record.episode for record in checkpoint.history.records)
        }

    def _wait_for_requeue(self) -> None:
        """Wait until the job is pending, and assert that each node's trial saved a checkpoint."""
        self._wait_for_state(self.job_id, "PENDING")
        new_steps = self._read_interrupted_steps() - self.interrupted_steps
        assert len(new_steps) == len(self.nodes), (new_steps, self._read_log(self.job_id))
        self.interrupted_steps |= new_steps
        self._delete_pause_markers(self.nodes)

    def check_allocation(self) -> str:
        for node in self.nodes:
            (node.temp_directory / "pause-validated").touch()
        self.job_id = self._submit_job([], ["--out=runs/main", f"--trials={_MAIN_TRIAL_COUNT}"])
        self._wait_for_paused_trials()
        assert "2 nodes, each with 1 CPU cores" in self._read_log(self.job_id)
        return "a job with one of each node's two CPUs ran one trial on each node"

    def check_concurrent_job(self) -> str:
        job_id = self._submit_job([], [*_OTHER_SEARCH_OPTIONS, "--out=runs/second"])
        self._wait_for_state(job_id, "COMPLETED")
        log = self._read_log(job_id)
        summary = verify_search(self.job_directory / "runs/second", log, {"worker1", "worker2"})
        assert all(node.has_process("raylet") for node in self.nodes)
        return f"a second job on the same nodes left the first running: {summary}"

    def check_time_limit(self) -> str:
        def count_finished_trials() -> int:
            return len(parse_finished_trials(self._read_log(self.job_id)))

        initial_count = count_finished_trials()
        self._delete_pause_markers(self.nodes[:1])
        (pause_path := self.nodes[0].temp_directory / "pause-validated").unlink()
        wait_until("the paused trial ends", lambda: count_finished_trials() > initial_count)
        pause_path.touch()
        self._wait_for_paused_trials()
        minutes = int(self._get_job_field(self.job_id, "RunTime").split(":")[1]) + 2
        self._run_command("scontrol", "update", f"JobId={self.job_id}", f"TimeLimit={minutes}")
        self._wait_for_requeue()
        self._run_command(
            "scontrol", "update", f"JobId={self.job_id}", "TimeLimit=60", "StartTime=now"
        )
        self._wait_for_paused_trials()
        log = self._read_log(self.job_id)
        assert "near its time limit" in log and "resuming after" in log, log
        trial_count = count_finished_trials()
        return f"at its time limit, the job checkpointed and requeued after {trial_count} trials"

    def check_preemption(self) -> str:
        sbatch_options = [
            "--partition=urgent",
            "--nodes=1",
            "--nodelist=worker2",
            "--cpus-per-task=2",
        ]
        job_id = self._submit_job(sbatch_options, [*_OTHER_SEARCH_OPTIONS, "--out=runs/urgent"])
        self._wait_for_requeue()
        self._wait_for_state(job_id, "COMPLETED")
        # Its 5 GB are enough for one trial.
        log = self._read_log(job_id)
        assert "1 at a time" in log, log
        verify_search(self.job_directory / "runs/urgent", log, {"worker2"})
        self._wait_for_paused_trials()
        assert self._get_job_field(self.job_id, "Restarts") == "2"
        return "a one-node job preempted the search, which checkpointed and then resumed"

    def check_node_failure(self) -> str:
        self.nodes[1].power_off()
        (self.nodes[0].temp_directory / "pause-validated").unlink()
        self._wait_for_state(self.job_id, "COMPLETED")
        log = self._read_log(self.job_id)
        summary = verify_search(self.job_directory / "runs/main", log, {"worker1", "worker2"})
        for number, step in self.interrupted_steps:
            assert re.search(rf"Resuming trial {number} on \w+ from episode {step}\n", log), log
        assert not list(self.nodes[0].temp_directory.glob("fewshot-ray-*"))
        return f"the job outlived a failed node: {summary}"

    def check_shared_store(self) -> str:
        with closing(sqlite3.connect(self.job_directory / "mlflow.db")) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            statuses = [status for (status,) in connection.execute("SELECT status FROM runs")]
        assert statuses == ["FINISHED"] * (1 + _MAIN_TRIAL_COUNT + 2 * (1 + TRIAL_COUNT)), statuses
        return f"the MLflow store that both nodes wrote is intact, with {len(statuses)} runs"
