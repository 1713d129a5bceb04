"""A real comparison, which is interrupted, resumed, repeated and extended."""

import csv
import json
import signal

import pytest

from pipeline.workflows.evaluate import evaluate_model
from tests.pipeline.mlflow_store import read_runs
from tests.pipeline.tuning.search_process import read_until
from tests.support import (
    QUICK_OVERRIDES,
    format_set_options,
    run_module,
    start_module,
    use_single_thread,
)

pytestmark = [pytest.mark.integration, pytest.mark.slow]

SINGLE_THREAD = {"OMP_NUM_THREADS": "1"}
OVERRIDES = QUICK_OVERRIDES | {"model.backbone": "conv4_pooled", "pretrain.epochs": 1}


def build_command(dataset, *options):
    arguments = ["--spaces", "protonet", "my_frozen.yaml", "--data", dataset.path, "--shots", 1]
    arguments += ["--trials", 2, "--out", "out", *format_set_options(OVERRIDES)]
    return ["pipeline.compare", *arguments, *options]


def read_table(directory):
    with (directory / "out/table.csv").open() as file:
        return list(csv.DictReader(file))


def get_model_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("out/*/*/*/*.safetensors")}


@pytest.fixture(scope="module")
def directory(hues, tmp_path_factory):
    directory = tmp_path_factory.mktemp("comparison")
    space = "reference: {model.head: lda, model.frozen: true}"
    (directory / "my_frozen.yaml").write_text(space)
    command = build_command(hues, "--seeds", 2)
    with start_module(*command, cwd=directory, env=SINGLE_THREAD) as process:
        read_until(process.stderr, "Seed 1 is trained")
        process.send_signal(signal.SIGINT)
        assert "again to resume" in process.communicate()[1]
    stderr = run_module(*command, cwd=directory, env=SINGLE_THREAD).stderr
    assert "is complete, with 2 trials" in stderr and stderr.count("Seed 1 is trained") == 1
    return directory


def test_every_seed_has_a_model_that_repeats_its_score(directory, hues):
    rows = read_table(directory)
    assert [(row["space"], row["trials"]) for row in rows] == [
        ("protonet", "2"),
        ("my_frozen", "1"),
    ]
    for row in rows:
        with use_single_thread():
            scores = [
                evaluate_model(directory / "out" / row["directory"] / f"seed-{seed}", hues.path)
                for seed in (1, 2)
            ]
        accuracies = [score["accuracy"] for score in scores]
        assert list(map(float, row["seed_accuracies"].split())) == pytest.approx(accuracies, 1e-5)
        assert scores[0]["shot"] == 1
        # The frozen method differs by seed only if pre-training is repeated too.
        assert accuracies[0] != accuracies[1]
    expected_difference = float(rows[1]["accuracy"]) - float(rows[0]["accuracy"])
    assert float(rows[1]["difference"]) == pytest.approx(expected_difference, abs=1e-3)


def test_mlflow_has_one_root_run_with_the_report(directory):
    client, runs = read_runs(directory)
    children = {}
    for run in runs:
        children.setdefault(run.data.tags.get("mlflow.parentRunId"), []).append(run)
    (root,) = children[None]
    assert root.info.status == "FINISHED"
    artifact_names = {file.path for file in client.list_artifacts(root.info.run_id)}
    assert artifact_names == {"report.html", "table.csv", "table.md", "table.tex"}
    cells = {run.data.params["space"]: run for run in children[root.info.run_id]}
    for row in read_table(directory):
        cell = cells[row["space"]]
        assert cell.data.metrics["test_accuracy"] == pytest.approx(float(row["accuracy"]), abs=0.01)
        (search,) = children[cell.info.run_id]
        assert len(children[search.info.run_id]) == int(row["trials"])


def test_repeating_changes_nothing_and_extending_keeps_the_models(directory, hues, blobs):
    rows, mtimes = read_table(directory), get_model_mtimes(directory)
    run_module(*build_command(hues, "--seeds", 2), cwd=directory)
    assert read_table(directory) == rows
    command = build_command(hues, "--seeds", 3, "--test-data", blobs.path)
    stdout = run_module(*command, cwd=directory, env=SINGLE_THREAD).stdout
    assert "on blobs, after training on hues" in stdout and "for 2 comparisons" in stdout
    assert mtimes.items() < get_model_mtimes(directory).items()
    extended_rows = read_table(directory)
    assert extended_rows[0]["seed_accuracies"].startswith(rows[0]["seed_accuracies"] + " ")
    with use_single_thread():
        transfer = evaluate_model(directory / "out/protonet/1-shot/seed-1", blobs.path)
    first_accuracy = float(extended_rows[2]["seed_accuracies"].split()[0])
    assert first_accuracy == pytest.approx(transfer["accuracy"], 1e-5)
    assert json.loads((directory / "out/comparison.json").read_text())["test_episodes"] == 60
