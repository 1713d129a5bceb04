"""`pipeline.search --cluster`: validate a search on the client, then run it on the head."""

import argparse
import logging
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NoReturn
from urllib.parse import parse_qs, urlsplit

from data_prep.shards.remote import redact_uri
from pipeline.cluster.config_file import ClusterFile, read_cluster_file
from pipeline.cluster.job_spec import VERBOSITY_OPTIONS, JobSpec, compute_source_checksums
from pipeline.cluster.ssh import SSH_ERROR_EXIT_CODE, HeadConnection, find_head
from pipeline.cluster.uploads import (
    Upload,
    plan_dataset_upload,
    plan_plugin_uploads,
    plan_space_upload,
)
from pipeline.core.errors import RunError, UserError
from pipeline.planning.inputs import open_space

logger = logging.getLogger(__name__)

# Each environment variable that holds a store's URI, with its credentials and options.
_STORE_VARIABLES = {
    "MLFLOW_TRACKING_URI": [
        "MLFLOW_TRACKING_USERNAME",
        "MLFLOW_TRACKING_PASSWORD",
        "MLFLOW_TRACKING_TOKEN",
        "MLFLOW_EXPERIMENT_NAME",
    ],
    "FEWSHOT_STUDY_URL": [],
}


def submit_search(cluster_file_path: Path, argv: list[str]) -> NoReturn:
    """Start a search on the head, or reattach to it, stream its output and exit with its exit code.

    On Ctrl-C the client exits with code 130 and the search keeps running.

    Args:
        cluster_file_path: The value of `--cluster`.
        argv: The arguments of `pipeline.search`, which its own parser has already accepted.

    Raises:
        UserError: The cluster file or an argument is invalid.
        RunError: The connection to the head failed or was lost.
    """
    cluster_file = read_cluster_file(cluster_file_path)
    submit_job(cluster_file, *prepare_job(cluster_file, argv))


def submit_job(cluster_file: ClusterFile, spec: JobSpec, uploads: list[Upload]) -> NoReturn:
    """Upload a prepared job's files, then start and follow it as `submit_search` describes."""
    if cluster_file.config["provider"]["type"] == "aws" and not cluster_file.results_bucket:
        logger.warning(
            f"{cluster_file.path} has no results_bucket, so `ray down`, or a `ray up` that "
            "replaces the head, deletes every result that was not fetched. See docs/cluster.md."
        )
    head = find_head(cluster_file)
    for upload in uploads:
        logger.info(f"Uploading {upload.description} to the head")
        head.upload_files(upload.local_directory, upload.relative_paths, upload.remote_directory)
    try:
        head.run_agent_command("start", stdin=spec.to_json())
        exit_code = _follow_job(head, spec.job_id)
    except KeyboardInterrupt:
        logger.warning(f"Detached. {_format_reattach_hint(cluster_file)}")
        sys.exit(130)
    sys.exit(exit_code)


def prepare_job(cluster_file: ClusterFile, argv: list[str]) -> tuple[JobSpec, list[Upload]]:
    """Validate `argv`, the arguments of `pipeline.search`, and translate its paths for the head.

    Local images are converted to shards here. The head is not contacted.

    Returns:
        The job, and the files to upload before it starts.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for option in ("--cluster", "--space", "--data", "--out"):
        parser.add_argument(option)
    parser.add_argument("--set", dest="overrides", action="append", default=[])
    for option in VERBOSITY_OPTIONS:
        parser.add_argument(
            option, dest="verbosity", action="store_const", const=[option], default=[]
        )
    parsed, remaining_arguments = parser.parse_known_args(argv)

    space = open_space(parsed.space, parsed.overrides)
    options = [] if parsed.out is None else [f"--out={parse_output_directory(parsed.out)}"]
    options += [f"--set={override}" for override in parsed.overrides]
    options += _normalize_options(remaining_arguments)
    environment = collect_store_environment()
    remote_space, space_uploads = plan_space_upload(parsed.space)
    plugin_uploads = plan_plugin_uploads(space)
    data_source = parsed.data or cluster_file.default_dataset
    remote_data, dataset_uploads = plan_dataset_upload(data_source, space)
    spec = JobSpec(
        cluster_file=str(cluster_file.path),
        title=shlex.join(
            [f"--space={parsed.space}", f"--data={redact_uri(data_source)}", *options]
        ),
        arguments=[f"--space={remote_space}", f"--data={remote_data}", *options, *parsed.verbosity],
        environment=environment,
        plugin_directories=[str(upload.remote_directory) for upload in plugin_uploads],
        source_checksums=compute_source_checksums(),
    )
    return spec, space_uploads + plugin_uploads + dataset_uploads


def _normalize_options(arguments: list[str]) -> list[str]:
    """Return the options as `--name=value` or `--flag`, sorted by name, for a stable job ID."""
    options: list[str] = []
    for argument in arguments:
        options.append(argument if argument.startswith("--") else f"{options.pop()}={argument}")
    return sorted(options, key=lambda option: option.partition("=")[0])


def parse_output_directory(text: str) -> Path:
    """Return the value of `--out`, or raise UserError if it is not under runs/."""
    path = Path(text)
    if len(path.parts) < 2 or path.parts[0] != "runs" or ".." in path.parts:
        raise UserError(
            "with --cluster, --out is a directory on the head and must be under runs/, which "
            f"`fetch` downloads; got {path}. Use --out runs/NAME."
        )
    return path


def collect_store_environment() -> dict[str, str]:
    """Return the variables of `_STORE_VARIABLES` to forward: credentials only with their URI."""
    environment: dict[str, str] = {}
    for uri_variable, credential_variables in _STORE_VARIABLES.items():
        if not (uri := os.environ.get(uri_variable)):
            continue
        uri_parts = urlsplit(uri)
        host = uri_parts.hostname or parse_qs(uri_parts.query).get("host", [""])[0]
        if host in ("", "localhost", "::1", "0.0.0.0") or host.startswith(("127.", "/")):
            raise UserError(
                f"{uri_variable} points to a store on this machine, which the head cannot reach. "
                "Unset it to keep the store on the head, or set it to a server that the head can "
                "reach."
            )
        variables = (uri_variable, *credential_variables)
        environment |= {name: os.environ[name] for name in variables if name in os.environ}
    return environment


def _follow_job(head: HeadConnection, job_id: str) -> int:
    """Stream the job's output until it ends, and return its exit code."""
    command = head.build_agent_command("follow", job_id)
    exit_code = subprocess.run(command, stdin=subprocess.DEVNULL).returncode
    if exit_code == SSH_ERROR_EXIT_CODE or exit_code < 0:
        raise RunError(
            f"lost the connection to the head. {_format_reattach_hint(head.cluster_file)}"
        )
    # Only the client knows that the output arrived. Until it acknowledges that, the head replays
    # the output instead of starting the job again.
    subprocess.run(head.build_agent_command("seen", job_id), stdin=subprocess.DEVNULL)
    return exit_code


def _format_reattach_hint(cluster_file: ClusterFile) -> str:
    stop_command = shlex.join(["python", "-m", "pipeline.cluster", "stop", str(cluster_file.path)])
    return (
        "The search keeps running on the head. Run the same command to reattach, or "
        f"`{stop_command}` to stop it."
    )
