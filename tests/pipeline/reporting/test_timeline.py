from hypothesis import given
from hypothesis import strategies as st

from pipeline.reporting.timeline import compute_trial_end_times
from pipeline.schemas.config import Config
from pipeline.schemas.trial import TrialRecord
from pipeline.schemas.validation_record import ValidationRecord


def create_trial(number, start, duration):
    record = ValidationRecord(
        episode=1,
        resource_step=9,
        score=0,
        metrics={},
        seconds=duration,
        timestamp=start + duration,
    )
    return TrialRecord(number, Config(), validations=[record])


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 15)), min_size=1, max_size=8))
def test_end_times_count_overlaps_once_and_exclude_pauses(intervals):
    trials = [create_trial(number, *interval) for number, interval in enumerate(intervals)]
    active_seconds = {
        second for start, duration in intervals for second in range(start, start + duration)
    }
    expected = [
        sum(second < start + duration for second in active_seconds) for start, duration in intervals
    ]
    assert compute_trial_end_times(trials) == dict(enumerate(expected))
