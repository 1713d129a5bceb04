"""Run one node of a multi-node Ray cluster, beside any other Ray on this machine."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.core.child_processes import stop_process
from pipeline.core.errors import RunError
from pipeline.distributed.node_cache import NODE_CACHE_VARIABLE
from pipeline.distributed.ray_session import OBJECT_STORE_BYTES, open_ray_session
from pipeline.schemas.resources import NodeSize

_STARTUP_TIMEOUT_SECONDS = 300
_SHUTDOWN_TIMEOUT_SECONDS = 10
_OUTPUT_TAIL_LINES = 15
# Port 0 selects a free port. Ray's fixed defaults would collide.
_FREE_PORT_OPTIONS = (
    "--min-worker-port=0",
    "--max-worker-port=0",
    "--dashboard-agent-listen-port=0",
)


@contextmanager
def run_ray_node(
    size: NodeSize, head_address: str | None, stop_signal: signal.Signals = signal.SIGTERM
) -> Iterator[str]:
    """Run a node with free ports and a private temporary directory, until the context exits.

    Args:
        size: The resources that the node declares.
        head_address: The `host:port` of the cluster to join. None starts a new cluster's head.
        stop_signal: What `ray start` receives on exit. After SIGTERM, it unregisters the node.

    Yields:
        The cluster's address.

    Raises:
        RunError: Ray exited or timed out while it was starting.
    """
    with open_ray_session() as variables:
        directory = Path(variables["HOME"])
        variables[NODE_CACHE_VARIABLE] = str(directory / "cache")
        token_path = Path.home() / ".ray" / "auth_token"
        if token_path.exists() and "RAY_AUTH_TOKEN_PATH" not in os.environ:
            variables["RAY_AUTH_TOKEN_PATH"] = str(token_path)
        command = [
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block"),
            *([f"--address={head_address}"] if head_address else _get_head_options()),
            *(f"--num-cpus={size.cpus}", f"--num-gpus={size.gpus}"),
            *([f"--memory={size.memory_bytes}"] if size.memory_bytes else []),
            *(f"--object-store-memory={OBJECT_STORE_BYTES}", f"--temp-dir={directory}"),
            *("--disable-usage-stats", "--include-log-monitor=false", *_FREE_PORT_OPTIONS),
        ]
        output_path = directory / "ray-start.log"
        with output_path.open("wb") as output:
            # In its own session, so that Ctrl-C does not stop the node before the driver.
            process = subprocess.Popen(
                command,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            yield _wait_for_address(process, directory / "ray_current_cluster", output_path)
        finally:
            stop_process(process, {stop_signal: _SHUTDOWN_TIMEOUT_SECONDS})


def _get_head_options() -> list[str]:
    # The Ray Client server can neither be disabled nor take port 0.
    with socket.create_server(("127.0.0.1", 0)) as server:
        client_option = f"--ray-client-server-port={server.getsockname()[1]}"
    return ["--head", "--port=0", client_option, "--include-dashboard=false", "--no-monitor"]


def _wait_for_address(
    process: subprocess.Popen[bytes], address_path: Path, output_path: Path
) -> str:
    """Return the cluster's address, which `ray start` writes once the node is running."""
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while not (address_path.exists() and (address := address_path.read_text().strip())):
        if process.poll() is not None or time.monotonic() > deadline:
            lines = output_path.read_text(errors="replace").splitlines()[-_OUTPUT_TAIL_LINES:]
            raise RunError("\n".join(["`ray start` failed. Its output ends with:", *lines]))
        time.sleep(0.1)
    return address
