"""Copying a job's input files to a worker node, and its output files back to the head."""

import copy
import os
import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from data_prep import DataError, Split
from data_prep.cache import compute_digest
from pipeline.core.atomic_io import PARTIAL_SUFFIX, PREVIOUS_SUFFIX, write_atomically
from pipeline.core.periodic_thread import run_periodically
from pipeline.distributed.file_server import call_file_server
from pipeline.distributed.node_cache import fetch_missing_shards, lock_cache_directory
from pipeline.training.job import TrainingJob

_UPLOAD_INTERVAL_SECONDS = 2


class StagingSession:
    """One task's local copies of the head's files."""

    def __init__(self, shard_directory: Path, work_directory: Path) -> None:
        self._shard_directory, self._work_directory = shard_directory, work_directory
        self._local_directories: dict[Path, Path] = {}
        """By the corresponding directory on the head."""
        self._uploaded_versions: dict[Path, tuple[int, int]] = {}
        self._upload_lock = threading.Lock()

    def stage_split(self, split: Split) -> Split:
        """Return `split` backed by this node's cache, downloading any missing shards."""

        def read_shard(name: str) -> bytes:
            try:
                return _read_from_head(split.directory / name)
            except FileNotFoundError as error:
                raise DataError(
                    f"{split.directory / name} no longer exists on the head."
                ) from error

        # From the split itself, because the jobs of one search can use different image sizes.
        fingerprint = compute_digest(
            split.digest, split.size, [shard.crc32 for shard in split.shards]
        )
        local_split = copy.copy(split)
        local_split.directory = self._shard_directory / fingerprint[:16]
        local_split.directory.mkdir(exist_ok=True)
        fetch_missing_shards(local_split.directory, split.shards, read_shard)
        return local_split

    def stage_job(self, job: TrainingJob) -> TrainingJob:
        """Return `job` with local copies of its splits, checkpoints and pre-trained backbone."""
        return replace(
            job,
            train_split=self.stage_split(job.train_split),
            val_split=self.stage_split(job.val_split),
            checkpoint_path=self._download_with_siblings(job.checkpoint_path),
            pretrained_directory=self._download_with_siblings(job.pretrained_path).parent,
        )

    def _download_with_siblings(self, path: Path) -> Path:
        """Download the files that have the stem of `path`, and return its local equivalent."""
        new_directory = self._work_directory / str(len(self._local_directories))
        directory = self._local_directories.setdefault(path.parent, new_directory)
        directory.mkdir(exist_ok=True)
        for name in call_file_server("list_files", path.parent, f"{path.stem}."):
            if not name.endswith(PARTIAL_SUFFIX):
                write_atomically(directory / name, _read_from_head(path.parent / name))
                self._uploaded_versions[directory / name] = _get_version((directory / name).stat())
        return directory / path.name

    def upload_outputs(self) -> None:
        """Upload the files that are new or changed."""
        with self._upload_lock:
            for head_directory, directory in list(self._local_directories.items()):
                for path in list(directory.iterdir()):
                    if not path.name.endswith((PARTIAL_SUFFIX, PREVIOUS_SUFFIX)):
                        self._upload_file(path, head_directory / path.name)

    def _upload_file(self, path: Path, head_path: Path) -> None:
        with path.open("rb") as file:
            version = _get_version(os.fstat(file.fileno()))
            if version != self._uploaded_versions.get(path):
                call_file_server("write_file", head_path, file.read())
                self._uploaded_versions[path] = version

    @contextmanager
    def upload_in_background(self) -> Iterator[None]:
        """Upload periodically so that training never waits, and once more on exit."""

        def try_upload() -> None:
            # A persistent error is raised by the next upload in the foreground.
            with suppress(Exception):
                self.upload_outputs()

        try:
            with run_periodically(try_upload, _UPLOAD_INTERVAL_SECONDS):
                yield
        finally:
            self.upload_outputs()


@contextmanager
def open_staging_session(shard_cache_key: str) -> Iterator[StagingSession]:
    """Yield a session whose shards stay cached, and whose other files are deleted on exit."""
    with ExitStack() as stack:
        work_directory = stack.enter_context(lock_cache_directory("work", uuid.uuid4().hex))
        stack.callback(shutil.rmtree, work_directory)
        shard_directory = stack.enter_context(lock_cache_directory("shards", shard_cache_key))
        yield StagingSession(shard_directory, work_directory)


def _read_from_head(path: Path) -> bytes:
    content: bytes = call_file_server("read_file", path)
    return content


def _get_version(stat: os.stat_result) -> tuple[int, int]:
    """Identify a file's content. Files are replaced atomically, never modified in place."""
    return stat.st_ino, stat.st_mtime_ns
