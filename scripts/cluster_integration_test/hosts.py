"""Simulated hosts on one bridge, each with its own network, PID and mount namespaces and sshd."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

import psutil

IP_ADDRESSES = {
    "client": "10.77.0.1",
    "head": "10.77.0.2",
    "worker1": "10.77.0.3",
    "worker2": "10.77.0.4",
    "head2": "10.77.0.5",
}
UNSHARE_COMMAND = ["unshare", "--net", "--uts", "--ipc", "--pid", "--kill-child", "--mount-proc"]
_BRIDGE = "bridge0"
_COMMAND_TIMEOUT_SECONDS = 600
_SSHD_CONFIG = """\
HostKey /run/host/etc/host_key
AuthorizedKeysFile /run/host/etc/authorized_keys
PasswordAuthentication no
UsePAM no
StrictModes no
Subsystem sftp internal-sftp
"""


def wait_until[T](
    description: str, condition: Callable[[], T | None], timeout_seconds: float = 300
) -> T:
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s: {description}"
        time.sleep(0.5)
    return value


def generate_ssh_key(path: Path) -> str:
    """Write a new private key to `path`, and return its public key."""
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text()


def _run_ip_command(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


class HostProcess:
    """A process on a simulated host. It writes to `log_prefix`.out and `log_prefix`.err."""

    def __init__(self, command: list[str], log_prefix: Path) -> None:
        self.stdout_path = log_prefix.with_suffix(".out")
        self.stderr_path = log_prefix.with_suffix(".err")
        with self.stdout_path.open("w") as stdout, self.stderr_path.open("w") as stderr:
            self._nsenter = psutil.Popen(
                command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr
            )

    def wait_until(self, description: str, condition: Callable[[], object]) -> None:
        """Poll `condition` until it is truthy, and fail if the process exits first."""
        wait_until(description, lambda: condition() or self._nsenter.poll() is not None)
        assert self._nsenter.poll() is None, f"exited before {description}: {self._read_result()}"

    def wait_for_output(self, text: str) -> None:
        """Wait until the process has written `text` to its standard error."""
        self.wait_until(f"it prints {text!r}", lambda: text in self.stderr_path.read_text())

    def send_signal(self, signal_number: int) -> None:
        """Send a signal to the command itself, rather than to its `nsenter` parent."""
        self._nsenter.children()[0].send_signal(signal_number)

    def wait_for_exit(self, expected_exit_code: int = 0) -> "CompletedProcess[str]":
        """Wait until the process exits, assert its exit code, and return its output."""
        self._nsenter.wait(_COMMAND_TIMEOUT_SECONDS)
        result = self._read_result()
        assert result.returncode == expected_exit_code, (
            f"{result.args}\n{result.stdout}{result.stderr}"
        )
        return result

    def _read_result(self) -> "CompletedProcess[str]":
        stdout, stderr = self.stdout_path.read_text(), self.stderr_path.read_text()
        return CompletedProcess(self._nsenter.args, self._nsenter.returncode, stdout, stderr)


class Host:
    """A running simulated host.

    Attributes:
        home_directory: Its home directory, as a path outside the host.
        temp_directory: Its /tmp, as a path outside the host.
        internal_home_directory: Its home directory, as a path inside the host.
        environment: Variables to set for every later command.
    """

    def __init__(self, name: str, hosts_directory: Path, authorized_key: str) -> None:
        self.name, self.ip_address = name, IP_ADDRESSES[name]
        host_directory = hosts_directory / name
        # Each host has a different home, so an absolute path from another host is never valid.
        self.internal_home_directory = Path("/home", name)
        self.home_directory = host_directory / "home" / name
        self.temp_directory = host_directory / "tmp"
        self._log_directory = host_directory / "commands"
        self._command_counter = count()
        self.environment: dict[str, str] = {}
        for directory in (self.home_directory, self.temp_directory, self._log_directory):
            directory.mkdir(parents=True)
        self._write_etc_files(host_directory / "etc", authorized_key)

        init_script = Path(__file__).with_name("init_host.sh")
        init_command = ["bash", str(init_script), name, str(host_directory)]
        sshd_log_path = host_directory / "sshd.log"
        with sshd_log_path.open("w") as log:
            self._unshare = subprocess.Popen(
                [*UNSHARE_COMMAND, *init_command, sys.base_prefix, sys.prefix],
                stdout=log,
                stderr=log,
            )
        wait_until(f"sshd listens on {name}", lambda: "listening" in sshd_log_path.read_text(), 30)
        self._init_process = psutil.Process(self._unshare.pid).children()[0]
        _run_ip_command(f"link add {name} type veth peer name eth0 netns {self._init_process.pid}")
        _run_ip_command(f"link set {name} master {_BRIDGE} up")
        self.run_command("ip", "link", "set", "lo", "up")
        self.run_command("ip", "addr", "add", f"{self.ip_address}/24", "dev", "eth0")
        self.run_command("ip", "link", "set", "eth0", "up")

    def _write_etc_files(self, etc_directory: Path, authorized_key: str) -> None:
        generate_ssh_key(etc_directory / "host_key")
        addresses = {"localhost": "127.0.0.1"} | IP_ADDRESSES
        for file_name, content in {
            "passwd": (
                f"root:x:0:0::{self.internal_home_directory}:/bin/bash\n"
                "sshd:*:74:74::/:/bin/false\n"
            ),
            "shadow": "root:no-password:::::::\n",
            "hosts": "".join(f"{address} {name}\n" for name, address in addresses.items()),
            "sshd_config": _SSHD_CONFIG,
            "authorized_keys": authorized_key,
        }.items():
            (etc_directory / file_name).write_text(content)

    def start_command(self, *command: str, cwd: str = "") -> HostProcess:
        """Start `command` on this host, in `cwd` relative to its home directory."""
        nsenter_command = [
            *("nsenter", f"--target={self._init_process.pid}"),
            *("--net", "--mount", "--uts", "--ipc", "--pid"),
        ]
        # Start from an empty environment, so that no proxy setting or credential is inherited.
        env_command = [
            *("env", "--ignore-environment", "--default-signal"),
            f"--chdir={self.internal_home_directory / cwd}",
            f"HOME={self.internal_home_directory}",
            f"PATH={Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "LANG=C.UTF-8",
            *(f"{name}={value}" for name, value in self.environment.items()),
        ]
        log_prefix = self._log_directory / f"{next(self._command_counter):03}"
        return HostProcess([*nsenter_command, *env_command, *command], log_prefix)

    def run_command(
        self, *command: str, cwd: str = "", expected_exit_code: int = 0
    ) -> "CompletedProcess[str]":
        """Run `command` like `start_command`, assert its exit code, and return its output."""
        return self.start_command(*command, cwd=cwd).wait_for_exit(expected_exit_code)

    def list_paused_trials(self, phase: str) -> list[Any]:
        """Return the GPU allocation of each trial that `PausingHead` has paused in `phase`."""
        marker_paths = self.temp_directory.glob(f"paused-{phase}-*")
        return [json.loads(path.read_bytes()) for path in marker_paths]

    def has_process(self, *substrings: str) -> bool:
        """Return whether the command line of a running process contains any of `substrings`."""
        command_lines = self.run_command("ps", "-e", "-ww", "-o", "args=").stdout
        return any(substring in command_lines for substring in substrings)

    def count_received_bytes(self) -> int:
        """Return the number of bytes that the bridge has sent to this host."""
        return int(psutil.net_io_counters(pernic=True)[self.name].bytes_sent)

    def disconnect_network(self) -> None:
        """Take this host's link down, so that its connections time out rather than close."""
        _run_ip_command(f"link set {self.name} down")

    def reconnect_network(self) -> None:
        """Bring this host's link up again."""
        _run_ip_command(f"link set {self.name} up")

    def power_off(self) -> None:
        """Kill every process on this host without notifying its peers."""
        self.disconnect_network()
        self._init_process.kill()
        self._unshare.wait()


def start_hosts(
    hosts_directory: Path,
    authorized_key: str = "",
    names: Sequence[str] = ("client", "head", "worker1", "worker2"),
) -> list[Host]:
    """Start the hosts in `names`, keys of `IP_ADDRESSES`, with their files under `hosts_directory`.

    Call this in a new network namespace. The bridge has no address, so no host has a route out.
    """
    _run_ip_command(f"link add {_BRIDGE} type bridge")
    _run_ip_command(f"link set {_BRIDGE} up")
    return [Host(name, hosts_directory, authorized_key) for name in names]
