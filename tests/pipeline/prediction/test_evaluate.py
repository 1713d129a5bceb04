import dataclasses
import itertools
import re
import shutil

import numpy as np
import pytest

from data_prep.catalog.benchmarks import BENCHMARKS
from data_prep.images.preprocessing import make_preprocessing_record, preprocess_image
from pipeline import UserError, load_model
from pipeline.evaluation.scores import score_split
from pipeline.models.factory import copy_state_dict, create_model
from pipeline.models.serialization import save_model
from pipeline.prediction.channel_conversion import convert_split_channels
from pipeline.schemas.model_metadata import read_model_metadata
from pipeline.workflows.evaluate import evaluate_model, format_evaluation
from tests.pipeline.prediction.models import save_timm_model
from tests.support import CPU


def test_support_images_are_excluded_from_the_score(
    model_with_support, classifier, queries, support, tmp_path
):
    data = shutil.copytree(queries, tmp_path / "data")
    shutil.copytree(support, data, dirs_exist_ok=True)

    evaluation = evaluate_model(model_with_support, str(data), device="cpu")

    is_correct = [f"/{p.label}/" in p.path for p in classifier.predict(queries)]
    assert (evaluation["images"], evaluation["left_out"]) == (12, 11)
    assert evaluation["accuracy"] == pytest.approx(100 * np.mean(is_correct))
    assert 10 < evaluation["ci95"] < 35
    assert evaluation["by_class"]["test_kind_2"] == {"right": sum(is_correct[8:]), "images": 4}
    assert re.search(rf"{sum(is_correct[8:])} of 4 +test_kind_2", format_evaluation(evaluation))


def test_headline_is_balanced_and_copies_count_once(model_with_support, queries, tmp_path):
    data = shutil.copytree(queries, tmp_path / "data")
    for path, index in itertools.product(sorted(data.glob("test_kind_2/*")), range(9)):
        shutil.copy(path, path.with_stem(f"{path.stem}-copy{index}"))

    expected, actual = (evaluate_model(model_with_support, str(d)) for d in (queries, data))

    assert (actual["images"], actual["groups"]) == (48, 12)
    assert actual["accuracy"] != pytest.approx(expected["accuracy"])
    assert actual["balanced_accuracy"] == pytest.approx(expected["accuracy"])
    assert actual["interval"] == pytest.approx(expected["interval"])
    assert f"{expected['accuracy']:.2f}% balanced accuracy" in format_evaluation(actual)


def test_invalid_input_for_a_stored_support_set_raises(model_with_support, support, blobs):
    for data, options, message in [
        (support, {}, "is in the model's support set"),
        (blobs.path, {}, "not a directory of image files"),
        (support, {"shot": 1}, "Remove --shot"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate_model(model_with_support, str(data), **options)


@pytest.mark.integration
def test_contaminated_score_is_marked(blobs, support, queries, tmp_path, monkeypatch):
    model = save_timm_model(blobs, tmp_path / "model", "test_resnet")
    load_model(model).with_support(support).save(tmp_path / "with_support")
    assert evaluate_model(model, str(blobs.path), episodes=2)["contaminated"] is None

    monkeypatch.setitem(BENCHMARKS, "blobs", BENCHMARKS["miniimagenet"])
    for evaluation in (
        evaluate_model(model, str(blobs.path), episodes=2),
        evaluate_model(tmp_path / "with_support", str(queries)),
    ):
        assert evaluation["contaminated"].startswith("Contaminated")
        assert evaluation["contaminated"] in format_evaluation(evaluation)


def test_channel_conversion_matches_predict(blobs):
    color, rows = blobs.split("test"), np.array([0, 77, 191])
    gray = convert_split_channels(color, 1)
    for source, converted, mode in (
        (color, gray, "L"),
        (gray, convert_split_channels(gray, 3), "RGB"),
    ):
        preprocessing = make_preprocessing_record(mode, 16)
        expected = [preprocess_image(pixels, preprocessing) for pixels in source.take(rows)]
        assert np.array_equal(converted.take(rows), expected)
        assert converted.digest != source.digest


def test_grayscale_model_is_scored_on_color_data(model, blobs, tmp_path):
    metadata = dataclasses.replace(
        read_model_metadata(model), channels=1, preprocessing=make_preprocessing_record("L", 16)
    )
    network = create_model(metadata.config, 1, CPU)
    save_model(tmp_path / "gray", copy_state_dict(network), metadata)

    evaluation = evaluate_model(tmp_path / "gray", str(blobs.path), episodes=9, device="cpu")

    gray_split = convert_split_channels(blobs.split("test"), 1)
    assert evaluation["accuracy"] == score_split(network, gray_split, metadata.config.eval, 9).mean
