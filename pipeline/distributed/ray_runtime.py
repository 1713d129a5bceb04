"""Starting a private Ray on this machine, and joining a cluster's."""

import gc
import logging
import os
import signal
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.exceptions import AuthenticationError

from pipeline.core.cluster_info import ClusterInfo
from pipeline.core.devices import LOGICAL_GPUS_VARIABLE
from pipeline.core.errors import RunError, UserError
from pipeline.core.source_files import copy_source_files
from pipeline.distributed.environment import check_loopback_only
from pipeline.distributed.ray_node import run_ray_node
from pipeline.distributed.ray_session import OBJECT_STORE_BYTES, open_ray_session
from pipeline.schemas.resources import NodeSize

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_SECONDS = 15


@contextmanager
def start_local_ray(cpu_count: int, gpu_count: int) -> Iterator[None]:
    """Run a private Ray on loopback for the duration of the context."""
    check_loopback_only()
    with open_ray_session() as variables:
        try:
            with _preserve_sigterm_handler(), _override_environment(variables):
                _initialize_local_ray(cpu_count, gpu_count)
            yield
        finally:
            _shut_down_ray()


def _shut_down_ray() -> None:
    """Ray ends the process if another thread collects an `ObjectRef` during `ray.shutdown`."""
    gc.disable()
    try:
        ray.shutdown()
    finally:
        gc.enable()


def _initialize_local_ray(cpu_count: int, gpu_count: int) -> None:
    try:
        ray.init(
            address="local",
            num_cpus=cpu_count,
            num_gpus=gpu_count,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.CRITICAL,
        )
    # Ray raises a bare Exception when its fixed start-up timeouts expire.
    except Exception as error:
        raise RunError(
            f"Ray did not start, as can happen on an overloaded machine: {error}\n"
            "Run the same command again to resume."
        ) from error


@contextmanager
def join_cluster(cluster: ClusterInfo, source_files: Mapping[str, Path]) -> Iterator[None]:
    """Connect to the cluster's Ray. Workers import `source_files`, whatever they have installed.

    A driver needs a node on its own machine. If there is none, one without CPUs and GPUs runs for
    the duration of the context.

    Raises:
        UserError: The cluster is unreachable, rejects the token, or runs other versions.
    """
    with ExitStack() as stack:
        with _translate_connection_errors(cluster):
            if not _has_local_node(cluster.address):
                logger.info(f"Joining {cluster.name} as a temporary node without CPUs or GPUs")
                stack.enter_context(run_ray_node(NodeSize(cpus=0, gpus=0), cluster.address))
            stack.callback(_shut_down_ray)
            _connect_to_cluster(cluster.address, source_files)
        yield


def _has_local_node(address: str) -> bool:
    host, _, port = address.rpartition(":")
    # Ray would retry an unreachable address for minutes.
    socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
    nodes = GcsClient(address=address).get_all_node_info(_CONNECT_TIMEOUT_SECONDS).values()
    return any(
        node.state == node.ALIVE
        and node.node_manager_hostname == socket.gethostname()
        and os.access(node.raylet_socket_name, os.W_OK)
        for node in nodes
    )


def _connect_to_cluster(address: str, source_files: Mapping[str, Path]) -> None:
    variables = {name: os.environ[name] for name in [LOGICAL_GPUS_VARIABLE] if name in os.environ}
    with (
        _preserve_sigterm_handler(),
        # In a Ray job, this replaces the job's working_dir and keeps its other fields.
        _override_environment({"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}),
        tempfile.TemporaryDirectory(prefix="fewshot-code-") as code_directory,
    ):
        copy_source_files(source_files, Path(code_directory))
        ray.init(
            address=address,
            runtime_env={"working_dir": code_directory, "env_vars": variables},
            log_to_driver=False,
            logging_level=logging.CRITICAL,
        )


@contextmanager
def _translate_connection_errors(cluster: ClusterInfo) -> Iterator[None]:
    try:
        yield
    except AuthenticationError as error:
        raise UserError(
            f"the Ray cluster at {cluster.address} requires another token. Set "
            "RAY_AUTH_MODE=token, and put its token in RAY_AUTH_TOKEN or ~/.ray/auth_token."
        ) from error
    # Ray raises RuntimeError if its own version or Python's differs from the head's.
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        remedy = "Run `ray up` again" if cluster.declared_workers else "Check --ray-address"
        raise UserError(
            f"cannot join the Ray cluster at {cluster.address}: {error}. {remedy}."
        ) from error


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """`ray.init` installs a handler that would skip the command's cleanup."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@contextmanager
def _override_environment(overrides: Mapping[str, str]) -> Iterator[None]:
    original_values = {name: os.environ[name] for name in overrides if name in os.environ}
    os.environ.update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del os.environ[name]
        os.environ.update(original_values)
