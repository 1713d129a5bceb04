"""Download one file over HTTP, with progress, retries, resumption and a checksum."""

import hashlib
import logging
from http import HTTPStatus
from pathlib import Path

import requests
import urllib3
from filelock import FileLock

from data_prep.catalog.benchmarks import Download
from data_prep.errors import DataError
from data_prep.progress import track_bytes
from data_prep.retry import retry_transfer

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 2**16
_TRANSFER_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)


def download_file(download: Download, path: Path) -> None:
    """Download to `path`, unless it exists. A partial file from an earlier process is resumed.

    Raises:
        DataError: If the download fails, or has the wrong checksum.
    """
    # These files are hidden, so that they are never read as part of the dataset.
    partial_path = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if path.exists():
                return
            # The earlier process may have left corrupt bytes, which justifies a second attempt.
            for _ in range(2 if partial_path.exists() else 1):
                logger.info(f"Downloading {download.url}")
                retry_transfer(
                    lambda: _append_remaining_bytes(download.url, partial_path),
                    f"Downloading {path.name}",
                    _is_transient,
                    lambda: _get_size(partial_path),
                )
                if _has_checksum(partial_path, download.checksum):
                    partial_path.replace(path)
                    return
                partial_path.unlink()
    except (OSError, *_TRANSFER_ERRORS) as error:
        hint = " The same command resumes it." if _get_size(partial_path) else ""
        raise DataError(f"Cannot download {download.url} ({error}).{hint}") from None
    raise DataError(f"{download.url} has the wrong checksum.")


def _append_remaining_bytes(url: str, partial_path: Path) -> None:
    offset = _get_size(partial_path)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # The file is already complete.
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            offset = 0  # The server ignores ranges.
        length = response.headers.get("Content-Length", "")
        total = offset + int(length) if length.isdecimal() else None
        # Not decoded, because some servers declare a .tar.gz file as gzip-encoded.
        chunks = iter(lambda: response.raw.read1(_CHUNK_BYTES, decode_content=False), b"")
        with partial_path.open("ab" if offset else "wb") as file:
            description = f"Downloading {url.rpartition('/')[2]}"
            file.writelines(track_bytes(chunks, offset, total, description))


def _is_transient(error: Exception) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
        return status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return isinstance(error, _TRANSFER_ERRORS) and not isinstance(
        error, requests.exceptions.SSLError
    )


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _has_checksum(path: Path, checksum: str) -> bool:
    algorithm, _, expected_digest = checksum.partition(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == expected_digest
