"""Upload and download shards at a `pyarrow.fs` URI. Reading always uses a copy in the cache."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data_prep.cache import compute_digest, get_shard_cache_directory
from data_prep.errors import DataError
from data_prep.progress import track_progress
from data_prep.retry import retry_transfer
from data_prep.shards.directory import build_if_stale, check_no_unrelated_files, find_stale_shards
from data_prep.shards.integrity import compute_crc32
from data_prep.shards.manifest import (
    CONTACT_SHEET_FILENAME,
    MANIFEST_FILENAME,
    REBUILD_HINT,
    Manifest,
    is_shard_manifest,
    parse_manifest,
)

logger = logging.getLogger(__name__)


def parse_location(location: str | Path) -> "Path | RemoteDirectory":
    """Return a `Path` for a local path or a `file://` URI, and a `RemoteDirectory` otherwise."""
    if not re.match(r"[a-z][a-z0-9+.-]+://", str(location)):
        return Path(location).expanduser()
    remote = RemoteDirectory(str(location))
    return Path(remote.root) if remote.filesystem.type_name == "local" else remote


def redact_uri(location: str | Path) -> str:
    """Remove the user information and query string of a URI, which may contain credentials."""
    return re.sub(r"://([^@]*@)?([^?]*).*", r"://\2", str(location))


def _is_transient(error: Exception) -> bool:
    is_permanent = isinstance(error, FileNotFoundError | PermissionError)
    return isinstance(error, OSError) and not is_permanent and "ACCESS_DENIED" not in str(error)


class RemoteDirectory:
    """A shard directory on a `pyarrow.fs` filesystem. Filesystem errors raise `DataError`."""

    def __init__(self, uri: str) -> None:
        from pyarrow import fs

        self._uri = uri
        self._redacted_uri = redact_uri(uri)
        with self._translate_errors():
            self.filesystem, root = fs.FileSystem.from_uri(uri)
        self.root: str = root.rstrip("/")

    def download(self) -> Path:
        """Copy the current shards into the cache unless they are there, and return that path."""
        with self._translate_errors():
            if MANIFEST_FILENAME not in self._list_file_sizes():
                raise DataError(f"{self._redacted_uri} contains no shards. {REBUILD_HINT}")
        manifest_content = self._read_file(MANIFEST_FILENAME)
        manifest = parse_manifest(manifest_content, f"{self._redacted_uri}/{MANIFEST_FILENAME}")

        directory = get_shard_cache_directory(compute_digest(manifest_content.hex()))

        def download_shards(staging_directory: Path) -> Manifest:
            logger.info(f"Copying {self._redacted_uri} into the cache")
            # Unlike the staging directory, this one survives a failure, so that a rerun resumes.
            partial_directory = directory / ".partial"
            partial_directory.mkdir(exist_ok=True)
            for shard in track_progress(manifest.shards, len(manifest.shards), "Copying shards"):
                path = partial_directory / shard.file
                if path.exists() and path.stat().st_size and compute_crc32(path) == shard.crc32:
                    continue
                path.write_bytes(self._read_file(shard.file))
                if compute_crc32(path) != shard.crc32:
                    raise DataError(
                        f"{self._redacted_uri}/{shard.file} is truncated or modified. Delete it. "
                        + REBUILD_HINT
                    )
            partial_directory.replace(staging_directory)
            return manifest

        build_if_stale(directory, manifest.source_signature, download_shards)
        return directory

    def check_writable(self) -> None:
        """Raise `DataError` if the directory contains other files and no shard manifest."""
        with self._translate_errors():
            filenames = self._list_file_sizes().keys()
        if MANIFEST_FILENAME not in filenames or not is_shard_manifest(
            self._read_file(MANIFEST_FILENAME), filenames
        ):
            check_no_unrelated_files(self._redacted_uri, filenames)

    def upload(self, directory: Path, manifest: Manifest) -> None:
        """Upload the local shard `directory`, and delete remote shards that it does not have."""
        with self._translate_errors():
            self.filesystem.create_dir(self.root)
            remote_sizes = self._list_file_sizes()
            missing_shards = [
                shard.file
                for shard in manifest.shards
                if remote_sizes.get(shard.file) != shard.byte_count
            ]
            # Shards go first, so that the old manifest stays valid until the new one replaces it.
            filenames = [*missing_shards, MANIFEST_FILENAME, CONTACT_SHEET_FILENAME]
            for name in track_progress(filenames, len(filenames), "Uploading"):
                temp_path = f"{self.root}/.{name}"
                with self.filesystem.open_output_stream(temp_path) as stream:
                    stream.write((directory / name).read_bytes())
                self.filesystem.move(temp_path, f"{self.root}/{name}")
            for name in find_stale_shards(remote_sizes, manifest):
                self.filesystem.delete_file(f"{self.root}/{name}")

    def _list_file_sizes(self) -> dict[str, int]:
        from pyarrow import fs

        entries = self.filesystem.get_file_info(fs.FileSelector(self.root, allow_not_found=True))
        return {entry.base_name: entry.size for entry in entries}

    def _read_file(self, name: str) -> bytes:
        def read_once() -> bytes:
            with self.filesystem.open_input_file(f"{self.root}/{name}") as file:
                return bytes(file.read())

        with self._translate_errors():
            return retry_transfer(read_once, f"Downloading {name}", _is_transient)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError, NotImplementedError) as error:
            reason = str(error).replace(self._uri, self._redacted_uri)
            raise DataError(
                f"Cannot access {self._redacted_uri}: {reason}. Check the URI and your credentials."
            ) from None
