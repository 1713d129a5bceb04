import json
import shutil

import pytest

import data_prep
from pipeline.data.folds import expand_labels, make_selection_folds
from pipeline.models.factory import create_model
from pipeline.prediction.classifier import Classifier
from pipeline.schemas.model_metadata import ModelMetadata
from pipeline.schemas.support_set import load_stored_support
from pipeline.schemas.validation_record import MAX_RESOURCE
from pipeline.training.protocols import create_protocol, create_trainer
from tests.support import (
    CPU,
    LEARNING_OVERRIDES,
    MIN_TRAINING_GAIN,
    compute_untrained_test_accuracy,
    create_job,
    format_set_options,
    run_module,
    write_image_collection,
)


@pytest.mark.integration
def test_a_model_that_memorizes_noise_scores_at_chance(tmp_path):
    dataset = data_prep.load(write_image_collection(tmp_path / "noise", [16] * 4, contrast=0))
    values = {"train.episodes": 60, "train.augment": "none", "train.lr": 0.01, "eval.folds": 2}
    job = create_job(dataset, tmp_path, values | {"model.width": 16}, "protonet")
    *_, last_record = create_trainer(job, CPU).iter_validations()
    assert last_record.metrics["train_loss"] < 0.2

    protocol = create_protocol(job)
    assert protocol.score_validation(CPU).mean == pytest.approx(last_record.score)
    summary = protocol.score_test(dataset.split("test"), CPU).summarize()
    assert summary["images"] == 32
    assert abs(summary["accuracy"] - 25) < summary["ci95"]


def test_episodes_contain_only_the_folds_training_rows_with_consistent_labels(tmp_path):
    dataset = data_prep.load(write_image_collection(tmp_path / "unbalanced", [3, 5, 8, 20, 6]))
    protocol = create_protocol(create_job(dataset, tmp_path))
    class_counts = dataset.split("train").counts
    row_classes = expand_labels(class_counts)
    for fold_index, fold in enumerate(make_selection_folds(class_counts, fold_count=4, seed=0)):
        for step in range(10):
            rows, support_labels, query_labels, way = protocol.sample_episode(fold_index, step)
            assert len(set(rows)) == len(rows) and set(rows) <= set(fold.train_rows)
            assert set(support_labels) == set(query_labels) == set(range(way))
            class_label_pairs = zip(
                row_classes[rows], [*support_labels, *query_labels], strict=True
            )
            assert len(set(class_label_pairs)) == way


def test_three_images_per_class_are_validated_without_training(tmp_path):
    dataset = data_prep.load(write_image_collection(tmp_path / "photos", [3, 3]))
    (record,) = create_trainer(create_job(dataset, tmp_path), CPU).iter_validations()
    assert (record.episode, record.resource_step) == (0, MAX_RESOURCE)


@pytest.mark.integration
def test_the_train_command_learns_and_stores_every_image_as_support(hues_source, tmp_path):
    source, class_sizes = tmp_path / "photos", [22, 21, 20, 22, 23]
    for label, image_count in enumerate(class_sizes):
        (class_directory := source / f"class_{label}").mkdir(parents=True)
        for index in range(image_count):
            shutil.copy(hues_source / f"train/train_kind_{2 * label}/{index}.png", class_directory)
    arguments = ["--space", "lmpnet", "--data", source, "--out", "out"]
    arguments += format_set_options(LEARNING_OVERRIDES)
    assert "closed set" in run_module("pipeline.train", *arguments, cwd=tmp_path).stderr

    result = json.loads((tmp_path / "out/result.json").read_text())
    test_score = result["best"]["test"]
    assert (result["protocol"], test_score["way"], test_score["images"]) == ("closed set", 5, 53)
    assert load_stored_support(tmp_path / "out/best").shot_counts.tolist() == class_sizes

    config_values = result["best"]["config"]
    dataset = data_prep.load(source).resized(config_values["data.size"])
    untrained_accuracy = compute_untrained_test_accuracy(config_values, dataset)
    assert test_score["accuracy"] > untrained_accuracy + MIN_TRAINING_GAIN


def test_folds_and_saved_model_correct_the_bias_toward_large_classes(tmp_path):
    source = write_image_collection(tmp_path / "photos", [24, 24, 6, 6], contrast=6)
    dataset = data_prep.load(source).resized(16)
    values = {"model.layers": 1, "train.episodes": 0, "eval.selection": "nested", "eval.folds": 3}
    small_class_counts, offsets = [], []
    for overrides in ({"eval.correct_shots": "false"}, {}):
        job = create_job(dataset, tmp_path / str(len(offsets)), values | overrides, "dn4")
        protocol = create_protocol(job)
        score = protocol.score_nested_folds(CPU).outer_score
        small_class_counts.append((score.log_probabilities.argmax(1) >= 2).sum())
        metadata = ModelMetadata(job.config, 3, dataset.preprocessing, {}, [])
        classifier = Classifier(create_model(job.config, 3, CPU).eval(), metadata, None)
        offsets.append(classifier.with_support(source).adaptation.class_offsets)
    assert small_class_counts[0] + 4 < small_class_counts[1]
    assert not offsets[0].any()
    assert offsets[1][:2].min() > offsets[1][2:].max()
