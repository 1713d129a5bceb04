from itertools import islice

import pytest
import torch

import data_prep
from pipeline.core.errors import DivergedError
from pipeline.training.protocols import create_trainer
from tests.support import (
    CPU,
    LEARNING_OVERRIDES,
    MIN_TRAINING_GAIN,
    UNTRAINED_OVERRIDES,
    create_job,
)


def train_to_completion(job):
    """Return the trainer and its validation records."""
    trainer = create_trainer(job, CPU)
    return trainer, list(trainer.iter_validations())


@pytest.mark.integration
@pytest.mark.parametrize("space", ["lmpnet", "layerwise", "protonet"])
def test_training_validates_five_times_and_outperforms_the_untrained_model(space, hues, tmp_path):
    _, records = train_to_completion(create_job(hues, tmp_path, LEARNING_OVERRIDES, space))
    untrained_job = create_job(hues, tmp_path / "untrained", UNTRAINED_OVERRIDES, space)
    _, untrained_records = train_to_completion(untrained_job)
    assert [record.episode for record in records] == [5, 15, 25, 35, 45]
    assert records[-1].score == max(record.metrics["val_accuracy"] for record in records)
    assert records[-1].score > untrained_records[-1].score + MIN_TRAINING_GAIN


@pytest.mark.slow
def test_lmpnet_learns_glyphs_and_its_prototypes_collapse_only_with_the_papers_settings(tmp_path):
    glyphs = data_prep.load("glyphs")
    values = {"model.width": 32, "train.episodes": 90, "eval.episodes": 40}
    _, default_records = train_to_completion(create_job(glyphs, tmp_path / "default", values))
    paper_job = create_job(glyphs, tmp_path / "paper", values, "lmpnet_paper")
    _, paper_records = train_to_completion(paper_job)
    assert default_records[-1].score > default_records[0].score + 15
    assert default_records[-1].metrics["prototype_diversity/block4"] > 0.2
    assert paper_records[-1].metrics["prototype_diversity/block4"] < 0.05


@pytest.mark.integration
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_resumed_training_equals_an_uninterrupted_one(blobs, tmp_path, precision):
    values = {"model.layers": 2, "train.precision": precision}
    uninterrupted_job = create_job(blobs, tmp_path / "uninterrupted", values)
    expected_trainer, expected_records = train_to_completion(uninterrupted_job)

    job = create_job(blobs, tmp_path / "interrupted", values)
    *_, last_record = islice(create_trainer(job, CPU).iter_validations(), 2)
    trainer = create_trainer(job, CPU)
    assert trainer.step == last_record.episode
    records = list(trainer.iter_validations())

    expected_state = expected_trainer.model.state_dict()
    torch.testing.assert_close(trainer.model.state_dict(), expected_state, atol=0, rtol=0)
    assert [r.metrics for r in records] == [r.metrics for r in expected_records]


@pytest.mark.parametrize(("count", "expected"), [(1, [(9, 9)]), (2, [(3, 3), (9, 9)])])
def test_fewer_validations_keep_the_end_and_the_last_rung(blobs, tmp_path, count, expected):
    values = {"eval.validations": count, "train.episodes": 9, "train.way": 2, "eval.episodes": 2}
    _, records = train_to_completion(create_job(blobs, tmp_path, values))
    assert [(record.episode, record.resource_step) for record in records] == expected


def test_a_huge_learning_rate_raises_diverged_error(blobs, tmp_path):
    with pytest.raises(DivergedError):
        train_to_completion(create_job(blobs, tmp_path, {"train.lr": 1e30}))


def test_an_expired_deadline_raises_timeout_error(blobs, tmp_path):
    with pytest.raises(TimeoutError):
        next(create_trainer(create_job(blobs, tmp_path), CPU).iter_validations(deadline=0))
