"""`--reject-unknown` in each interface, and `evaluate` with unknown classes and `--errors`."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from data_prep.errors import DataError
from pipeline import UserError, load_model
from pipeline.models import rejection
from pipeline.prediction import adaptation_cache
from pipeline.prediction.labeled_images import read_labeled_images
from pipeline.workflows.evaluate import evaluate_model, format_evaluation
from pipeline.workflows.export import export_model
from tests.pipeline.prediction.models import copy_test_images, run_predict, save_test_model

KNOWN_CLASSES = ["test_kind_0", "test_kind_1", "test_kind_2"]
UNKNOWN_CLASSES = ["test_kind_5", "test_kind_6"]


@pytest.fixture(scope="module")
def saved_model(model, blobs_source, tmp_path_factory):
    directory = tmp_path_factory.mktemp("rejection")
    support = copy_test_images(
        blobs_source, directory / "support", dict.fromkeys(KNOWN_CLASSES, range(12))
    )
    load_model(model, device="cpu", precision="fp32").with_support(support).save(directory / "best")
    return directory / "best"


@pytest.fixture(scope="module")
def mixed_images(blobs_source, tmp_path_factory):
    """12 new images of each known class, 12 of an unknown class in red, and 12 of a similar one."""
    indices = dict.fromkeys(KNOWN_CLASSES + UNKNOWN_CLASSES, range(12, 24))
    directory = copy_test_images(blobs_source, tmp_path_factory.mktemp("mixed"), indices)
    for path in directory.glob("test_kind_5/*"):
        Image.fromarray(np.asarray(Image.open(path)) * np.uint8([1, 0, 0])).save(path)
    return directory


@pytest.fixture(scope="module")
def expected_labels(saved_model, mixed_images):
    predictions = load_model(saved_model, device="cpu").predict(mixed_images, reject_unknown=True)
    return [prediction.label for prediction in predictions]


@pytest.mark.parametrize("copy_count", [1, 3])
def test_threshold_rejects_five_percent_of_new_known_images(copy_count):
    generator, rates = torch.Generator().manual_seed(0), []
    for _ in range(40):
        centers = torch.randn(6, 1, 64, generator=generator)
        descriptors = F.normalize(centers + torch.randn(6, 110, 64, generator=generator), dim=2)
        support = descriptors[:, :10].flatten(0, 1).repeat(copy_count, 1)
        groups = torch.arange(60).repeat(copy_count)
        rule = rejection.RejectionRule(
            rejection.compute_class_means(support, groups // 10),
            rejection.fit_leave_one_out_threshold(support, groups // 10, groups),
        )
        rates.append(rule.find_unknown(descriptors[:, 10:].flatten(0, 1)).float().mean())
    assert 0.03 < np.mean(rates) < 0.06


def test_dissimilar_images_are_rejected_and_known_ones_are_kept(expected_labels):
    is_rejected = np.array(expected_labels) == ""
    assert is_rejected[:36].mean() < 0.2
    assert is_rejected[36:48].all()


def test_command_output_has_empty_labels_only_on_request(
    saved_model, mixed_images, expected_labels, monkeypatch, tmp_path
):
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path))
    monkeypatch.setattr(adaptation_cache, "MIN_SECONDS_TO_CACHE", 0)
    options = {"device": "cpu", "reject_unknown": True}
    output = run_predict(saved_model, mixed_images, as_json=True, **options)
    assert [entry["label"] for entry in json.loads(output)] == expected_labels

    # This run reads the rule from the adaptation cache.
    output = run_predict(saved_model, mixed_images, top_k=2, **options)
    labels = [row["label"] for row in csv.DictReader(io.StringIO(output))]
    assert labels.count("") == expected_labels.count("")
    assert len(labels) == 2 * len(expected_labels) - labels.count("")
    assert ",," not in run_predict(saved_model, mixed_images, device="cpu")


@pytest.mark.integration
def test_served_model_rejects_the_same_images(saved_model, mixed_images, expected_labels, tmp_path):
    import mlflow.pyfunc
    import pandas as pd

    export_model(saved_model, tmp_path / "served", "mlflow")
    served = mlflow.pyfunc.load_model(str(tmp_path / "served"))
    rows = pd.DataFrame({"image": [path.read_bytes() for path in sorted(mixed_images.glob("*/*"))]})
    assert list(served.predict(rows, {"reject_unknown": True})["label"]) == expected_labels
    assert all(served.predict(rows)["label"])


@pytest.mark.slow
def test_onnx_file_rejects_the_same_images(saved_model, mixed_images, tmp_path):
    import onnxruntime

    export_model(saved_model, tmp_path / "model.onnx", "onnx", reject_unknown=True)
    classifier = load_model(saved_model, device="cpu", precision="fp32")
    pixels = read_labeled_images(mixed_images, classifier.metadata.preprocessing).pixels
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (is_unknown,) = session.run(["is_unknown"], {"pixels": pixels})
    predictions = classifier.predict(mixed_images, reject_unknown=True)
    assert is_unknown.tolist() == [not prediction.label for prediction in predictions]


def test_stored_threshold_replaces_the_leave_one_out_one(saved_model, mixed_images, tmp_path):
    classifier = load_model(saved_model, device="cpu")
    support = classifier.support._replace(rejection_threshold=1.5)
    classifier.with_support(support).save(tmp_path / "best")
    predictions = load_model(tmp_path / "best").predict(mixed_images, reject_unknown=True)
    assert {prediction.label for prediction in predictions} == {""}


def test_rejection_without_a_rule_raises(model, blobs, blobs_source, support, queries, tmp_path):
    one_shot = copy_test_images(blobs_source, tmp_path / "one", dict.fromkeys(KNOWN_CLASSES, (0,)))
    with pytest.raises(UserError, match="no class has two different ones"):
        run_predict(model, queries, support=one_shot, reject_unknown=True)
    maml = save_test_model(blobs, tmp_path / "maml", {"model.head": "maml", "model.layers": 1})
    with pytest.raises(UserError, match="head=maml adapts its backbone"):
        load_model(maml).with_support(support).predict(queries, reject_unknown=True)


def test_evaluate_scores_unknown_classes_and_lists_errors(
    saved_model, mixed_images, expected_labels, tmp_path
):
    data = shutil.copytree(mixed_images, tmp_path / "data")
    (data / "test_kind_6").rename(data / "z;=1+1")
    original = data / f"test_kind_0/{12 + expected_labels.index('test_kind_0')}.png"
    original.rename(mislabeled := data / "test_kind_1/moved.png")

    evaluation = evaluate_model(saved_model, str(data), errors=tmp_path / "e.csv", device="cpu")

    rejected_count = expected_labels[36:48].count("")
    assert evaluation["images"] == 36
    assert evaluation["rejection"]["known"]["rejected"] == expected_labels[:36].count("")
    counts = evaluation["rejection"]["unknown"]["test_kind_5"]
    assert counts == {"rejected": rejected_count, "images": 12}
    assert f"{rejected_count} of 12   test_kind_5 (unknown)" in format_evaluation(evaluation)
    rows = list(csv.DictReader(io.StringIO((tmp_path / "e.csv").read_text())))
    known_error_count = sum(c["images"] - c["right"] for c in evaluation["by_class"].values())
    assert len(rows) == known_error_count + sum(map(bool, expected_labels[36:]))
    (row,) = (row for row in rows if Path(row["path"]) == mislabeled)
    assert (row["label"], row["predicted"]) == ("test_kind_1", "test_kind_0")
    assert {row["label"] for row in rows} <= {*KNOWN_CLASSES, "test_kind_5", "z;'=1+1"}


def test_evaluate_accepts_only_unknown_classes(saved_model, blobs_source, tmp_path):
    data = copy_test_images(blobs_source, tmp_path, dict.fromkeys(UNKNOWN_CLASSES, range(4)))
    evaluation = evaluate_model(saved_model, str(data), device="cpu")
    assert "accuracy" not in evaluation
    assert "of 4    test_kind_5 (unknown)" in format_evaluation(evaluation)


def test_errors_file_replaces_only_an_earlier_one(saved_model, model, blobs, queries, tmp_path):
    for _ in range(2):
        evaluate_model(saved_model, str(queries), errors=tmp_path / "errors.csv", device="cpu")
    (tmp_path / "labels.csv").write_text("path,label\n")
    with pytest.raises(UserError, match="is not a list of errors"):
        evaluate_model(saved_model, str(queries), errors=tmp_path / "labels.csv")
    with pytest.raises(UserError, match="--errors needs a model with a stored support set"):
        evaluate_model(model, str(blobs.path), errors=tmp_path / "errors.csv")


def test_ambiguous_support_suggests_no_option_that_predict_lacks(model, support, queries, tmp_path):
    directory = tmp_path / "support"
    for index, name in enumerate(KNOWN_CLASSES, 1):
        shutil.copytree(support / name, directory / f"batch_{index}")
    with pytest.raises(DataError, match="pass that file") as error:
        run_predict(model, queries, support=directory)
    assert "--" not in str(error.value)

    rows = [f"{path.relative_to(directory)},{path.parent.name}" for path in directory.glob("*/*")]
    (directory / "labels.csv").write_text("\n".join(["path,label", *rows]))
    assert ",batch_" in run_predict(model, queries, support=directory / "labels.csv")
