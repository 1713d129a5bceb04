from types import SimpleNamespace

import pytest

from pipeline.schemas.config import Config
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialRecord
from pipeline.tuning.scheduler import ResumableAsha
from tests.pipeline.tuning.studies import make_validation


def make_pending_tune_trial(number):
    return SimpleNamespace(
        config={"number": number}, status="PENDING", PENDING="PENDING", num_failures=0
    )


@pytest.mark.parametrize(
    ("number", "score", "expected_decision"),
    [(9, 55, "STOP"), (9, 75, "CONTINUE"), (REFERENCE_TRIAL, 1, "CONTINUE")],
)
def test_asha_restores_its_rungs_and_never_stops_the_reference(number, score, expected_decision):
    stored_trials = [
        TrialRecord(index, Config(), validations=[make_validation(stored_score, resource_step=1)])
        for index, stored_score in enumerate([50, 60, 70], start=1)
    ]
    decision = ResumableAsha(stored_trials).on_trial_result(
        None, make_pending_tune_trial(number), {"resource_step": 1, "score": score}
    )
    assert decision == expected_decision


def test_a_free_worker_gets_the_newest_trial_unless_another_is_overdue_or_restarting(monkeypatch):
    scheduler, pending_trials = ResumableAsha([]), []
    controller = SimpleNamespace(get_live_trials=lambda: pending_trials)

    def choose_trial(now, new_numbers):
        clock = SimpleNamespace(monotonic=lambda: now)
        monkeypatch.setattr("pipeline.tuning.scheduler.time", clock)
        pending_trials.extend(map(make_pending_tune_trial, new_numbers))
        return scheduler.choose_trial_to_run(controller).config["number"]

    assert choose_trial(now=0, new_numbers=[1, 0]) == 0
    assert choose_trial(now=5, new_numbers=[2]) == 2
    pending_trials[0].num_failures = 1
    assert choose_trial(now=6, new_numbers=[3]) == 1
    assert choose_trial(now=100, new_numbers=[4]) == 0
