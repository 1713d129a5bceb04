"""Unlabelled images in `predict`, `evaluate` and the Python API."""

from dataclasses import replace

import numpy as np
import pytest

from pipeline import UserError, load_model
from pipeline.data.folds import expand_labels
from pipeline.data.unlabelled_episodes import UnlabelledOptions, sample_unlabelled_episodes
from pipeline.evaluation.evaluator import evaluate_episodes
from pipeline.evaluation.unlabelled_scores import score_with_unlabelled
from pipeline.prediction import refined_support
from pipeline.schemas.options import EvalOptions
from pipeline.workflows.evaluate import evaluate_model, format_evaluation
from tests.pipeline.prediction.models import copy_test_images, run_predict, save_test_model

pytestmark = pytest.mark.integration

OPTIONS = EvalOptions(way=5, shot=1, query=5, test_episodes=30, group_duplicates=True)
CLASS_NAMES = [f"test_kind_{index}" for index in range(3)]


@pytest.fixture(scope="module")
def protonet(blobs, tmp_path_factory):
    """Untrained, with a scale that makes its probabilities informative."""
    values = {"model.head": "protonet", "model.layers": 1, "model.backbone": "conv3"}
    values |= {"model.distance": "cosine", "model.scale": 1000, "train.precision": "fp32"}
    values |= {"eval.correct_shots": True}
    return save_test_model(blobs, tmp_path_factory.mktemp("protonet") / "model", values)


def test_episodes_follow_the_protocol(blobs):
    split = blobs.split("test")
    episodes, rows = sample_unlabelled_episodes(split, OPTIONS, UnlabelledOptions(4, 2))
    labels = expand_labels(split.counts)[rows].reshape(-1, 7, 4)
    assert (labels == labels[..., :1]).all() and (labels[:, :5, 0] == episodes.classes).all()
    assert all(len(set(classes)) == 7 for classes in labels[..., 0].tolist())
    # Episodes of one partition never use an image in both roles, but partitions differ.
    assert not np.intersect1d(episodes.rows[::10], rows[::10]).size
    assert np.intersect1d(episodes.rows, rows).size
    without_distractors = sample_unlabelled_episodes(split, OPTIONS, UnlabelledOptions(4))
    np.testing.assert_array_equal(without_distractors.episodes.rows, episodes.rows)
    np.testing.assert_array_equal(without_distractors.unlabelled_rows, rows[:, :20])


def test_scores_match_the_evaluator_and_the_classifier_with_any_cache_size(protonet, blobs):
    split, classifier = blobs.split("test"), load_model(protonet, device="cpu")
    options = replace(OPTIONS, test_episodes=4)
    sample = sample_unlabelled_episodes(split, options, UnlabelledOptions(8))
    baseline, refined = score_with_unlabelled(classifier.model, split, sample, ["means"])
    expected = evaluate_episodes(classifier.model, split, sample.episodes).predictions
    np.testing.assert_array_equal(baseline.predictions, expected)
    assert (refined.predictions != expected).any()
    uncached = score_with_unlabelled(classifier.model, split, sample, ["means"], cache_bytes=1)
    np.testing.assert_array_equal(uncached[1].predictions, refined.predictions)
    for rows, unlabelled_rows, predictions in zip(
        sample.episodes.rows, sample.unlabelled_rows, refined.predictions, strict=True
    ):
        support = {str(label): [image] for label, image in enumerate(split.take(rows[:5]))}
        unlabelled, queries = (list(split.take(part)) for part in (unlabelled_rows, rows[5:]))
        actual = classifier.with_support(support).with_unlabelled(unlabelled).probabilities(queries)
        np.testing.assert_array_equal(actual.argmax(1), predictions)


def take_class_images(split, indices):
    """Return the images at `indices` of each of five classes, sorted by class."""
    offsets = np.cumsum(split.counts) - split.counts
    return list(split.take((offsets[:5, None] + indices).ravel()))


@pytest.mark.parametrize("max_probe_count", [256, 32])
def test_refined_classes_keep_the_calibrated_confidence(
    protonet, blobs, monkeypatch, max_probe_count
):
    monkeypatch.setattr(refined_support, "_MAX_PROBE_COUNT", max_probe_count)
    split = blobs.split("test")
    support = {str(label): [image] for label, image in enumerate(take_class_images(split, [0]))}
    classifier = load_model(protonet, device="cpu").with_support(support)
    refined = classifier.with_unlabelled(take_class_images(split, range(1, 13)))
    queries = take_class_images(split, range(13, 24))
    expected, actual = (c.probabilities(queries).max(1).mean() for c in (classifier, refined))
    assert actual == pytest.approx(expected, abs=0.03)
    assert refined.with_support(support).temperature == classifier.temperature

    refined.temperature = classifier.temperature
    assert abs(refined.probabilities(queries).max(1).mean() - expected) > 0.06


def test_unlabelled_images_reduce_the_correction_for_unequal_shots(protonet, blobs):
    split = blobs.split("test")
    images = take_class_images(split, range(8))
    support = {"large": images[:8], "small": images[8:9]}
    classifier = load_model(protonet, device="cpu").with_support(support)
    offsets = classifier.adaptation.class_offsets.numpy()
    refined = classifier.with_unlabelled(take_class_images(split, range(8, 16))[:16])
    assert offsets.any()
    expected_fraction = (1 / 9 - 1 / 16) / (1 / 1 - 1 / 8)
    np.testing.assert_allclose(refined.adaptation.class_offsets, expected_fraction * offsets, 1e-5)


def test_evaluate_reports_a_paired_gain(protonet, blobs):
    evaluation = evaluate_model(protonet, blobs.path, shot=1, query=5, unlabelled=10, distractors=2)
    summary = evaluation["unlabelled"]
    split, options = blobs.split("test"), replace(OPTIONS, test_episodes=evaluation["episodes"])
    sample = sample_unlabelled_episodes(split, options, UnlabelledOptions(10, 2))
    before, after = score_with_unlabelled(load_model(protonet).model, split, sample, ["means"])
    gains = after.accuracies - before.accuracies
    assert (summary["labelled_only_accuracy"], evaluation["accuracy"]) == (before.mean, after.mean)
    assert summary["gain"] == pytest.approx(gains.mean())
    assert summary["gain_ci95"] == pytest.approx(1.96 * gains.std(ddof=1) / len(gains) ** 0.5)
    assert f"{summary['gain']:+.2f} ±" in format_evaluation(evaluation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distractors": 2}, "Add --unlabelled"),
        ({"unlabelled": 5, "distractors": 4}, "only 3 classes besides"),
        ({"unlabelled": 15}, "10 labelled and 14 unlabelled images, and an episode needs 6 and 15"),
        ({"unlabelled": 5, "labelled_fraction": 1.0}, "between 0 and 1"),
    ],
)
def test_evaluate_rejects_invalid_options(protonet, blobs, options, message):
    with pytest.raises(UserError, match=message):
        evaluate_model(protonet, blobs.path, shot=1, query=5, **options)


def test_predict_refines_the_classes_and_keeps_queries_independent(
    protonet, blobs_source, tmp_path
):
    support, unlabelled, queries = (
        copy_test_images(blobs_source, tmp_path / name, dict.fromkeys(CLASS_NAMES, indices))
        for name, indices in (("support", [0]), ("pool", range(1, 9)), ("queries", range(9, 13)))
    )
    options = {"support": str(support), "unlabelled": str(unlabelled), "top_k": 3}
    lines = run_predict(protonet, queries, **options).splitlines()
    assert lines != run_predict(protonet, queries, support=str(support), top_k=3).splitlines()
    alone = run_predict(protonet, lines[1].partition(",")[0], **options).splitlines()
    assert [line[:-3] for line in alone] == [line[:-3] for line in lines[:4]]

    (unlabelled / "broken.png").write_text("not an image")
    with pytest.raises(UserError, match=r"broken\.png.*--skip-unreadable"):
        run_predict(protonet, queries, **options)
    assert run_predict(protonet, queries, skip_unreadable=True, **options).splitlines() == lines

    classifier = load_model(protonet, device="cpu").with_support(support)
    refined = classifier.with_unlabelled(unlabelled / CLASS_NAMES[0])
    refined.save(tmp_path / "refined")
    assert load_model(tmp_path / "refined").predict(queries) == refined.predict(queries)
    with pytest.raises(UserError, match="no stored support images"):
        refined.with_unlabelled(queries)
    with pytest.raises(UserError, match="no unlabelled image"):
        classifier.with_unlabelled([])
