"""Models that store an adapted state instead of support images."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from fsl_models import HEADS
from pipeline import UserError, load_model
from pipeline.prediction import adaptation_cache
from pipeline.prediction.adaptation import Adaptation
from pipeline.prediction.adapted_state import write_model_without_images
from pipeline.workflows.evaluate import evaluate_model
from pipeline.workflows.explain import explain_images
from tests.pipeline.prediction.models import (
    assert_no_support_image,
    assert_same_probabilities,
    run_predict,
    save_test_model,
)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_copy_has_the_state_and_no_image(model_without_images, model_with_support, classifier):
    expected_names = {"model.json", "model.safetensors", "adapted_state.safetensors"}
    assert read_files(model_without_images).keys() == expected_names
    assert_no_support_image(model_without_images, classifier.support)
    with pytest.raises(AssertionError):
        assert_no_support_image(model_with_support, classifier.support)


def test_copy_omits_other_files_in_the_directory(model, queries, tmp_path):
    source = shutil.copytree(model, tmp_path / "source")
    shutil.copy(queries / "test_kind_0/20.png", source)
    write_model_without_images(source, tmp_path / "copy")
    assert read_files(tmp_path / "copy") == read_files(model)


def test_copying_is_deterministic_and_idempotent(
    model_with_support, model_without_images, tmp_path
):
    write_model_without_images(model_with_support, tmp_path / "repeated")
    write_model_without_images(model_without_images, tmp_path / "copied")
    load_model(model_without_images).save(tmp_path / "saved")
    for name in ("repeated", "copied", "saved"):
        assert read_files(tmp_path / name) == read_files(model_without_images)


def test_second_copy_reuses_the_cached_state(model_with_support, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(adaptation_cache, "MIN_SECONDS_TO_CACHE", 0)
    write_model_without_images(model_with_support, tmp_path / "first")
    monkeypatch.delattr("pipeline.prediction.classifier.compute_adaptation")
    write_model_without_images(model_with_support, tmp_path / "second")
    assert read_files(tmp_path / "second") == read_files(tmp_path / "first")


@pytest.mark.integration
@pytest.mark.parametrize("head", HEADS)
def test_every_method_predicts_from_its_state_in_either_precision(
    head, blobs, support, queries, tmp_path
):
    model = save_test_model(blobs, tmp_path / "model", {"model.head": head, "model.layers": 1})
    classifiers = {
        precision: load_model(model, device="cpu", precision=precision).with_support(support)
        for precision in ("fp32", "bf16")
    }
    for precision, other_precision in (("fp32", "bf16"), ("bf16", "fp32")):
        original, directory = classifiers[precision], tmp_path / precision
        original.without_images().save(directory)
        assert_no_support_image(directory, original.support)
        expected = original.probabilities(queries)

        loaded = load_model(directory, device="cpu", precision=precision)
        assert (loaded.classes, loaded.calibration) == (original.classes, original.calibration)
        assert_same_probabilities(loaded.probabilities(queries), expected)

        converted = load_model(directory, device="cpu", precision=other_precision)
        expected_dtypes = [tensor.dtype for tensor in classifiers[other_precision].adaptation.state]
        assert [tensor.dtype for tensor in converted.adaptation.state] == expected_dtypes
        assert np.abs(converted.probabilities(queries) - expected).mean() < 0.05


def test_predict_and_evaluate_match_the_model_with_images(
    model_without_images, model_with_support, support, queries, tmp_path
):
    assert run_predict(model_without_images, queries) == run_predict(model_with_support, queries)
    data = shutil.copytree(queries, tmp_path / "data")
    shutil.copytree(support, data, dirs_exist_ok=True)
    evaluation = evaluate_model(model_without_images, str(data))
    assert evaluation == evaluate_model(model_with_support, str(data))
    assert evaluation["left_out"] == 11


def test_new_support_replaces_the_stored_state(model_without_images, model, queries, support):
    output = run_predict(model_without_images, support, support=queries)
    assert output == run_predict(model, support, support=queries)


def test_explain_without_images_points_to_the_run(model_without_images, queries, tmp_path):
    with pytest.raises(UserError, match="best/ directory of its run"):
        explain_images(model_without_images, [queries], tmp_path)


@pytest.mark.parametrize("dimensions", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["NCHW", "NHWC"])
def test_state_that_contains_images_is_never_written(
    dimensions, model_with_support, tmp_path, monkeypatch, caplog
):
    def adapt_to_pixels(embedder, support):
        images = embedder.to_model_input(support.pixels).permute(dimensions).bfloat16()
        return Adaptation([images], torch.zeros(3))

    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("pipeline.prediction.classifier.compute_adaptation", adapt_to_pixels)
    with pytest.raises(UserError, match="contains the support images"):
        load_model(model_with_support).without_images()
    write_model_without_images(model_with_support, tmp_path / "copy")
    assert read_files(tmp_path / "copy").keys() == {"model.json", "model.safetensors"}
    assert "needs --support" in caplog.text


def test_corrupt_or_newer_file_raises(model_without_images, tmp_path):
    directory = shutil.copytree(model_without_images, tmp_path / "model")
    path = directory / "adapted_state.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"adapted_state\.safetensors cannot be read"):
        load_model(directory)
    header = json.dumps({"format_version": 99})
    safetensors.torch.save_file({"state.0": torch.zeros(1)}, path, {"header": header})
    with pytest.raises(UserError, match="format version 99"):
        load_model(directory)
