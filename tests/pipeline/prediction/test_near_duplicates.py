"""Burst shots in a support set, and in the images that `evaluate` scores."""

import numpy as np
import pytest
from PIL import Image

from pipeline import load_model
from pipeline.workflows.evaluate import evaluate_model
from tests.data_prep.helpers import write_file
from tests.data_prep.photos import make_photo, write_photos


@pytest.fixture
def photos(tmp_path):
    write_photos(tmp_path / "photos", count=4)
    return tmp_path / "photos"


def copy_with_noise(source, target):
    """Write a copy of each image that differs in the lowest bit of its pixels."""
    for path in list(source.glob("*/*.png")):
        pixels = np.asarray(Image.open(path)) ^ 1
        write_file(target / path.parent.name / f"{path.stem}b.png", pixels)


def test_burst_shots_do_not_raise_the_rejection_threshold(model, photos):
    classifier = load_model(model, device="cpu", precision="fp32")
    expected = classifier.with_support(photos).get_rejection_rule().threshold
    copy_with_noise(photos, photos)
    actual = classifier.with_support(photos).get_rejection_rule().threshold
    assert 1 - actual == pytest.approx(1 - expected, rel=0.15)


def test_evaluate_excludes_near_duplicates_of_the_support_set(model, photos, tmp_path):
    load_model(model, device="cpu").with_support(photos).save(tmp_path / "saved")
    copy_with_noise(photos, tmp_path / "test")
    for label in "ab":
        write_file(tmp_path / "test" / label / "new.png", np.array(make_photo(f"new {label}")))
    evaluation = evaluate_model(tmp_path / "saved", tmp_path / "test")
    assert (evaluation["left_out"], evaluation["images"]) == (8, 2)
