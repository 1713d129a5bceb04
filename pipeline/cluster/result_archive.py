"""The tar archive of runs and the MLflow store: written on the head, extracted on the client."""

import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from pipeline.core.errors import UserError
from pipeline.core.result_files import SQLITE_DATABASES, back_up_database, iter_result_files


def write_result_archive(home_directory: Path, stream: IO[bytes]) -> None:
    """Write the runs and the MLflow store under `home_directory` to `stream` as a tar archive.

    This is safe while a search is running: it replaces its files atomically, and its SQLite
    databases are copied with the backup API.

    Raises:
        UserError: There are no result files.
    """
    if not any(iter_result_files(home_directory)):
        raise UserError("the head has no results yet. Start a search with --cluster first.")
    with tarfile.open(fileobj=stream, mode="w|") as archive:
        for path in iter_result_files(home_directory):
            # A running search can delete a checkpoint after it was listed.
            with suppress(FileNotFoundError), tempfile.TemporaryDirectory() as temp_directory:
                source = path
                if path.name in SQLITE_DATABASES:
                    source = Path(temp_directory, path.name)
                    back_up_database(path, source)
                with source.open("rb") as file:
                    member_name = str(path.relative_to(home_directory))
                    member = archive.gettarinfo(arcname=member_name, fileobj=file)
                    archive.addfile(member, file)


def extract_result_archive(stream: IO[bytes], output_directory: Path) -> None:
    """Extract the output of `write_result_archive`. Its MLflow store has the head's paths."""
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        archive.extractall(output_directory, filter="data")
