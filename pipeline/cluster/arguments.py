"""The options that select a running Ray cluster, for every command that runs searches."""

import argparse
import logging
import os
from dataclasses import replace
from pathlib import Path

from pipeline.cli import parse_duration
from pipeline.core.cluster_info import DEFAULT_WORKER_TIMEOUT_SECONDS, ClusterInfo, detect_cluster
from pipeline.core.errors import UserError
from pipeline.distributed.environment import configure_ray_environment

logger = logging.getLogger(__name__)


def add_ray_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--ray-address` and `--worker-timeout`."""
    parser.add_argument(
        "--ray-address",
        metavar="HOST:PORT",
        help="run on this Ray cluster; `auto` is the one that `ray start` runs on this machine",
    )
    parser.add_argument(
        "--worker-timeout",
        type=parse_duration,
        default=DEFAULT_WORKER_TIMEOUT_SECONDS,
        metavar="20m",
        help="stop if a cluster has no usable worker for this long (default: 20m)",
    )


def configure_cluster(arguments: argparse.Namespace) -> ClusterInfo | None:
    """Return the cluster to join, if any, and prepare this process before it imports Ray.

    This removes the options of `add_ray_arguments` from `arguments`.
    """
    ray_address, timeout_seconds = map(vars(arguments).pop, ("ray_address", "worker_timeout"))
    if ray_address and vars(arguments).get("cluster"):
        raise UserError("--cluster and --ray-address each select a cluster. Remove one of them.")
    cluster = detect_cluster(ray_address)
    configure_ray_environment(joins_cluster=cluster is not None)
    if cluster is None:
        return None
    _leave_job_working_directory(arguments)
    return replace(cluster, worker_timeout_seconds=timeout_seconds)


def _leave_job_working_directory(arguments: argparse.Namespace) -> None:
    """Change to the home directory, because Ray deletes a job's `--working-dir` after the job."""
    if Path.cwd().parts[-3:-1] != ("runtime_resources", "working_dir_files"):
        return

    def resolve_input(value: str) -> str:
        return str(Path(value).absolute()) if Path(value).exists() else value

    for name in ("space", "spaces", "data", "test_data"):
        if isinstance(value := getattr(arguments, name, None), list):
            setattr(arguments, name, list(map(resolve_input, value)))
        elif value:
            setattr(arguments, name, resolve_input(value))
    os.chdir(Path.home())
    logger.warning(
        f"Results go to {Path.home()} on this node, since Ray deletes the job's working directory."
    )
