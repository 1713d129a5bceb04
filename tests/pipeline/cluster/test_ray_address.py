"""The selection of a running Ray, and the allocation and the checks of its nodes."""

import argparse
import time
from pathlib import Path

import pytest

from pipeline.cluster.arguments import configure_cluster
from pipeline.core.cluster_info import ClusterInfo, detect_cluster
from pipeline.core.errors import UserError
from pipeline.distributed.library_check import find_mismatches
from pipeline.distributed.staging import open_staging_session
from pipeline.planning.inputs import resolve_inputs
from pipeline.planning.resources import (
    allocate_cluster_resources,
    get_max_trials_per_gpu,
    share_gpus,
)
from pipeline.schemas.request import RunRequest
from pipeline.schemas.resources import NodeSize

GB = 10**9


@pytest.fixture
def inputs(blobs):
    fields = {"command": "search", "start_time": time.time(), "space": "protonet"}
    return resolve_inputs(RunRequest(**fields, data=str(blobs.path)))


def test_ray_address_variable_selects_a_cluster_only_in_a_job(home_directory, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "10.0.0.5:6379")
    assert detect_cluster() is None
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert detect_cluster() == ClusterInfo(name="10.0.0.5:6379", address="10.0.0.5:6379")
    assert detect_cluster("head:1234").address == "head:1234"


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("auto", "`ray start` is not running"),
        ("http://head:8265", "got 'http://head:8265'.*ray job submit"),
        ("head", "HOST:PORT"),
    ],
)
def test_unusable_address_is_rejected(home_directory, address, message):
    with pytest.raises(UserError, match=message):
        detect_cluster(address)


def test_results_leave_a_jobs_temporary_working_directory(home_directory, monkeypatch):
    working_directory = home_directory / "runtime_resources/working_dir_files/_ray_pkg_1"
    (working_directory / "photos").mkdir(parents=True)
    monkeypatch.chdir(working_directory)
    monkeypatch.setattr("pipeline.cluster.arguments.configure_ray_environment", lambda **_: None)
    arguments = argparse.Namespace(
        ray_address="head:1", worker_timeout=5, space="maml", data="photos"
    )
    assert configure_cluster(arguments).worker_timeout_seconds == 5
    assert Path.cwd() == home_directory
    assert vars(arguments) == {"space": "maml", "data": str(working_directory / "photos")}


@pytest.mark.parametrize(
    ("nodes", "expected_concurrency", "expected_cpus_per_trial"),
    [
        ([NodeSize(2, 0, 64 * GB), NodeSize(16, 0, 64 * GB)], 2 + 16, 1),
        ([NodeSize(32, 0, 64 * GB)] * 2, 16, 4),
        ([NodeSize(8, 0, 9 * GB), NodeSize(8, 0, 64 * GB)], 2 + 8, 1),
        ([NodeSize(4, 0, 2 * GB)], 1, 4),
        ([NodeSize(4, 1, 16 * GB), NodeSize(64, 8, 512 * GB)], 1 + 8, 4),
    ],
)
def test_each_node_gets_the_trials_that_fit(
    inputs, nodes, expected_concurrency, expected_cpus_per_trial
):
    allocation = allocate_cluster_resources(inputs, "lab", nodes)
    assert allocation.max_concurrent_trials == expected_concurrency
    assert allocation.cpus_per_trial == expected_cpus_per_trial
    assert allocation.count_trial_slots(nodes * 2) == 2 * expected_concurrency


def test_gpus_of_different_nodes_are_shared_within_each_nodes_limits(inputs):
    nodes = [NodeSize(8, 1, 12 * GB), NodeSize(32, 4, 512 * GB)]
    allocation = allocate_cluster_resources(inputs, "lab", nodes)
    assert get_max_trials_per_gpu(inputs, allocation) == 3
    shared = share_gpus(inputs, allocation, 3)
    assert (shared.gpu_count, shared.max_concurrent_trials, shared.cpus_per_trial) == (5, 15, 2)
    assert shared.describe() == (
        "cluster lab: one node with 4 x GPU, 32 CPU cores; one node with 1 x GPU, 8 CPU cores"
    )


def test_only_missing_libraries_and_other_minor_versions_are_mismatches():
    driver = {"torch": "2.16.0+cpu", "numpy": "2.6.0", "scipy": "1.18.0", "timm": None}
    node = {"torch": "2.16.1+cu130", "numpy": "2.5.0", "scipy": None, "timm": "1.1"}
    assert find_mismatches(driver, node) == [
        "numpy is 2.5.0, but 2.6.0 on the driver",
        "scipy is missing, but 1.18.0 on the driver",
    ]


def test_two_sizes_of_one_dataset_stay_cached_in_separate_directories(blobs, monkeypatch):
    transferred_paths = []

    def read_file(path):
        transferred_paths.append(path)
        return path.read_bytes()

    monkeypatch.setattr("pipeline.distributed.staging._read_from_head", read_file)
    directories = {}
    for size in (16, 8, 16, 8):
        with open_staging_session(blobs.fingerprint) as session:
            split = session.stage_split(blobs.resized(size).split("val"))
            assert split.views[0].shape[1] == size
            directories[size] = split.directory
    assert directories[16] != directories[8]
    assert len(transferred_paths) == len(set(transferred_paths))
