"""A comparison on a Ray cluster on loopback, whose worker has its own cache."""

import csv
from contextlib import ExitStack

import pytest
from ray.cluster_utils import Cluster

from pipeline.workflows.evaluate import evaluate_model
from tests.pipeline.tuning.test_multi_node import add_node, write_head_files
from tests.support import QUICK_OVERRIDES, format_set_options, run_module

pytestmark = [pytest.mark.integration, pytest.mark.slow]


def test_worker_trains_the_seeds_and_tests_them_on_both_datasets(hues, blobs, tmp_path):
    # With this file in their home directory, Ray's processes query no cloud metadata service.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    overrides = QUICK_OVERRIDES | {"model.backbone": "conv4_pooled", "pretrain.epochs": 1}
    command = ["pipeline.compare", "--spaces", "protonet", "--trials", 1, "--seeds", 2]
    command += ["--test-data", blobs.path, "--out", "out", "--gpus-per-trial", 1]
    with ExitStack() as stack:
        cluster = Cluster(shutdown_at_exit=False)
        stack.callback(cluster.shutdown)
        add_node(cluster, tmp_path / "head", num_cpus=0, include_dashboard=False)
        add_node(cluster, tmp_path / "worker", num_cpus=2, num_gpus=1)
        env = write_head_files(tmp_path / "home", cluster.address, hues)
        run_module(*command, *format_set_options(overrides), cwd=tmp_path, env=env)
    with (tmp_path / "out/table.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row, dataset in zip(rows, (hues, blobs), strict=True):
        assert row["dataset"] == dataset.name and row["hardware"].startswith("cluster lab")
        expected = evaluate_model(tmp_path / "out" / row["directory"] / "seed-2", dataset.path)
        # The worker's thread count differs, which can change a few predictions.
        accuracy = float(row["seed_accuracies"].split()[1])
        assert accuracy == pytest.approx(expected["accuracy"], abs=0.2)
