"""Locking on a filesystem whose kernel locks do not exclude other hosts."""

from contextlib import nullcontext

import pytest
from filelock import Timeout

from pipeline.core import network_filesystem
from pipeline.core.errors import UserError
from pipeline.core.network_filesystem import is_on_network_filesystem, lock_across_hosts
from pipeline.distributed.node_cache import lock_cache_directory
from pipeline.schemas.run_directory import RunDirectory
from pipeline.tracking.store import lock_store


@pytest.fixture
def nfs_directory(tmp_path, monkeypatch):
    """A directory that the mount table lists as NFS, with a local mount below it."""
    (tmp_path / "mounts").write_text(
        "/dev/sda1 / ext4 rw 0 0\n"
        f"server:/home {tmp_path}/my\\040home nfs4 rw,local_lock=all 0 0\n"
        f"tmpfs {tmp_path}/my\\040home/scratch tmpfs rw 0 0\n"
    )
    monkeypatch.setattr(network_filesystem, "_MOUNT_TABLE_PATH", tmp_path / "mounts")
    (tmp_path / "my home").mkdir()
    return tmp_path / "my home"


def test_the_innermost_mount_determines_the_filesystem(nfs_directory):
    assert is_on_network_filesystem(nfs_directory / "runs/new")
    assert not is_on_network_filesystem(nfs_directory / "scratch/runs")
    assert not is_on_network_filesystem(nfs_directory.parent)


def test_a_run_directory_excludes_a_second_host(nfs_directory, monkeypatch):
    monkeypatch.setattr("pipeline.schemas.run_directory.FileLock", lambda *_, **__: nullcontext())
    monkeypatch.setattr("pipeline.schemas.run_directory.LEASE_SECONDS", 0)
    with RunDirectory(nfs_directory / "run").lock():
        second_lock = RunDirectory(nfs_directory / "run").lock()
        with pytest.raises(UserError, match="another run is using"), second_lock:
            pass
    with RunDirectory(nfs_directory / "run").lock():
        assert (nfs_directory / "run/.lease").exists()


def test_the_mlflow_store_excludes_a_second_host(nfs_directory, monkeypatch):
    monkeypatch.chdir(nfs_directory)
    lease_path = nfs_directory / "mlflow.db.lease"
    with lock_store(), pytest.raises(Timeout), lock_across_hosts(lease_path, 0):
        pass


def test_hosts_do_not_evict_one_anothers_shards(nfs_directory, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", str(nfs_directory))
    directories = []
    for host_name in ("node1", "node2"):
        monkeypatch.setattr("socket.gethostname", lambda name=host_name: name)
        with lock_cache_directory("shards", f"dataset of {host_name}") as directory:
            directories.append(directory)
    assert all(directory.exists() for directory in directories)
