"""On labels that are unrelated to the pixels, the reported score must be near chance."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import data_prep
from pipeline.core.errors import UserError
from pipeline.planning.validation import validate_closed_set
from pipeline.schemas.config import Config
from pipeline.schemas.result import get_metric_value
from pipeline.training.protocols import closed_set, create_protocol, create_trainer
from tests.support import CPU, create_job

pytestmark = pytest.mark.integration


def load_random_images(directory, original_counts, copy_count=1):
    """Load random images, each written `copy_count` times at different brightness."""
    rng = np.random.default_rng(0)
    for label, original_count in enumerate(original_counts):
        (class_directory := directory / "images" / f"class_{label}").mkdir(parents=True)
        for index in range(original_count):
            image = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((32, 32))
            for copy_index in range(copy_count):
                pixels = (np.asarray(image) * (1 - 0.02 * copy_index)).astype(np.uint8)
                path = class_directory / f"{index}_jpg.rf.{copy_index:032x}.png"
                Image.fromarray(pixels).save(path)
    return data_prep.load(directory / "images")


def score_untrained_model(dataset, directory, stored_values=None):
    """Return the trial's score and the test summary. `stored_values` replace resolved values."""
    directory.mkdir(exist_ok=True)
    job = create_job(
        dataset, directory, {"train.episodes": 0, "model.head": "matching"}, "protonet"
    )
    job = replace(job, config=job.config.with_values(stored_values or {}))
    *_, record = create_trainer(job, CPU).iter_validations()
    return record.score, create_protocol(job).score_test(dataset.split("test"), CPU).summarize()


def test_closed_set_with_copies_scores_near_chance(tmp_path):
    dataset = load_random_images(tmp_path, [12] * 5, copy_count=3)
    trial_score, summary = score_untrained_model(dataset, tmp_path / "new")
    assert (summary["images"], summary["groups"]) == (90, 30)
    assert summary["interval"][0] < 20 < summary["interval"][1]
    assert trial_score < 40
    # A run that was stored without the key keeps its folds, in which the copies leak.
    _, summary = score_untrained_model(dataset, tmp_path / "old", {"eval.group_duplicates": None})
    assert summary["accuracy"] > 50


def test_held_out_classes_with_copies_score_near_chance(tmp_path):
    dataset = load_random_images(tmp_path, [7] * 30, copy_count=3)
    trial_score, summary = score_untrained_model(dataset, tmp_path / "grouped")
    assert max(trial_score, summary["accuracy"]) < 30
    _, summary = score_untrained_model(dataset, tmp_path / "off", {"eval.group_duplicates": False})
    assert summary["accuracy"] > 40


@pytest.mark.parametrize(
    ("stored_values", "expected_score"),
    # A run that was stored without the key keeps comparing its trials by plain accuracy.
    [({}, 100 / 3), ({"eval.metric": None}, 95)],
)
def test_predicting_the_largest_class_scores_chance(
    tmp_path, monkeypatch, stored_values, expected_score
):
    def predict_first_class(embedded_split, support_rows, query_rows):
        return np.tile(np.float32([0, -9, -9]), (len(query_rows), 1))

    monkeypatch.setattr(closed_set.EmbeddedSplit, "classify_rows", predict_first_class)
    dataset = load_random_images(tmp_path, [152, 4, 4])
    trial_score, summary = score_untrained_model(dataset, tmp_path, stored_values)
    assert (trial_score, get_metric_value(summary)) == pytest.approx((expected_score,) * 2)
    assert (summary["accuracy"], summary["balanced_accuracy"]) == pytest.approx((95, 100 / 3))


def test_closed_set_training_episodes_contain_no_copies(tmp_path):
    dataset = load_random_images(tmp_path, [8] * 3, copy_count=3)
    protocol, groups = create_protocol(create_job(dataset, tmp_path)), dataset.split("train").groups
    for step in range(5):
        rows = protocol.sample_episode(0, step).rows
        assert len(set(groups[rows])) == len(rows)


def test_copies_do_not_count_toward_the_minimum_class_size(tmp_path):
    dataset = load_random_images(tmp_path, [4, 2, 4], copy_count=3)
    with pytest.raises(UserError, match=r"near-duplicates counted once.*class_1 \(2\)"):
        validate_closed_set(Config(), dataset)
