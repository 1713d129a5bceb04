import pytest

from pipeline.schemas.options import TrainOptions
from pipeline.training.lr_schedules import compute_lr_multiplier
from pipeline.training.step_schedule import StepSchedule


@pytest.mark.parametrize(
    ("schedule", "episode", "expected"),
    [
        ("step", 99_999, 1),
        ("step", 100_000, 0.05),
        ("step", 200_000, 0.0025),
        ("linear", 50_000, 0.525),
        ("linear", 200_000, 0.05),
        ("cosine", 150_000, 0.5),
        ("constant", 200_000, 1),
    ],
)
def test_lr_multiplier_at_known_episodes(schedule, episode, expected):
    options = TrainOptions(schedule=schedule, episodes=300_000)
    assert compute_lr_multiplier(options, episode, StepSchedule(options.episodes)) == pytest.approx(
        expected
    )
