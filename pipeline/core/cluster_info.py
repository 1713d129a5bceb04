"""Find the Ray cluster that a search joins, from local files and the environment only."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipeline.core.errors import UserError

METADATA_KEY = "fewshot_search"
"""The key of this project's settings in the `metadata` section of a cluster file."""
DEFAULT_WORKER_TIMEOUT_SECONDS = 1200
# Ray sets this variable for the entry point of a job.
_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"


@dataclass(frozen=True)
class DeclaredWorkers:
    """The identical workers that a cluster file allows. They may not have started."""

    count: int
    cpus: int
    gpus: int


@dataclass(frozen=True)
class BucketLocation:
    """Where in S3 a cluster's results are kept."""

    bucket: str
    prefix: str
    region: str | None

    @property
    def uri(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}"


@dataclass(frozen=True, kw_only=True)
class ClusterInfo:
    """A running Ray cluster. The optional fields are set on a head that `ray up` started."""

    name: str
    address: str
    """The `host:port` to pass to `ray.init`."""
    dataset: str | None = None
    """The dataset name, path or URI to use when `--data` is omitted."""
    declared_workers: DeclaredWorkers | None = None
    results_bucket: BucketLocation | None = None
    worker_timeout_seconds: float = DEFAULT_WORKER_TIMEOUT_SECONDS
    """How long a search waits while the cluster has no usable worker."""


def detect_cluster(ray_address: str | None = None) -> ClusterInfo | None:
    """Return the cluster to join, or None if the search is to start a private Ray.

    Args:
        ray_address: The value of `--ray-address`. Without it, the cluster is that of the enclosing
            Ray job, or the one whose head `ray up` started on this machine.

    Raises:
        UserError: `ray_address` is malformed, or is `auto` although Ray is not running here.
    """
    head_cluster = _detect_launcher_head()
    if ray_address is None and _JOB_VARIABLE in os.environ:
        ray_address = os.environ.get("RAY_ADDRESS", "auto")
    if ray_address is None:
        return head_cluster
    address = _resolve_address(ray_address)
    if head_cluster and address == head_cluster.address:
        return head_cluster
    return ClusterInfo(name=address, address=address)


def _resolve_address(ray_address: str) -> str:
    if ray_address == "auto":
        if address := _read_local_address():
            return address
        raise UserError(
            "--ray-address is auto, but `ray start` is not running on this machine. Pass the "
            "HOST:PORT of the cluster's head."
        )
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}", ray_address):
        raise UserError(
            f"--ray-address must be auto or the HOST:PORT that `ray start --address` takes, such "
            f"as 10.0.0.5:6379; got {ray_address!r}. If only the dashboard is reachable, run the "
            "search without this option, through `ray job submit`."
        )
    return ray_address


def _read_local_address() -> str | None:
    temp_directory = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    # `ray start` writes this file, and `ray stop` removes it.
    address_path = Path(temp_directory, "ray", "ray_current_cluster")
    return address_path.read_text().strip() if address_path.exists() else None


def _detect_launcher_head() -> ClusterInfo | None:
    """Return the cluster if `ray up` started its head here, from one of this project's files."""
    if not (settings := read_cluster_settings()) or not (address := _read_local_address()):
        return None
    config = read_bootstrap_config()
    # The `local` provider has a single node type. On AWS, the head's type has max_workers 0.
    type_limit = max(node["max_workers"] for node in config["available_node_types"].values())
    return ClusterInfo(
        name=config["cluster_name"],
        address=address,
        dataset=settings["data"],
        declared_workers=DeclaredWorkers(
            min(type_limit, config["max_workers"]), settings["worker_cpus"], settings["worker_gpus"]
        ),
        results_bucket=get_results_bucket(config),
    )


def get_results_bucket(config: dict[str, Any]) -> BucketLocation | None:
    """Return the bucket that the parsed cluster file `config` names, if it names one."""
    if not (bucket := config["metadata"][METADATA_KEY].get("results_bucket")):
        return None
    return BucketLocation(bucket, config["cluster_name"], config["provider"].get("region"))


def read_cluster_settings() -> dict[str, Any]:
    """Return this project's settings from the head's cluster file, or {} on any other machine."""
    return dict(read_bootstrap_config().get("metadata", {}).get(METADATA_KEY, {}))


def read_bootstrap_config() -> dict[str, Any]:
    """Read the copy of the cluster file that `ray up` writes on the head, but not on workers."""
    path = Path.home() / "ray_bootstrap_config.yaml"
    return dict(yaml.safe_load(path.read_bytes()) or {}) if path.exists() else {}
