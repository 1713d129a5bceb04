from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from pipeline.planning.budget import Workload, allocate_budget
from pipeline.planning.timings import ModelTimings, SpaceTimings
from pipeline.schemas.config import Config

CONFIG = Config.from_values({"eval.way": 5, "eval.shot": 5, "eval.query": 15})
TIMINGS = SpaceTimings(
    reference=ModelTimings(0.2, 6e-4, 4e-3, 30_000),
    heads={"lmpnet": ModelTimings(0.4, 8e-4, 2e-2, 10_000)},
    backbone_ratios={"conv4": 1.0, "resnet12": 19.0},
    epoch_seconds=40.0,
)
WORKLOAD = Workload(
    seconds=1800,
    trial_count=12,
    min_trial_count=2,
    concurrency=2,
    parallel_speedup=1.7,
    contention_factor=1.15,
    final_seeds=0,
    pretrainings_per_backbone=1,
    pretraining_fraction=0.5,
    split_sizes={"train": 38_400, "val": 9600, "test": 12_000},
    allow_dropping_choices=True,
    is_hard_limit=True,
)


def allocate_with(values=None, timings=TIMINGS, **workload_fields):
    """Return the allocation for `CONFIG` and `WORKLOAD` with these values and fields replaced."""
    config = CONFIG.with_values(values or {})
    return allocate_budget(config, timings, replace(WORKLOAD, **workload_fields))


@given(st.floats(1800, 200_000), st.integers(1, 40), st.integers(1, 8), st.integers(0, 3))
def test_the_estimate_fits_the_budget_and_uses_most_of_it(
    seconds, trial_count, concurrency, seed_count
):
    allocation = allocate_with(
        seconds=seconds,
        trial_count=trial_count,
        min_trial_count=trial_count,
        concurrency=concurrency,
        final_seeds=seed_count,
    )
    estimate = allocation.estimate
    total_seconds = (
        estimate.pretraining
        + estimate.get_trials_seconds(trial_count, concurrency)
        + estimate.get_final_seconds(seed_count, concurrency)
    )
    assert total_seconds < 1.03 * seconds
    assert total_seconds > 0.75 * seconds or allocation.values["train.episodes"] >= 99_000


def test_an_expensive_backbone_is_dropped_unless_the_budget_is_large():
    assert allocate_with().dropped_choices == {("model.backbone", "resnet12"): 19.0}
    assert allocate_with(seconds=3 * 86400).dropped_choices == {}


def test_an_expensive_head_is_dropped():
    heads = TIMINGS.heads | {
        "maml": ModelTimings(3.0, 1e-5, 2.0, 1e6),
        "frn": ModelTimings(0.5, 8e-4, 3e-2, 1e4),
    }
    dropped_choices = allocate_with(timings=replace(TIMINGS, heads=heads)).dropped_choices
    assert {value for _, value in dropped_choices} == {"resnet12", "maml"}


def test_an_explicit_episode_count_limits_pretraining_epochs():
    assert allocate_with({"train.episodes": 10}).values["pretrain.epochs"] == 0
    assert allocate_with({"train.episodes": 1000}).values["pretrain.epochs"] == 10


def test_long_explicit_pretraining_extends_a_soft_limit():
    allocation = allocate_with({"pretrain.epochs": 500}, is_hard_limit=False)
    assert allocation.values["train.episodes"] > 400


def test_pretraining_leaves_time_for_trials_if_scoring_dominates_the_budget():
    estimate = allocate_with(seconds=90).estimate
    assert estimate.pretraining + estimate.reference_trial + estimate.scoring < 90


def test_a_small_budget_reduces_trials_and_test_episodes_before_training():
    allocation = allocate_with(seconds=80)
    assert allocation.trial_count == 2
    assert allocation.values["eval.test_episodes"] < 600
    assert allocation.estimate.scoring <= 20
    assert allocation.values["pretrain.epochs"] >= 1 and allocation.values["train.episodes"] >= 30


def test_allowing_timeouts_sizes_trials_for_the_typical_case():
    worst_case = allocate_with(seconds=150, allow_trial_timeout=False)
    typical = allocate_with(seconds=150, allow_trial_timeout=True)
    assert typical.values["train.episodes"] > 1.2 * worst_case.values["train.episodes"]
    estimate = typical.estimate
    assert estimate.pretraining + estimate.typical_trial + estimate.scoring < 150


def test_a_grid_is_sized_for_every_point_to_complete():
    estimate = allocate_with(trial_count=8, min_trial_count=8, is_grid=True).estimate
    trials_seconds = 8 / WORKLOAD.concurrency * estimate.typical_trial
    assert estimate.pretraining + trials_seconds + estimate.scoring < WORKLOAD.seconds


def test_explicit_lengths_are_kept():
    explicit_values = {"train.episodes": 7, "eval.episodes": 11, "pretrain.epochs": 0.5}
    allocation = allocate_with(explicit_values, seconds=4000)
    assert explicit_values.items() <= allocation.values.items()
    assert allocation.dropped_choices == {}


@given(st.floats(600, 50_000), st.integers(2, 12))
def test_the_final_training_takes_its_time_from_the_trials(seconds, trial_count):
    fields = {"seconds": seconds, "trial_count": trial_count, "min_trial_count": trial_count}
    plain = allocate_with(**fields)
    allocation = allocate_with(**fields, final_training_fraction=0.7)
    estimate = allocation.estimate
    trials_seconds = estimate.get_trials_seconds(trial_count, WORKLOAD.concurrency)
    assert plain.estimate.final_training == 0
    assert estimate.final_training > 2 * trials_seconds
    total_seconds = estimate.pretraining + trials_seconds + estimate.final_training
    assert 0.9 * seconds < total_seconds + estimate.scoring < 1.03 * seconds


def test_short_trials_before_a_final_training_are_validated_less_often():
    fields = {"trial_count": 3, "min_trial_count": 3, "final_training_fraction": 0.7}
    assert allocate_with(seconds=220, **fields).values["eval.validations"] < 5
    assert allocate_with(seconds=20_000, **fields).values["eval.validations"] == 5


def test_a_cheap_backbone_is_dropped_only_if_it_would_share_a_short_pretraining():
    timings = replace(TIMINGS, backbone_ratios={"conv4": 1.0, "conv3": 0.5})
    dropped = allocate_with(timings=timings, seconds=600).dropped_choices
    assert dropped == {("model.backbone", "conv3"): 0.5}
    assert not allocate_with(timings=timings, pretrainings_per_backbone=0).dropped_choices
