"""Run a route of docs/cluster.md between namespaces on this machine. Needs root."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import data_prep
from pipeline.cli import run_command
from pipeline.core.errors import RunError, UserError
from scripts.cluster_integration_test.client_project import PROJECT_ROOT
from scripts.cluster_integration_test.hosts import UNSHARE_COMMAND

_COMMON_PROGRAMS = ("/usr/sbin/sshd", "ssh", "rsync", "ip", "ps", "curl", "unshare", "nsenter")
REQUIRED_PROGRAMS = dict.fromkeys(("ssh", "ray", "aws"), _COMMON_PROGRAMS) | {
    "slurm": (*_COMMON_PROGRAMS, "slurmctld", "slurmd", "munged", "sshfs")
}
"""By route."""
_PACKAGE = "scripts.cluster_integration_test"


def can_create_namespaces() -> bool:
    """Return whether this process is root and may create the hosts' namespaces."""
    if os.geteuid() != 0:
        return False
    return subprocess.run([*UNSHARE_COMMAND, "true"], capture_output=True).returncode == 0


def _check_requirements(route: str) -> None:
    if missing_programs := [name for name in REQUIRED_PROGRAMS[route] if not shutil.which(name)]:
        raise UserError(
            f"the cluster integration test needs {', '.join(missing_programs)}. On Debian, install "
            "openssh-server, rsync, iproute2, procps and curl, and for Slurm slurm-wlm and sshfs."
        )
    if not can_create_namespaces():
        raise UserError(
            "the cluster integration test cannot create namespaces. Run it as root, and not in an "
            "unprivileged container."
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {_PACKAGE}", description=__doc__)
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the hosts' files in this new directory"
    )
    parser.add_argument("route", choices=REQUIRED_PROGRAMS, nargs="?", default="ssh")
    parser.add_argument(
        "--data", default="glyphs", metavar="D", help="the dataset of every route except ssh"
    )
    arguments = parser.parse_args()
    keep_directory = arguments.keep
    _check_requirements(arguments.route)
    shard_directory = data_prep.load(arguments.data).path
    if keep_directory:
        if keep_directory.exists():
            raise UserError(f"{keep_directory} already exists. Pass a new directory to --keep.")
        keep_directory.mkdir(parents=True)
    with tempfile.TemporaryDirectory(
        prefix="cluster-test-", ignore_cleanup_errors=True
    ) as temp_directory:
        hosts_directory = Path(keep_directory or temp_directory).resolve()
        # The scenario is PID 1 of a new PID namespace, so every host is killed when it exits.
        command = [sys.executable, "-m", f"{_PACKAGE}.run_steps", arguments.route]
        command += [str(hosts_directory), str(shard_directory)]
        if subprocess.run([*UNSHARE_COMMAND, *command], cwd=PROJECT_ROOT).returncode:
            raise RunError(
                "the cluster integration test failed. Pass --keep DIR to keep the hosts' logs."
            )


if __name__ == "__main__":
    run_command(main)
