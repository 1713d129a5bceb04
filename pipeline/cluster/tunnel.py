"""Forward the head's MLflow UI to the client through an SSH tunnel."""

import socket
import subprocess

from pipeline.cluster.config_file import ClusterFile
from pipeline.cluster.ssh import find_head
from pipeline.core.errors import UserError


def tunnel_mlflow_ui(cluster_file: ClusterFile, port: int) -> None:
    """Serve MLflow on the head's loopback `port`, forwarded to the client's, until interrupted.

    Raises:
        UserError: `port` cannot be bound on the client.
        RunError: The head is unreachable.
    """
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise UserError(
            f"cannot bind port {port} on this machine ({error.strerror}). Pass a different --port."
        ) from error
    head = find_head(cluster_file)
    # -tt allocates a remote terminal, so the server receives SIGHUP when the connection closes.
    ssh_options = ["-tt", "-L", f"127.0.0.1:{port}:127.0.0.1:{port}"]
    command = head.build_module_command("pipeline.ui", f"--port={port}", ssh_options=ssh_options)
    head.check_exit_code(subprocess.run(command, stdin=subprocess.DEVNULL).returncode)
