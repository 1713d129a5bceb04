import dataclasses
import io
import itertools
import warnings

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image

import data_prep
from fsl_models import HEADS
from pipeline import Classifier, UserError, load_model
from pipeline.evaluation.evaluator import classify_queries
from pipeline.evaluation.temperature_scaling import compute_probabilities
from pipeline.prediction.labeled_images import read_labeled_images
from pipeline.schemas.model_metadata import read_model_metadata
from pipeline.schemas.support_set import SupportSet
from tests.pipeline.prediction.models import SHOT_COUNTS, assert_same_probabilities, save_test_model


@pytest.mark.integration
@pytest.mark.parametrize("head", HEADS)
def test_prediction_from_files_matches_evaluation_from_shards(head, blobs, blobs_source, tmp_path):
    dataset = blobs.resized(12)
    values = {"model.head": head, "model.layers": 1, "train.precision": "fp32", "eval.way": 8}
    model = load_model(save_test_model(dataset, tmp_path / "model", values), device="cpu")
    split = dataset.split("test")
    rows = np.arange(len(split)).reshape(len(split.classes), -1)
    support_rows, query_rows = rows[:, :2], rows[:, 2:5].ravel()
    support_labels = np.arange(len(rows)).repeat(2)

    def get_paths(selected_rows):
        return [blobs_source / path for path in split.get_paths(selected_rows)]

    support = dict(zip(split.classes, map(get_paths, support_rows), strict=True))
    actual = model.with_support(support).probabilities(get_paths(query_rows))

    scores, _ = classify_queries(
        model.model, split, support_rows.ravel(), support_labels, query_rows
    )
    assert_same_probabilities(actual, compute_probabilities(scores.numpy(), 1))


@pytest.mark.integration
def test_unequal_shot_counts_are_corrected(blobs, blobs_source, tmp_path):
    values = {"model.head": "dn4", "model.layers": 1, "train.precision": "fp32"}
    model = load_model(save_test_model(blobs, tmp_path / "model", values), device="cpu")
    images = read_labeled_images(blobs_source / "test", model.metadata.preprocessing)
    indices = np.arange(len(images.labels)) % 24
    is_support, is_query = indices < np.where(images.labels < 4, 2, 12), indices >= 12
    support = SupportSet(images.classes, images.labels[is_support], images.pixels[is_support])
    corrected, uncorrected = model.with_support(support), model.with_support(support)
    uncorrected.adaptation = corrected.adaptation._replace(class_offsets=torch.zeros(8))

    def compute_recalls(classifier):
        predictions = classifier.classify_pixels(images.pixels[is_query]).argmax(1)
        return (predictions == images.labels[is_query]).reshape(8, 12).mean(1)

    assert compute_recalls(corrected)[:4].mean() > compute_recalls(uncorrected)[:4].mean() + 0.1
    assert compute_recalls(corrected).mean() > compute_recalls(uncorrected).mean()


def test_probabilities_use_the_calibration_temperature(classifier, queries):
    metadata = dataclasses.replace(classifier.metadata, calibration=None)
    uncalibrated = Classifier(classifier.model, metadata, classifier.support)
    scores = np.log(uncalibrated.probabilities(queries))
    assert abs(np.log(classifier.temperature)) > 0.1
    assert classifier.probabilities(queries) == pytest.approx(
        compute_probabilities(scores, classifier.temperature)
    )


@pytest.mark.parametrize("sizes", [[24], [24, 12]])
def test_preprocessing_reproduces_the_pixels_in_shards(sizes, tmp_path):
    rng, rotated_exif = np.random.default_rng(0), Image.Exif()
    rotated_exif[0x0112] = 6
    formats = {
        "fast_path.jpg": ("RGB", (24, 24), {}),
        "large.JPG": ("RGB", (400, 300), {"exif": rotated_exif}),
        "transparent.png": ("RGBA", (50, 30), {}),
        "cmyk.jpeg": ("CMYK", (40, 40), {}),
        "no_suffix": ("L", (30, 60), {"format": "PNG"}),
    }
    source = tmp_path / "images"
    for label, (name, (mode, size, options)) in itertools.product("ab", formats.items()):
        (source / label).mkdir(parents=True, exist_ok=True)
        image = Image.frombytes(mode, size, rng.bytes(size[0] * size[1] * len(mode)))
        image.save(source / label / name, **options)
    dataset = data_prep.prepare(source, tmp_path / "shards", size=24).resized(sizes[-1])

    images, rows = read_labeled_images(source, dataset.preprocessing), np.arange(10)

    assert images.paths == dataset.split("train").get_paths(rows)
    assert np.array_equal(images.pixels, dataset.split("train").take(rows))


def create_12_bit_pixels(rng):
    return rng.integers(0, 4096, (20, 20)).astype(np.uint16)


def create_white_on_transparent_pixels(rng):
    alpha = 255 * (rng.random((20, 20, 1)) > 0.5)
    return np.dstack([np.full((20, 20, 3), 255), alpha]).astype(np.uint8)


def create_rgb_pixels(rng):
    return rng.integers(0, 256, (20, 20, 3), np.uint8)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("create_pixels", "suffix"),
    [
        (create_12_bit_pixels, ".tif"),
        (create_white_on_transparent_pixels, ".png"),
        (create_rgb_pixels, ".heic"),
    ],
)
def test_recorded_conversion_applies_to_every_input_type(create_pixels, suffix, model, tmp_path):
    rng, arrays = np.random.default_rng(0), {}
    for label, index in itertools.product("ab", range(3)):
        (path := tmp_path / "images" / label / f"{index}{suffix}").parent.mkdir(
            parents=True, exist_ok=True
        )
        arrays[path] = create_pixels(rng)
        image = Image.fromarray(arrays[path])
        (pillow_heif.from_pillow(image) if suffix == ".heic" else image).save(path)
    dataset = data_prep.prepare(tmp_path / "images", tmp_path / "shards", size=16)
    shard_pixels = dataset.split("train").take(np.arange(6))
    assert shard_pixels.std() > 20
    metadata = dataclasses.replace(read_model_metadata(model), preprocessing=dataset.preprocessing)
    Classifier(load_model(model).model, metadata, None).save(tmp_path / "model")

    classifier = load_model(tmp_path / "model").with_support(tmp_path / "images")

    assert np.array_equal(classifier.support.pixels, shard_pixels)
    inputs = [tmp_path / "images", [path.read_bytes() for path in arrays]]
    if suffix != ".heic":  # HEIC is lossy.
        inputs += [arrays.values(), map(Image.fromarray, arrays.values())]
    for images in inputs:
        assert np.array_equal(
            classifier.probabilities(images), classifier.classify_pixels(shard_pixels)
        )


def test_all_input_types_give_the_same_probabilities(classifier, queries):
    path = queries / "test_kind_1/20.png"
    expected = classifier.probabilities(path)
    with Image.open(path) as image:
        array = np.asarray(image)
        for source in (str(path), path.read_bytes(), image, array, array[None], iter([path])):
            assert classifier.probabilities(source) == pytest.approx(expected)


def test_empty_input_gives_empty_output(classifier):
    assert classifier.predict([]) == []
    assert classifier.probabilities([]).shape == (0, 3)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"text", "image 0: it is not an image"),
        (np.zeros((8, 8, 3)), "must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), r"not uint8 \[3, 8, 8\]"),
        (io.BytesIO(), "BytesIO is not a path"),
        ("missing.jpg", "'missing.jpg' does not exist"),
        ("", "'' does not exist"),
    ],
)
def test_invalid_image_raises(classifier, image, message):
    with pytest.raises(UserError, match=message):
        classifier.predict([image])


def test_top_labels_are_sorted_and_sum_to_one(classifier, queries):
    predictions = classifier.predict(queries, top_k=99)
    assert len(predictions) == 12
    for prediction in predictions:
        probabilities = list(prediction.top.values())
        assert next(iter(prediction.top.items())) == (prediction.label, prediction.probability)
        assert probabilities == sorted(probabilities, reverse=True)
        assert sum(probabilities) == pytest.approx(1)
        assert sorted(prediction.top) == classifier.classes == list(SHOT_COUNTS)


def test_stream_consumes_an_infinite_iterator_lazily(classifier):
    counter = itertools.count()
    images = (np.zeros((16, 16, 3), np.uint8) for _ in counter)
    assert next(classifier.stream(images)).path is None
    assert next(counter) <= 4096


def test_support_can_have_more_classes_than_the_validation_split(model, blobs_source):
    classifier = load_model(model).with_support(blobs_source)
    assert classifier.probabilities(blobs_source / "val/val_kind_0").shape == (24, 27)
    assert "not measured for 27 classes" in classifier.calibration


def test_prediction_does_not_change_global_state(model, support, queries):
    torch.manual_seed(123)
    rng_state, warning_filters = torch.get_rng_state(), list(warnings.filters)
    load_model(model).with_support(support).predict(queries)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.is_grad_enabled()
    assert warnings.filters == warning_filters


def test_saved_classifier_keeps_its_support_set(model_with_support, classifier, queries):
    loaded = load_model(model_with_support, device="cpu")
    assert loaded.predict(queries) == classifier.predict(queries)


def test_prediction_without_a_support_set_raises(model, queries):
    with pytest.raises(UserError, match="with_support"):
        load_model(model).predict(queries)


def test_save_does_not_overwrite(classifier, tmp_path):
    (tmp_path / "notes.txt").write_text("existing")
    with pytest.raises(UserError, match="would be overwritten"):
        classifier.save(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "existing"


@pytest.mark.integration
def test_fixed_way_model_is_calibrated_at_its_way_and_rejects_others(blobs, blobs_source, tmp_path):
    directory = save_test_model(blobs, tmp_path / "model", {"model.head": "snail"}, calibrate=True)
    model = load_model(directory, device="cpu")
    assert {task["way"] for task in model.metadata.calibration["tasks"]} == {3}
    with pytest.raises(UserError, match="exactly 3 classes at a time, but got 8"):
        model.with_support(blobs_source / "test")
