import pytest

from data_prep import DataError
from pipeline.distributed.node_cache import fetch_missing_shards, lock_cache_directory


def test_a_new_directory_evicts_only_unlocked_siblings(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path))
    with lock_cache_directory("shards", "unlocked") as unlocked_directory:
        (unlocked_directory / "file").touch()
    with lock_cache_directory("shards", "unlocked"):
        assert (unlocked_directory / "file").exists()
    with (
        lock_cache_directory("shards", "locked") as locked_directory,
        lock_cache_directory("shards", "new"),
    ):
        assert locked_directory.exists() and not unlocked_directory.exists()


def test_a_shard_is_fetched_only_if_it_is_missing_or_corrupt(blobs, tmp_path):
    shards, fetched_names = blobs.split("train").shards, []

    def read_shard(name):
        fetched_names.append(name)
        return (blobs.path / name).read_bytes()

    fetch_missing_shards(tmp_path, shards, read_shard)
    fetch_missing_shards(tmp_path, shards, read_shard)
    assert fetched_names == [shard.file for shard in shards]

    (tmp_path / shards[0].file).write_bytes(bytes(shards[0].byte_count))
    fetch_missing_shards(tmp_path, shards, read_shard)
    assert fetched_names[len(shards) :] == [shards[0].file]


def test_a_shard_that_is_corrupted_in_transfer_is_rejected(blobs, tmp_path):
    shards = blobs.split("train").shards
    with pytest.raises(DataError, match="checksum"):
        fetch_missing_shards(tmp_path, shards, lambda name: bytes(shards[0].byte_count))
