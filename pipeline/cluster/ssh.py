"""Run commands on a cluster's head node, and upload files to it, over SSH.

`ray exec` is not used, because it discards exit codes and merges stdout with stderr.
"""

import io
import logging
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.cluster.config_file import ClusterFile
from pipeline.core.errors import RunError, UserError

logger = logging.getLogger(__name__)

SSH_ERROR_EXIT_CODE = 255
"""The exit code of `ssh` when the connection, rather than the remote command, fails."""
AGENT_LOG_LEVEL_VARIABLE = "FEWSHOT_AGENT_LOG_LEVEL"
"""Passes the client's log level to the agent. An older agent would reject an option."""

_SSH_OPTIONS = (
    "StrictHostKeyChecking=accept-new",
    "IdentitiesOnly=yes",
    "ExitOnForwardFailure=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=3",
    "LogLevel=ERROR",
)
_ENVIRONMENT_SCRIPT = "~/fewshot-search/node/environment.sh"


@dataclass(frozen=True)
class HeadConnection:
    """The address and credentials of a head node. Each command opens its own SSH connection."""

    cluster_file: ClusterFile
    host: str
    auth: dict[str, Any]
    """The `auth` section of the cluster file, with the key that Ray created, if any."""

    def build_module_command(
        self, module: str, *arguments: str, ssh_options: Iterable[str] = ()
    ) -> list[str]:
        """Return the `ssh` command that runs `python -m module` in the head's home directory."""
        message = (
            f"error: the project is not installed on {self.host}. "
            f"Run `ray up {self.cluster_file.path}`."
        )
        remote_command = shlex.join(["python", "-m", module, *arguments])
        logger.debug(f"Running on {self.host}: {remote_command}")
        script = (
            f"[ -e {_ENVIRONMENT_SCRIPT} ] || {{ echo {shlex.quote(message)} >&2; exit 2; }}; "
            f"source {_ENVIRONMENT_SCRIPT}; "
            f"{AGENT_LOG_LEVEL_VARIABLE}={logger.getEffectiveLevel()} exec {remote_command}"
        )
        ssh_command = [*self._build_ssh_command(), *ssh_options]
        return [*ssh_command, "--", self.host, shlex.join(["bash", "-c", script])]

    def build_agent_command(self, verb: str, *arguments: str) -> list[str]:
        """Return the `ssh` command that runs `verb`, a key of `agent.VERBS`, on the head."""
        return self.build_module_command("pipeline.cluster.agent", verb, *arguments)

    def run_agent_command(self, verb: str, *arguments: str, stdin: str = "") -> str:
        """Run `verb` on the head and return its standard output. Raises as `check_exit_code`."""
        command = self.build_agent_command(verb, *arguments)
        process = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True)
        self.check_exit_code(process.returncode)
        return process.stdout

    def check_exit_code(self, exit_code: int) -> None:
        """Raise unless `exit_code`, that of an `ssh` process, is 0.

        Raises:
            RunError: The connection failed.
            SystemExit: The remote command failed. It has already printed its error message.
        """
        if exit_code == SSH_ERROR_EXIT_CODE:
            raise RunError(
                f"cannot reach the head at {self.host} over SSH. Check that `ray up "
                f"{self.cluster_file.path}` has run, and that the firewall allows your current "
                "IP address."
            )
        if exit_code:
            raise SystemExit(exit_code)

    def upload_files(
        self, local_directory: Path, relative_paths: Iterable[str], remote_directory: PurePosixPath
    ) -> None:
        """Copy `relative_paths` from `local_directory` to `remote_directory`, unless they exist.

        Raises:
            RunError: `rsync` failed.
        """
        # rsync parses --rsh itself. It has no backslash escapes: a quote is escaped by doubling.
        remote_shell = " ".join(
            "'" + argument.replace("'", "''") + "'" for argument in self._build_ssh_command()
        )
        command = [
            *("rsync", "--rsh", remote_shell),
            f"--rsync-path=mkdir -p {shlex.quote(str(remote_directory))} && rsync",
            *("--copy-links", "--ignore-existing", "--compress", "--from0", "--files-from=-"),
            *("--", f"{local_directory.resolve()}/", f"{self.host}:{remote_directory}/"),
        ]
        process = subprocess.run(command, input="\0".join(relative_paths), text=True)
        if process.returncode:
            raise RunError(
                f"cannot upload {local_directory} to the head: rsync exited with code "
                f"{process.returncode}. Run the same command to resume the upload."
            )

    def _build_ssh_command(self) -> list[str]:
        command = ["ssh", "-l", self.auth["ssh_user"]]
        if key_path := self.auth.get("ssh_private_key"):
            command += ["-i", str(Path(key_path).expanduser())]
        if proxy_command := self.auth.get("ssh_proxy_command"):
            command += ["-o", f"ProxyCommand={proxy_command}"]
        for option in _SSH_OPTIONS:
            command += ["-o", option]
        return command


def find_head(cluster_file: ClusterFile) -> HeadConnection:
    """Look up the head's address, in `cluster_file` or from the cloud provider, without SSH.

    Raises:
        UserError: `ssh` or `rsync` is not installed, or the provider reports no running head.
    """
    for program in ("ssh", "rsync"):
        if not shutil.which(program):
            raise UserError(f"{program} is not installed. Install it to use a cluster.")
    config = cluster_file.config
    if (provider := config["provider"])["type"] == "local":
        host = provider.get("external_head_ip") or provider["head_ip"]
        return HeadConnection(cluster_file, host, config["auth"])

    from ray.autoscaler import sdk

    try:
        with redirect_stdout(io.StringIO()):
            # Before bootstrap_config, which would create a key pair even if no cluster exists.
            host = sdk.get_head_node_ip(config)
            return HeadConnection(cluster_file, host, sdk.bootstrap_config(config)["auth"])
    except Exception as error:
        raise UserError(
            f"found no running head for {cluster_file.path} ({error}). Check your cloud "
            f"credentials, or start the cluster with `ray up {cluster_file.path}`."
        ) from error
