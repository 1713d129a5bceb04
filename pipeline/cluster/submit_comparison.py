"""`pipeline.compare --cluster`: translate a comparison's paths for the head, and submit it."""

import logging
import shlex
from pathlib import Path
from typing import NoReturn

from data_prep.shards.remote import redact_uri
from pipeline.cluster.config_file import ClusterFile, read_cluster_file
from pipeline.cluster.job_spec import JobSpec, compute_source_checksums
from pipeline.cluster.submit import collect_store_environment, parse_output_directory, submit_job
from pipeline.cluster.uploads import (
    Upload,
    plan_dataset_upload,
    plan_plugin_uploads,
    plan_space_upload,
)
from pipeline.core.cluster_info import DEFAULT_WORKER_TIMEOUT_SECONDS
from pipeline.planning.comparison_inputs import open_comparison_spaces
from pipeline.schemas.comparison import ComparisonRequest
from pipeline.schemas.config import Config

logger = logging.getLogger(__name__)

_VERBOSITY_ARGUMENTS = {logging.WARNING: ["--quiet"], logging.DEBUG: ["--verbose"]}


def submit_comparison(
    cluster_file_path: Path, request: ComparisonRequest, worker_timeout_seconds: float
) -> NoReturn:
    """Start a comparison on the head, or reattach to it, exactly as `submit_search` does."""
    cluster_file = read_cluster_file(cluster_file_path)
    spec, uploads = prepare_comparison_job(cluster_file, request)
    if worker_timeout_seconds != DEFAULT_WORKER_TIMEOUT_SECONDS:
        spec.arguments.append(f"--worker-timeout={worker_timeout_seconds:.3f}s")
    submit_job(cluster_file, spec, uploads)


def prepare_comparison_job(
    cluster_file: ClusterFile, request: ComparisonRequest
) -> tuple[JobSpec, list[Upload]]:
    """Validate the spaces, and return the job with the files to upload before it starts."""
    spaces, options = open_comparison_spaces(request), _format_options(request)
    environment = collect_store_environment()
    space_uploads = list(map(plan_space_upload, request.spaces))
    plugin_uploads = [upload for space in spaces for upload in plan_plugin_uploads(space)]
    # A timm backbone needs the larger shards, from which the other spaces' are resized.
    largest = max(spaces, key=lambda s: Config.from_values(s.reference).model.uses_timm_backbone)
    sources = [request.data or cluster_file.default_dataset, *request.test_data]
    dataset_uploads = [plan_dataset_upload(source, largest) for source in sources]
    remote_spaces, remote_sources = (
        [path for path, _ in planned] for planned in (space_uploads, dataset_uploads)
    )
    title = [*_format_inputs(request.spaces, list(map(redact_uri, sources))), *options]
    verbosity = _VERBOSITY_ARGUMENTS.get(logger.getEffectiveLevel(), [])
    spec = JobSpec(
        cluster_file=str(cluster_file.path),
        title=shlex.join(["compare", *title]),
        arguments=[*_format_inputs(remote_spaces, remote_sources), *options, *verbosity],
        environment=environment,
        plugin_directories=list(dict.fromkeys(str(u.remote_directory) for u in plugin_uploads)),
        source_checksums=compute_source_checksums(),
        command="compare",
    )
    uploads = [upload for _, planned in space_uploads + dataset_uploads for upload in planned]
    return spec, list({u.remote_directory: u for u in uploads + plugin_uploads}.values())


def _format_inputs(spaces: list[str], data_sources: list[str]) -> list[str]:
    data, *test_data = data_sources
    test_options = ["--test-data", *test_data] if test_data else []
    return ["--spaces", *spaces, f"--data={data}", *test_options]


def _format_options(request: ComparisonRequest) -> list[str]:
    """Return the options that contain no path of the client, in an order that is always equal."""
    output_directory, time_limit = request.output_directory, request.time_limit
    values = {
        "out": output_directory and parse_output_directory(str(output_directory)),
        "time": time_limit and f"{time_limit:.3f}".rstrip("0").rstrip(".") + "s",
        "trials": request.trials,
        "seeds": request.seed_count,
        "device": request.device,
        "gpus-per-trial": request.gpus_per_trial,
        "cpus-per-trial": request.cpus_per_trial,
    }
    return [
        *(["--shots", *map(str, request.shots)] if request.shots else []),
        *(f"--{name}={value}" for name, value in values.items() if value),
        *(f"--set={override}" for override in request.overrides),
        *(["--upload-images"] if request.upload_images else []),
    ]
