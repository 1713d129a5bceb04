"""`pipeline.train` on raw images with pre-training, and `pipeline.evaluate` on its model."""

import json
import shutil

import pytest

from pipeline.core.errors import UserError
from pipeline.workflows.evaluate import evaluate_model
from tests.pipeline.mlflow_store import read_runs
from tests.support import (
    LEARNING_OVERRIDES,
    MIN_TRAINING_GAIN,
    compute_untrained_test_accuracy,
    format_set_options,
    run_module,
)

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def train_command(hues_source):
    values = LEARNING_OVERRIDES | {"pretrain.epochs": 2, "model.layers": 2}
    arguments = ["--space", "lmpnet", "--data", hues_source, "--out", "out"]
    return ["pipeline.train", *arguments, *format_set_options(values)]


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("train")


@pytest.fixture(scope="module", autouse=True)
def quiet_training(train_command, working_directory):
    """The finished process of the training that all tests share."""
    return run_module(*train_command, "--quiet", cwd=working_directory)


@pytest.fixture
def model_directory(working_directory):
    return working_directory / "out/best"


@pytest.fixture
def best_entry(working_directory):
    return json.loads((working_directory / "out/result.json").read_text())["best"]


def evaluate_on_cpu(model_directory, data, **options):
    options = {"split": "test", "episodes": None, "device": "cpu"} | options
    return evaluate_model(model_directory, data=str(data), **options)


def test_the_trained_model_outperforms_the_untrained_one(best_entry, hues):
    untrained_accuracy = compute_untrained_test_accuracy(best_entry["config"], hues)
    assert best_entry["test"]["accuracy"] > untrained_accuracy + MIN_TRAINING_GAIN
    assert best_entry["test"]["ci95"] > 0


def test_quiet_prints_the_result_and_no_progress(quiet_training, best_entry):
    assert quiet_training.stderr == ""
    assert f"{best_entry['test']['accuracy']:.2f}%" in quiet_training.stdout


def test_repeating_the_command_keeps_a_single_mlflow_run(train_command, working_directory):
    assert "is complete" in run_module(*train_command, cwd=working_directory).stderr
    client, (run,) = read_runs(working_directory)
    assert run.info.status == "FINISHED"
    assert run.data.params["model.layers"] == "2"
    expected_metrics = {"test_accuracy", "layer_weight/block3", "prototype_diversity/block4"}
    assert expected_metrics <= run.data.metrics.keys()
    assert len(client.get_metric_history(run.info.run_id, "val_accuracy")) == 5
    assert len(client.list_artifacts(run.info.run_id, "best")) == 2


def test_a_changed_key_is_rejected_with_both_values(train_command, working_directory):
    result_file = working_directory / "out/result.json"
    original_content = result_file.read_bytes()
    process = run_module(*train_command, "--set", "train.lr=0.5", cwd=working_directory, status=2)
    assert "train.lr was 0.004, now 0.5" in process.stderr
    assert result_file.read_bytes() == original_content


def test_evaluate_reproduces_the_stored_test_score(working_directory, best_entry, hues_source):
    arguments = ["out/best", "--data", hues_source, "--json"]
    stdout = run_module("pipeline.evaluate", *arguments, cwd=working_directory).stdout
    assert best_entry["test"].items() <= json.loads(stdout).items()


def test_evaluate_applies_way_shot_and_seed(model_directory, hues):
    first_score, second_score = (
        evaluate_on_cpu(model_directory, hues.path, way=3, shot=1, seed=seed) for seed in (1, 2)
    )
    assert (first_score["way"], first_score["shot"], first_score["query"]) == (3, 1, 15)
    assert first_score["accuracy"] != second_score["accuracy"]


def test_evaluate_warns_about_training_classes(model_directory, hues, caplog):
    score = evaluate_on_cpu(model_directory, hues.path, split="train")
    assert score["classes_seen_in_training"] == 12
    assert "few-shot score" in caplog.text and "train_kind_0" in caplog.text


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("model.safetensors", "truncated", "model.safetensors cannot be read"),
        ("model.json", "{", "model.json is corrupt"),
        ("model.json", '{"format_version": 99}', "format version 99"),
    ],
)
def test_evaluate_names_an_unreadable_model_file(
    model_directory, hues, tmp_path, file_name, content, message
):
    corrupt_directory = shutil.copytree(model_directory, tmp_path / "model")
    (corrupt_directory / file_name).write_text(content)
    with pytest.raises(UserError, match=message):
        evaluate_on_cpu(corrupt_directory, hues.path)


def test_evaluate_suggests_best_when_given_a_run_directory(model_directory, hues):
    with pytest.raises(UserError, match=r"Pass .*out/best"):
        evaluate_on_cpu(model_directory.parent, hues.path)


def test_evaluate_converts_grayscale_data_for_a_color_model(model_directory):
    assert evaluate_on_cpu(model_directory, "glyphs", episodes=2)["dataset"] == "glyphs"


def test_evaluate_suggests_the_largest_possible_way(model_directory, hues):
    with pytest.raises(UserError, match="--way 8"):
        evaluate_on_cpu(model_directory, hues.path, way=20)
