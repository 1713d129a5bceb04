"""One search on a multi-node Ray cluster, which starts without workers and later loses one.

The nodes are raylets on loopback, each with its own cache. Their GPUs are only logical resources.
"""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.cluster_utils import Cluster

from pipeline.schemas.config import Config
from pipeline.training.checkpoint import is_valid_checkpoint, read_checkpoint
from pipeline.training.job import TrainingJob
from pipeline.training.protocols import create_trainer
from tests.pipeline.mlflow_store import read_runs
from tests.pipeline.tuning.search_process import (
    PLUGIN_DIRECTORY,
    PLUGIN_ENVIRONMENT,
    read_result,
    read_until,
    wait_until,
)
from tests.support import CPU, QUICK_OVERRIDES, format_set_options, start_module, use_single_thread

pytestmark = [pytest.mark.integration, pytest.mark.slow]

TRIAL_COUNT = 7
OVERRIDES = QUICK_OVERRIDES | {
    "model.backbone": "conv4_pooled",
    "model.head": "faults:HangingHead",
    "model.layers": 1,
    "pretrain.epochs": 1,
    "train.episodes": 90,
}
# The last periodic checkpoint before `HangingHead` hangs. It lies between two validations.
LAST_CHECKPOINT_STEP = 32
FAST_HEALTH_CHECKS = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}


@dataclass
class ClusterSearch:
    working_directory: Path
    """Also contains each node's cache, under the node's name."""
    stderr: str
    result: dict
    failing_node_id: str
    replacement_node_id: str
    initial_demand: list
    """What the autoscaler saw before any worker had started."""
    trial_demand: list
    """What it saw while the first worker was full."""
    shards_during_trials: dict
    """`get_shard_mtimes` of the replacement node, when it resumed its first trial."""


def write_head_files(home_directory, address, dataset):
    """Write the files that `ray up` and `ray start` create, and return the driver's environment."""
    settings = {"data": str(dataset.path), "worker_cpus": 2, "worker_gpus": 1}
    config = {
        "cluster_name": "lab",
        "max_workers": 2,
        "metadata": {"fewshot_search": settings},
        "available_node_types": {"gpu": {"min_workers": 0, "max_workers": 2}},
    }
    (home_directory / "ray").mkdir(parents=True)
    (home_directory / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
    (home_directory / "ray/ray_current_cluster").write_text(address)
    return PLUGIN_ENVIRONMENT | {"HOME": str(home_directory), "RAY_TMPDIR": str(home_directory)}


def add_node(cluster, cache_directory, env=None, **options):
    """Start a node that has its own cache, and that cannot import the plug-ins by itself."""
    with pytest.MonkeyPatch.context() as patch:
        node_env = {
            "HOME": str(cache_directory.parent),
            "FEWSHOT_CACHE": str(cache_directory),
            "CUDA_VISIBLE_DEVICES": "99",
            "FEWSHOT_TEST_LOGICAL_GPUS": "1",
        }
        for name, value in (node_env | (env or {})).items():
            patch.setenv(name, value)
        patch.delenv("PYTHONPATH", raising=False)
        patch.chdir(cache_directory.parent)
        return cluster.add_node(**options)


def get_shard_mtimes(cache_directory):
    return {path.name: path.stat().st_mtime_ns for path in cache_directory.rglob("*.arrow")}


def count_hanging_trials(working_directory):
    paths = filter(is_valid_checkpoint, working_directory.glob("out/checkpoints/*.pt"))
    return [read_checkpoint(path).step for path in paths].count(LAST_CHECKPOINT_STEP)


@pytest.fixture(scope="module")
def search(blobs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("nodes")
    # With this file in their home directory, Ray's processes query no cloud metadata service.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    command = ["pipeline.search", "--space", "protonet", "--out", "out", "--trials", TRIAL_COUNT]
    command += ["--gpus-per-trial", 0.5, "--final-seeds", 0, *format_set_options(OVERRIDES)]
    head_options = {"num_cpus": 0, "include_dashboard": False, "_system_config": FAST_HEALTH_CHECKS}
    worker_options = {"num_cpus": 2, "num_gpus": 1}

    def get_demand():
        return get_cluster_status(cluster.address).resource_demands

    with ExitStack() as stack:
        cluster = Cluster(shutdown_at_exit=False)
        stack.callback(cluster.shutdown)
        add_node(cluster, directory / "head", **head_options)
        env = write_head_files(directory / "home", cluster.address, blobs)
        driver = stack.enter_context(start_module(*command, cwd=directory, env=env))
        stack.callback(driver.kill)
        stderr = read_until(driver.stderr, "Waiting for a worker")
        wait_until(lambda: len(get_demand().placement_group_demand) == 2, driver)
        initial_demand = get_demand().placement_group_demand

        failing_node = add_node(
            cluster, directory / "failing", {"HANG_TRIALS": "1"}, **worker_options
        )
        wait_until(lambda: count_hanging_trials(directory) == 2, driver)
        trial_demand = wait_until(lambda: get_demand().placement_group_demand, driver)
        cluster.remove_node(failing_node, allow_graceful=False)

        replacement_node = add_node(cluster, directory / "replacement", **worker_options)
        stderr += read_until(driver.stderr, "Resuming trial")
        shards_during_trials = get_shard_mtimes(directory / "replacement")
        stderr += driver.communicate(timeout=600)[1]
        assert driver.returncode == 0, stderr

    return ClusterSearch(
        working_directory=directory,
        stderr=stderr,
        result=read_result(directory),
        failing_node_id=failing_node.node_id,
        replacement_node_id=replacement_node.node_id,
        initial_demand=initial_demand,
        trial_demand=trial_demand,
        shards_during_trials=shards_during_trials,
    )


def test_a_command_on_the_head_uses_the_clusters_workers_and_dataset(search, blobs):
    assert "1 of 2 workers have started" in search.stderr
    assert "cluster lab: one node with 1 x GPU, 2 CPU cores" in search.stderr
    assert "2 at a time" in search.stderr
    assert search.result["dataset"]["fingerprint"] == blobs.fingerprint
    _, runs = read_runs(search.working_directory)
    assert len(runs) == TRIAL_COUNT + 1 and "RUNNING" not in {run.info.status for run in runs}


def test_the_autoscaler_sees_the_gpu_demand(search):
    initial_bundles = [group.bundles_by_count[0].bundle for group in search.initial_demand]
    assert initial_bundles == [{"CPU": 2, "GPU": 1}] * 2
    assert {group.bundles_by_count[0].bundle["GPU"] for group in search.trial_demand} == {0.5}


def test_a_lost_nodes_trials_resume_from_their_checkpoints_on_another_node(search):
    trials = search.result["trials"]
    assert {trial["state"] for trial in trials} <= {"complete", "stopped"}
    attempts = [[(start["node"], start["episode"]) for start in t["starts"]] for t in trials]
    expected = [
        (search.failing_node_id[:8], 0),
        (search.replacement_node_id[:8], LAST_CHECKPOINT_STEP),
    ]
    assert attempts.count(expected) == 2


def test_a_migrated_trial_has_the_weights_of_an_uninterrupted_one(
    search, blobs, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(PLUGIN_DIRECTORY)
    run_directory, reference = search.working_directory / "out", search.result["trials"][0]
    job = TrainingJob(
        config=Config.from_values(reference["config"]),
        train_split=blobs.split("train"),
        val_split=blobs.split("val"),
        checkpoint_path=tmp_path / "uninterrupted.pt",
        pretrained_directory=run_directory / "pretrained",
    )
    with use_single_thread():
        list(create_trainer(job, CPU).iter_validations())
    migrated_state = read_checkpoint(run_directory / "checkpoints/trial-0-seed-0.pt").module_state
    expected = read_checkpoint(job.checkpoint_path).module_state
    torch.testing.assert_close(migrated_state, expected, rtol=0, atol=0)


def test_a_node_fetches_each_shard_once_and_test_shards_only_for_the_final_test(search):
    def get_split_names(shard_mtimes):
        return {name.partition("-")[0] for name in shard_mtimes}

    failing_node_shards = get_shard_mtimes(search.working_directory / "failing")
    final_shards = get_shard_mtimes(search.working_directory / "replacement")
    assert get_split_names(failing_node_shards) == {"train", "val"}
    assert get_split_names(search.shards_during_trials) == {"train", "val"}
    assert search.shards_during_trials.items() <= final_shards.items()
    assert get_split_names(final_shards) == {"train", "val", "test"}


def test_only_the_finalists_checkpoints_remain_and_only_on_the_head(search):
    run_directory = search.working_directory / "out"
    assert list((search.working_directory / "replacement").rglob("*.pt*")) == []
    expected_names = {f"trial-{entry['number']}-seed-0.pt" for entry in search.result["finalists"]}
    assert {path.name for path in (run_directory / "checkpoints").iterdir()} == expected_names
    assert {path.suffix for path in (run_directory / "pretrained").iterdir()} == {".safetensors"}
