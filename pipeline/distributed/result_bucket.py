"""The copy of a head's results in S3, which outlives the head."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from filelock import FileLock

from data_prep.cache import get_stat_signature
from data_prep.progress import track_progress
from pipeline.core.atomic_io import (
    PARTIAL_SUFFIX,
    PREVIOUS_SUFFIX,
    read_versioned_json,
    write_versioned_json,
)
from pipeline.core.cluster_info import BucketLocation
from pipeline.core.errors import RunError
from pipeline.core.result_files import (
    RESULT_NAMES,
    SQLITE_DATABASES,
    back_up_database,
    iter_result_files,
)
from pipeline.schemas.run_directory import PLAN_FILE

_STATE_FILE = "fewshot-search/bucket-state.json"
_STATE_FORMAT_VERSION = 1
_THREAD_COUNT = 8
# Each of these asserts that other files exist, so it is uploaded after them.
_MARKER_FILES = ("study.json", "result.json")
_CLIENT_CONFIG = Config(connect_timeout=10, read_timeout=30, retries={"mode": "standard"})


class ResultBucket:
    """Transfers results between `home_directory` and the bucket at `location`.

    A state file records the version of each file that the bucket has. It is locked during each
    transfer, so concurrent searches can share it. Every method raises RunError if S3 fails.
    """

    def __init__(self, location: BucketLocation, home_directory: Path) -> None:
        self._location, self._home_directory = location, home_directory
        self._state_path = home_directory / _STATE_FILE
        session = boto3.Session(region_name=location.region)
        self._client = session.client("s3", config=_CLIENT_CONFIG)

    def download_missing_files(self) -> list[str]:
        """Download each file that `home_directory` lacks, and return their relative paths."""
        with self._translate_errors():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._location.bucket, Prefix=self._get_key("")
            )
            keys = (item["Key"] for page in pages for item in page.get("Contents", ()))
            names = [key.removeprefix(self._get_key("")) for key in keys]
            names = [name for name in names if self._is_missing_file(name)]
            with ThreadPoolExecutor(_THREAD_COUNT) as pool:
                downloads = pool.map(self._download_file, names)
                list(track_progress(downloads, len(names), f"Downloading {self._location.uri}"))
        return names

    def restore_results(self) -> int:
        """Call `download_missing_files` once per head, and return the number of new files."""
        with self._lock_state():
            if self._read_versions() is not None:
                return 0
            names = self.download_missing_files()
            self._write_versions(
                {name: get_stat_signature(self._home_directory / name) for name in names}
            )
        return len(names)

    def upload_changes(self, *, include_mlflow: bool = True) -> None:
        """Upload what changed since `restore_results`, in an order that is always resumable.

        The bucket's databases are never ahead of its checkpoints and artifacts. A file is deleted
        from the bucket only if its run directory still exists here.
        """
        with self._lock_state(), self._translate_errors(), tempfile.TemporaryDirectory() as temp:
            stored = self._read_versions() or {}
            earlier = self._list_versions(include_mlflow)
            changed = [name for name, version in earlier.items() if stored.get(name) != version]
            databases = {
                name: Path(temp, str(index))
                for index, name in enumerate(changed)
                if PurePosixPath(name).name in SQLITE_DATABASES
            }
            for name, copy_path in databases.items():
                back_up_database(self._home_directory / name, copy_path)
            later = self._list_versions(include_mlflow)

            def upload_file(name: str) -> None:
                path = databases.get(name, self._home_directory / name)
                # A running search can delete a checkpoint after it was listed.
                with suppress(FileNotFoundError), path.open("rb") as file:
                    self._client.upload_fileobj(file, self._location.bucket, self._get_key(name))
                    stored[name] = earlier.get(name) or later[name]

            def delete_file(name: str) -> None:
                self._client.delete_object(Bucket=self._location.bucket, Key=self._get_key(name))
                del stored[name]

            ordinary_files = [
                name
                for name, version in later.items()
                if stored.get(name) != version
                and PurePosixPath(name).name not in (*SQLITE_DATABASES, *_MARKER_FILES)
            ]
            markers = [name for name in changed if PurePosixPath(name).name in _MARKER_FILES]
            deleted = list(filter(self._is_in_run, stored.keys() - earlier.keys() - later.keys()))
            try:
                for names in (ordinary_files, databases, markers):
                    _run_concurrently(upload_file, names)
                _run_concurrently(delete_file, deleted)
            finally:
                if changed or ordinary_files or deleted:
                    self._write_versions(stored)

    def _list_versions(self, include_mlflow: bool) -> dict[str, str]:
        versions = {}
        for path in iter_result_files(self._home_directory, include_mlflow=include_mlflow):
            if not path.name.endswith(PREVIOUS_SUFFIX):
                with suppress(FileNotFoundError):
                    versions[str(path.relative_to(self._home_directory))] = get_stat_signature(path)
        return versions

    def _is_in_run(self, name: str) -> bool:
        directories = (self._home_directory / parent for parent in Path(name).parents[:-1])
        return any((directory / PLAN_FILE).exists() for directory in directories)

    def _is_missing_file(self, name: str) -> bool:
        """Exclude directory markers, and keys that would be written outside the results."""
        parts = name.split("/")
        is_result = parts[0] in RESULT_NAMES and not {"", ".."} & set(parts)
        return is_result and not (self._home_directory / name).exists()

    def _download_file(self, name: str) -> None:
        path = self._home_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
        with partial_path.open("wb") as file:
            self._client.download_fileobj(self._location.bucket, self._get_key(name), file)
        partial_path.replace(path)

    def _get_key(self, name: str) -> str:
        return f"{self._location.prefix}/{name}"

    def _lock_state(self) -> FileLock:
        self._state_path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self._state_path.with_suffix(".lock"))

    def _read_versions(self) -> dict[str, str] | None:
        """Return the bucket's version of each file, or None before the first `restore_results`."""
        if not self._state_path.exists():
            return None
        state = read_versioned_json(self._state_path, _STATE_FORMAT_VERSION)
        return dict(state["versions"]) if state["uri"] == self._location.uri else None

    def _write_versions(self, versions: dict[str, str]) -> None:
        fields = {"uri": self._location.uri, "versions": versions}
        write_versioned_json(self._state_path, _STATE_FORMAT_VERSION, fields)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError, Boto3Error) as error:
            raise RunError(
                f"cannot access {self._location.uri}: {error}. Check that results_bucket in the "
                "cluster file is the stack's output, and that the stack's ClusterName is "
                f"{self._location.prefix}."
            ) from error


def _run_concurrently(function: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        list(pool.map(function, names))
