"""Trainings whose length follows a time budget, on a simulated clock."""

import time
from dataclasses import replace
from itertools import islice

import pytest
import torch

from pipeline.training.loop import TrainingLoop
from pipeline.training.pretrainer import pretrain_backbone
from pipeline.training.protocols import create_trainer
from pipeline.training.trained_config import read_trained_config
from search_spaces import SpaceError
from tests.support import CPU, create_job

SMALL_EPISODES = {"train.way": 2, "train.shot": 1, "train.query": 1, "eval.episodes": 2}
SMALL_EPISODES |= {"eval.pool": 100, "model.prototypes": 2, "pretrain.batch": 8}


class SimulatedClock:
    """Advances only in training steps, by `get_step_seconds(now)` for each."""

    def __init__(self):
        self.now, self.get_step_seconds = 0.0, lambda now: 1.0


@pytest.fixture
def clock(monkeypatch):
    clock, train_step = SimulatedClock(), TrainingLoop.train_step

    def train_step_and_advance(loop):
        train_step(loop)
        clock.now += clock.get_step_seconds(clock.now)

    monkeypatch.setattr(TrainingLoop, "train_step", train_step_and_advance)
    monkeypatch.setattr(time, "time", lambda: clock.now)
    return clock


def run_both_stages(job):
    pretrain_backbone(job, CPU, lambda status: None)
    trainer = create_trainer(job, CPU)
    list(trainer.iter_validations())
    return trainer.model.state_dict()


@pytest.mark.integration
@pytest.mark.parametrize("planned_count", [1, 200])
@pytest.mark.parametrize(("early_seconds", "late_seconds"), [(1, 1), (1, 2.5), (2.5, 1)])
def test_a_training_uses_its_budget_despite_a_wrong_estimate_or_a_changing_load(
    clock, blobs, tmp_path, planned_count, early_seconds, late_seconds
):
    clock.get_step_seconds = lambda now: early_seconds if now < 60 else late_seconds
    job = create_job(blobs, tmp_path, SMALL_EPISODES | {"train.episodes": planned_count})
    trainer = create_trainer(replace(job, time_budget=120), CPU)
    records = list(trainer.iter_validations())
    assert 114 <= clock.now <= 120
    assert [record.resource_step for record in records] == [1, 3, 5, 7, 9]
    assert records[-1].episode == trainer.total_steps
    assert trainer.get_lr_multiplier(trainer.total_steps - 1) < 0.01


@pytest.mark.integration
def test_the_recorded_configuration_reproduces_a_timed_training_that_was_resumed(
    clock, blobs, tmp_path
):
    clock.get_step_seconds = lambda now: 1 if now % 60 < 25 else 2
    job = create_job(blobs, tmp_path / "timed", SMALL_EPISODES | {"pretrain.epochs": 0.5})
    job = replace(job, time_budget=60)
    pretrain_backbone(job, CPU, lambda status: None)
    pretraining_seconds = clock.now
    list(islice(create_trainer(job, CPU).iter_validations(), 2))
    clock.now += 6000
    # A resumed command's new budget must not lengthen the training.
    actual = run_both_stages(replace(job, time_budget=500))
    assert 54 <= pretraining_seconds <= 60 and 54 <= clock.now - 6000 - pretraining_seconds <= 60

    config = read_trained_config(job)
    assert len(set(config.pretrain.segment_steps)) > 1 and len(set(config.train.segment_steps)) > 1
    assert sum(config.train.segment_steps) == config.train.episodes != job.config.train.episodes
    fixed_job = replace(create_job(blobs, tmp_path / "fixed"), config=config)
    torch.testing.assert_close(actual, run_both_stages(fixed_job), rtol=0, atol=0)
    assert read_trained_config(fixed_job) == config


def test_segment_steps_requires_nine_numbers(blobs, tmp_path):
    with pytest.raises(SpaceError, match=r"train\.segment_steps has 2 numbers"):
        create_job(blobs, tmp_path, {"train.segment_steps": [3, 4]})
