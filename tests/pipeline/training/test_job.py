import pickle

from tests.support import create_job


def test_a_pickled_job_contains_no_reference_to_the_test_split(blobs, tmp_path):
    pickled_job = pickle.dumps(create_job(blobs, tmp_path))
    assert b"val_kind_0" in pickled_job
    assert b"test_kind" not in pickled_job
    assert not any(shard.file.encode() in pickled_job for shard in blobs.split("test").shards)
