"""On PYTHONPATH, this logs each network call to $NETWORK_LOG, and blocks the non-local ones."""

import os
import socket
import sys
from pathlib import Path

LOCAL_HOSTS = {None, "", "localhost", "127.0.0.1", "::1", socket.gethostname()}


def audit_network_call(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    with Path(os.environ["NETWORK_LOG"]).open("a") as log_file:
        print("local" if host in LOCAL_HOSTS else f"{event} {host} {sys.argv[0]}", file=log_file)
    if host not in LOCAL_HOSTS:
        raise OSError(f"the test blocks connections to the non-local host {host}")


sys.addaudithook(audit_network_call)
