"""Keep the results bucket up to date while a search runs."""

import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.core.cluster_info import ClusterInfo
from pipeline.core.errors import RunError
from pipeline.core.periodic_thread import run_periodically
from pipeline.core.result_files import RUNS_DIRECTORY

logger = logging.getLogger(__name__)

_RUN_INTERVAL_SECONDS = 2
# The store is large, and a resumed search sends it whatever it lacks.
_MLFLOW_INTERVAL_SECONDS = 60


@contextmanager
def mirror_results(cluster: ClusterInfo | None, output_directory: Path | None) -> Iterator[None]:
    """Upload the head's results periodically and on exit, if `cluster` has a results bucket.

    A new head first downloads the bucket's results, so that a search resumes from them. A failed
    upload is reported and retried, and never stops the search.

    Args:
        cluster: The cluster of the search, or None.
        output_directory: The value of `--out`, to warn if the bucket will not include it.

    Raises:
        RunError: A new head cannot read the bucket.
    """
    if cluster is None or (location := cluster.results_bucket) is None:
        yield
        return
    from pipeline.distributed.result_bucket import ResultBucket  # Imports boto3, an extra.

    runs_directory = Path.home().resolve() / RUNS_DIRECTORY
    if not (output_directory or Path(RUNS_DIRECTORY)).resolve().is_relative_to(runs_directory):
        logger.warning(
            f"This search will be lost with the head: only {runs_directory} is copied to "
            f"{location.uri}. Run it in {Path.home()}, with --out under {RUNS_DIRECTORY}/."
        )
    bucket = ResultBucket(location, Path.home())
    bucket.restore_results()
    last_mlflow_time, has_succeeded = time.monotonic(), True

    def try_upload(*, include_mlflow: bool, should_warn: bool) -> bool:
        try:
            bucket.upload_changes(include_mlflow=include_mlflow)
        except (RunError, OSError, sqlite3.Error) as error:
            if should_warn:
                logger.warning(f"The latest results are only on the head, so fetch them: {error}")
            return False
        return True

    def upload_changes() -> None:
        nonlocal last_mlflow_time, has_succeeded
        if is_mlflow_due := time.monotonic() - last_mlflow_time > _MLFLOW_INTERVAL_SECONDS:
            last_mlflow_time = time.monotonic()
        has_succeeded = try_upload(include_mlflow=is_mlflow_due, should_warn=has_succeeded)

    try:
        with run_periodically(upload_changes, _RUN_INTERVAL_SECONDS):
            yield
    finally:
        if try_upload(include_mlflow=True, should_warn=True):
            logger.info(f"The results are also in {location.uri}.")
