"""Downloads from a local server that drops connections, and from a failing filesystem."""

import hashlib
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from pyarrow import fs

from data_prep import DataError, load, prepare, progress, retry
from data_prep.catalog import http_download
from data_prep.catalog.benchmarks import Download
from data_prep.catalog.http_download import download_file
from data_prep.shards.remote import RemoteDirectory

CONTENT = random.Random(0).randbytes(10_000)


class UnreliableHandler(BaseHTTPRequestHandler):
    """Takes the next of `server.failures` for each request: a status, a byte limit or a stall."""

    def do_GET(self):
        server = self.server
        requested_offset = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.offsets.append(requested_offset)
        failure = server.failures.pop(0) if server.failures else {}
        offset = requested_offset if server.supports_ranges else 0
        if "status" in failure or offset >= len(CONTENT):
            self.send_error(failure.get("status", 416))
            return
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", str(len(CONTENT) - offset))
        self.end_headers()
        self.wfile.write(CONTENT[offset:][: failure.get("byte_limit")])
        if failure.get("stalls"):
            self.rfile.read()  # Returns when the client disconnects.

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_DELAYS_SECONDS", (0, 0))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), UnreliableHandler) as server:
        server.failures, server.offsets, server.supports_ranges = [], [], True
        url = f"http://127.0.0.1:{server.server_port}/data.zip"
        server.download = Download(url, f"sha256:{hashlib.sha256(CONTENT).hexdigest()}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.zip"


def test_download_resumes_for_as_long_as_it_makes_progress(server, path):
    server.failures = [{"byte_limit": 2000}] * 4 + [{"status": 503}]
    download_file(server.download, path)
    assert path.read_bytes() == CONTENT
    assert server.offsets == [0, 2000, 4000, 6000, 8000, 8000]


@pytest.mark.integration
def test_stalled_download_times_out_and_resumes(server, path, monkeypatch):
    monkeypatch.setattr(http_download, "TIMEOUT_SECONDS", 1)
    server.failures = [{"byte_limit": 2000, "stalls": True}]
    download_file(server.download, path)
    assert server.offsets == [0, 2000]


def test_next_call_resumes_failed_download(server, path):
    server.failures = [{"byte_limit": 3000}, {"status": 500}, {"status": 429}]
    with pytest.raises(DataError, match="The same command resumes"):
        download_file(server.download, path)
    assert not path.exists()
    download_file(server.download, path)
    assert (path.read_bytes(), server.offsets[-1]) == (CONTENT, 3000)


def test_download_restarts_if_server_ignores_ranges(server, path):
    server.supports_ranges, server.failures = False, [{"byte_limit": 3000}] * 3
    with pytest.raises(DataError, match="Cannot download"):
        download_file(server.download, path)
    download_file(server.download, path)
    assert path.read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("partial_content", "expected_offsets"),
    [(CONTENT, [10_000]), (b"corrupt", [7, 0]), (CONTENT + b"x", [10_001, 0])],
    ids=["complete", "corrupt", "too_long"],
)
def test_partial_file_is_verified(server, path, partial_content, expected_offsets):
    path.with_name(".data.zip.partial").write_bytes(partial_content)
    download_file(server.download, path)
    assert (path.read_bytes(), server.offsets) == (CONTENT, expected_offsets)


def test_missing_file_is_not_retried(server, path):
    server.failures = [{"status": 404}]
    with pytest.raises(DataError, match="404"):
        download_file(server.download, path)
    assert server.offsets == [0]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_logged_without_terminal(server, path, info_log, monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    download_file(server.download, path)
    assert path.read_bytes() == CONTENT
    assert ("Downloading data.zip: 0.0 MB of 0.0 MB" in info_log.text) != is_terminal


@pytest.mark.integration
def test_shard_download_retries_and_resumes(photo_directory, output_directory):
    expected = prepare(photo_directory, output_directory)
    requested_splits = []

    class UnreliableFilesystem:
        get_file_info = fs.LocalFileSystem().get_file_info

        def open_input_file(self, path):
            if path.endswith(".arrow"):
                requested_splits.append(path.rpartition("/")[2].partition("-")[0])
                if 2 <= len(requested_splits) <= 5:
                    raise ConnectionResetError("connection reset")
            return fs.LocalFileSystem().open_input_file(path)

    remote = RemoteDirectory(output_directory.as_uri())
    remote.filesystem = UnreliableFilesystem()
    with pytest.raises(DataError, match="connection reset"):
        remote.download()
    assert load(remote.download()).fingerprint == expected.fingerprint
    assert requested_splits == ["train", *["val"] * 5, "test"]
