"""Download a cluster's results to a new directory on the client."""

import logging
import shlex
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pipeline.cluster.config_file import ClusterFile
from pipeline.cluster.result_archive import extract_result_archive
from pipeline.cluster.ssh import HeadConnection, find_head
from pipeline.core.cluster_info import BucketLocation
from pipeline.core.errors import RunError, UserError
from pipeline.core.result_files import MLFLOW_DATABASE
from pipeline.schemas.run_directory import PLAN_FILE
from pipeline.tracking.relocation import relocate_store

logger = logging.getLogger(__name__)


def fetch_results(cluster_file: ClusterFile, output_directory: Path | None) -> Path:
    """Download the head's runs and MLflow store, and return the directory that holds them.

    Args:
        cluster_file: The cluster to download from. Without a head, its results bucket is read.
        output_directory: Created only once the download is complete. None selects
            `runs/CLUSTER-TIME`.

    Raises:
        UserError: `output_directory` already exists.
        RunError: The head is unreachable, or the archive is truncated or corrupt.
    """
    if output_directory is None:
        timestamp = time.strftime("%Y%m%d-%H%M%S")
        output_directory = Path("runs", f"{cluster_file.cluster_name}-{timestamp}")
    if output_directory.exists():
        raise UserError(f"{output_directory} already exists. Pass a new directory to --out.")
    download = _select_download(cluster_file)
    parent = output_directory.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fetching-", dir=parent) as temp_directory:
        staging_directory = Path(temp_directory, "results")
        download(staging_directory)
        staging_directory.rename(output_directory)
    if (output_directory / MLFLOW_DATABASE).exists():
        relocate_store(output_directory / MLFLOW_DATABASE)
    return output_directory


def _select_download(cluster_file: ClusterFile) -> Callable[[Path], None]:
    """Prefer the head, which also has what was written outside a search."""
    try:
        return partial(_download_from_head, find_head(cluster_file))
    except UserError as error:
        if not (location := cluster_file.results_bucket):
            raise
        logger.debug(f"Not fetching from the head: {error}")
        logger.info(f"No head was found. Fetching from {location.uri}")
        return partial(_download_from_bucket, location)


def _download_from_bucket(location: BucketLocation, directory: Path) -> None:
    from pipeline.distributed.result_bucket import ResultBucket

    if not ResultBucket(location, directory).download_missing_files():
        raise UserError(f"{location.uri} has no results yet. Start a search with --cluster first.")


def _download_from_head(head: HeadConnection, directory: Path) -> None:
    command = head.build_agent_command("pack")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as ssh:
        assert ssh.stdout
        try:
            extract_result_archive(ssh.stdout, directory)
            archive_error = None
        except tarfile.TarError as error:
            archive_error = error
        # Drain the archive's padding, or the agent would fail with a broken pipe.
        ssh.stdout.read()
    head.check_exit_code(ssh.returncode)
    if archive_error:
        raise RunError(
            f"the archive from the head is truncated or corrupt ({archive_error}). Run `fetch` "
            "again."
        )


def format_fetch_summary(output_directory: Path) -> str:
    """List the fetched runs in `output_directory`, and the command that opens them in MLflow."""
    lines = [f"Fetched into {output_directory}"]
    for plan_path in sorted(output_directory.glob(f"runs/**/{PLAN_FILE}")):
        run_directory = plan_path.parent
        if (run_directory / "result.json").exists():
            lines.append(f"Model      {run_directory / 'best'}")
        else:
            lines.append(f"Unfinished {run_directory}")
    if (output_directory / MLFLOW_DATABASE).exists():
        lines.append(f"MLflow     cd {shlex.quote(str(output_directory))} && python -m pipeline.ui")
    return "\n".join(lines)
