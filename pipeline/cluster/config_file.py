"""Read and validate a cluster file, the YAML configuration of `ray up`, on the client."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipeline.core.cluster_info import METADATA_KEY, BucketLocation, get_results_bucket
from pipeline.core.errors import UserError
from search_spaces.bounded_yaml import read_yaml_file

FORMAT_VERSION = 1
_MAX_SCRIPT_LENGTH = 2**16
_BUCKET_PATTERN = re.compile(r"[a-z0-9][a-z0-9.-]{2,62}")
PLACEHOLDER = "FILL_IN"
"""Marks the values that the user must replace in cluster.yaml and cluster-local.yaml."""


@dataclass(frozen=True)
class ClusterFile:
    """A validated cluster file."""

    path: Path
    config: dict[str, Any]
    """The parsed YAML, without Ray's defaults."""

    @property
    def cluster_name(self) -> str:
        return str(self.config["cluster_name"])

    @property
    def default_dataset(self) -> str:
        """The dataset name, path or URI to use when `--data` is omitted."""
        return str(self.config["metadata"][METADATA_KEY]["data"])

    @property
    def results_bucket(self) -> BucketLocation | None:
        return get_results_bucket(self.config)


def read_cluster_file(path: Path) -> ClusterFile:
    """Parse the cluster file at `path` and validate this project's settings in it.

    Raises:
        UserError: The file is unreadable, is not based on one of this project's cluster files, or
            has a placeholder or an invalid value.
    """
    try:
        config = read_yaml_file(path, _MAX_SCRIPT_LENGTH)
    except OSError as error:
        raise UserError(
            f"cannot read the cluster file {path} ({error.strerror}). Pass the same file as to "
            "`ray up`."
        ) from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Fix this error: {error}") from error
    match config:
        case {
            "cluster_name": str(),
            "provider": {"type": str()},
            "auth": {"ssh_user": str()},
            "metadata": dict(metadata),
        } if isinstance(metadata.get(METADATA_KEY), dict):
            _validate_settings(path, metadata[METADATA_KEY])
            return ClusterFile(path, config)
    raise UserError(
        f"{path} must define cluster_name, provider.type, auth.ssh_user and "
        f"metadata.{METADATA_KEY}. Use cluster.yaml or cluster-local.yaml as a template."
    )


def _validate_settings(path: Path, settings: dict[str, Any]) -> None:
    if (version := str(settings.get("format_version"))) != str(FORMAT_VERSION):
        raise UserError(
            f"{path} has format version {version}, but this release reads version "
            f"{FORMAT_VERSION}. Use this release's cluster file as a template."
        )
    if unset_keys := [key for key, value in settings.items() if PLACEHOLDER in str(value)]:
        raise UserError(
            f"{path} still has the placeholder {PLACEHOLDER} for {', '.join(unset_keys)}. Set "
            f"these values at the top of the file, then start the cluster with `ray up {path}`."
        )
    if not isinstance(dataset := settings.get("data"), str):
        raise UserError(f"{path}: data must be a dataset name, path or URI, got {dataset!r}.")
    if (bucket := settings.get("results_bucket")) and not _BUCKET_PATTERN.fullmatch(str(bucket)):
        raise UserError(f"{path}: results_bucket must be a bucket's name, got {bucket!r}.")
    for key, minimum in (("worker_cpus", 1), ("worker_gpus", 0)):
        if type(value := settings.get(key)) is not int or value < minimum:
            raise UserError(
                f"{path}: {key} must be an integer of at least {minimum}, got {value!r}."
            )
