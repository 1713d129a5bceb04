"""The agent on the head node: `python -m pipeline.cluster.agent VERB [ARGUMENT...]`.

The client runs it over SSH, once for each request. `VERBS` lists the requests.
"""

import logging
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from data_prep.logging_setup import configure_logging
from pipeline.cli import run_command
from pipeline.cluster.job_spec import JobSpec, compute_source_checksums
from pipeline.cluster.jobs import DetachedJob, list_jobs
from pipeline.cluster.result_archive import write_result_archive
from pipeline.cluster.ssh import AGENT_LOG_LEVEL_VARIABLE
from pipeline.core.cluster_info import (
    detect_cluster,
    get_results_bucket,
    read_bootstrap_config,
    read_cluster_settings,
)
from pipeline.core.errors import UserError

logger = logging.getLogger(__name__)

# Any other exit code is listed as "failed".
_STATE_BY_EXIT_CODE = {None: "killed", 0: "finished", 2: "rejected", 130: "stopped", 143: "stopped"}


def start_job() -> None:
    """Start the search whose `JobSpec` is on standard input, as JSON.

    Nothing is started if the same search is running, or has ended with no client attached. The
    client then follows the existing job.

    Raises:
        UserError: Ray is not running, or the head's source files differ from the client's.
    """
    spec = JobSpec.from_json(sys.stdin.read())
    job = DetachedJob(spec.job_id)
    with job.lock():
        if job.has_unread_output:
            _log_reattachment(job)
            return
        _check_head_is_ready(spec)
        environment = spec.environment | {"FEWSHOT_CLUSTER_FILE": spec.cluster_file}
        if python_path := [str(Path.home() / directory) for directory in spec.plugin_directories]:
            environment["PYTHONPATH"] = os.pathsep.join(python_path)
        command = [sys.executable, "-m", f"pipeline.{spec.command}", *spec.arguments]
        job.start(spec.title, command, environment)
    logger.info(
        f"Search {job.id} started on the head. It keeps running after Ctrl-C or a lost connection."
    )


def _log_reattachment(job: DetachedJob) -> None:
    if job.is_running:
        logger.info(f"Search {job.id} is already running. Replaying its output:")
        return
    # A warning, because the replayed output would otherwise look like that of a new run.
    retry_hint = " Run the same command again to retry it." if job.exit_code else ""
    logger.warning(
        f"Search {job.id} ended while no client was attached.{retry_hint} Replaying its output:"
    )


def _check_head_is_ready(spec: JobSpec) -> None:
    quoted_path = shlex.quote(spec.cluster_file)
    if detect_cluster() is None:
        raise UserError(f"Ray is not running on the head. Start it with `ray up {quoted_path}`.")
    # `ray up` never deletes files, so files that exist only on the head are ignored.
    head_checksums = compute_source_checksums()
    changed_paths = [
        path
        for path, checksum in spec.source_checksums.items()
        if head_checksums.get(path) != checksum
    ]
    if changed_paths:
        suffix = f" and {len(changed_paths) - 1} more" if len(changed_paths) > 1 else ""
        raise UserError(
            f"{changed_paths[0]}{suffix} changed since `ray up`, so the cluster would run outdated "
            f"code. Upload the changes with `ray rsync-up {quoted_path}`."
        )


def follow_job(job_id: str) -> None:
    """Stream the job's output until it ends, then exit with its exit code."""
    sys.exit(DetachedJob(job_id).follow_output())


def acknowledge_job(job_id: str) -> None:
    """Record that the client has received the job's complete output and exit code."""
    DetachedJob(job_id).mark_output_read()


def print_status() -> None:
    """Print whether Ray is running, then the ID, state and title of each job."""
    print("Ray is running on the head." if detect_cluster() else "Ray is not running on the head.")
    for job in list_jobs():
        state = "running" if job.is_running else _STATE_BY_EXIT_CODE.get(job.exit_code, "failed")
        print(f"{job.id}  {state:<8}  {job.title}")


def stop_jobs(*job_ids: str) -> None:
    """Stop the jobs in `job_ids`, or the only running job if no ID is passed.

    Raises:
        UserError: An ID is not that of a running job, or several are running and no ID is passed.
    """
    running_jobs = {job.id: job for job in list_jobs() if job.is_running}
    listing = "".join(f"\n{job.id}  {job.title}" for job in running_jobs.values())
    if not running_jobs:
        logger.warning("Nothing to stop: no search that --cluster started is running.")
    elif not job_ids and len(running_jobs) > 1:
        raise UserError(f"several searches are running. Pass the IDs of those to stop:{listing}")
    elif unknown_ids := set(job_ids) - running_jobs.keys():
        raise UserError(f"no running search has the ID {min(unknown_ids)}. Pass one of:{listing}")
    else:
        for job_id in job_ids or running_jobs:
            running_jobs[job_id].stop()
            logger.info(f"Stopped search {job_id}. Repeat its original command to resume it.")


def send_results() -> None:
    """Write the head's runs and MLflow store to standard output as a tar archive."""
    for job in list_jobs():
        if job.is_running:
            logger.warning(f"Search {job.id} is still running. Fetch again after it has ended.")
    write_result_archive(Path.home(), sys.stdout.buffer)


def restore_results() -> None:
    """Download the results of earlier heads from the cluster file's bucket, on a new head."""
    if location := get_results_bucket(read_bootstrap_config()):
        from pipeline.distributed.result_bucket import ResultBucket

        if file_count := ResultBucket(location, Path.home()).restore_results():
            logger.info(f"Restored {file_count:,} files from {location.uri}.")


def print_worker_options() -> None:
    """Print the `ray start` options that declare a worker's CPUs and GPUs."""
    settings = read_cluster_settings()
    print(f"--num-cpus={settings['worker_cpus']:d} --num-gpus={settings['worker_gpus']:d}")


# The keys are the wire protocol: clients of other releases and users' cluster files send them.
VERBS: dict[str, Callable[..., None]] = {
    "start": start_job,
    "follow": follow_job,
    "seen": acknowledge_job,
    "status": print_status,
    "stop": stop_jobs,
    "pack": send_results,
    "restore": restore_results,
    "worker-options": print_worker_options,
}


def main() -> None:
    configure_logging(int(os.environ.pop(AGENT_LOG_LEVEL_VARIABLE, logging.INFO)))
    verb, *arguments = sys.argv[1:]
    VERBS[verb](*arguments)


if __name__ == "__main__":
    run_command(main)
