"""The time that a comparison gives to each cell's retraining."""

import time
from types import SimpleNamespace

import pytest

from pipeline.core.errors import UserError
from pipeline.planning.comparison_inputs import resolve_comparison_inputs
from pipeline.planning.comparison_schedule import ComparisonSchedule
from pipeline.schemas.comparison import ComparisonPlan, ComparisonRequest
from pipeline.schemas.plan import TimeEstimate

SEARCH_RESULT = {"best": {"number": 0}, "trials": [{"seconds": 900}]}
# Two searches of 1,000 s, each followed by two seeds of 800 s.
PLAN = ComparisonPlan("id", {}, 5200, 1000, None, test_episodes=600)
SAVING_SECONDS, REPORT_SECONDS = 4, 12


@pytest.fixture
def inputs(blobs, tmp_path):
    request = ComparisonRequest(
        spaces=["protonet", "frn"], seed_count=2, data=str(blobs.path), output_directory=tmp_path
    )
    return resolve_comparison_inputs(request)


def create_search_plan(inputs, test_seconds):
    """Return the plan of a search that tests on a third of the comparison's episodes."""
    return SimpleNamespace(
        reference_config=inputs.cells[0].reference_config.with_values({"eval.test_episodes": 200}),
        estimate=TimeEstimate(0, 0, 0, 0, 0, 1, True, reference_test=test_seconds),
    )


@pytest.mark.parametrize(
    ("delay_seconds", "expected_seconds"), [(-500, 800), (400, 700), (3000, 400)]
)
def test_a_delay_is_divided_among_all_remaining_seeds(
    inputs, monkeypatch, delay_seconds, expected_seconds
):
    schedule = ComparisonSchedule(inputs, PLAN, worker_count=1)
    first_cell = inputs.cells[0]
    monkeypatch.setattr(first_cell.directory.search, "is_complete", lambda: True)
    now = first_cell.inputs.request.start_time + 1000 + delay_seconds - REPORT_SECONDS
    monkeypatch.setattr(time, "time", lambda: now)
    budget = schedule.get_retraining_budget(0, create_search_plan(inputs, 10), SEARCH_RESULT)
    assert budget.seconds_per_seed == pytest.approx(expected_seconds - 30 - SAVING_SECONDS)
    assert not budget.fits_winner


def test_a_test_that_leaves_too_little_time_to_train_is_rejected(inputs):
    schedule = ComparisonSchedule(inputs, PLAN, worker_count=1)
    schedule.check_test_length(create_search_plan(inputs, 130))
    with pytest.raises(UserError, match="600 test episodes take about 7m00s"):
        schedule.check_test_length(create_search_plan(inputs, 140))
