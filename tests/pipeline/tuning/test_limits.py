import time
from dataclasses import replace

import pytest

from pipeline.schemas.trial import TrialState
from pipeline.tuning.limits import TrialLimits, should_start_trial
from tests.pipeline.tuning.studies import open_study


@pytest.mark.integration
def test_only_the_first_round_of_trials_starts_without_a_time_margin(tmp_path):
    study = open_study(tmp_path)
    limits = TrialLimits(trial_count=None, deadline=time.time() + 600, expected_trial_seconds=600)
    study.create_trial()
    second_trial = study.create_trial()
    assert should_start_trial(study, limits)
    assert not should_start_trial(study, replace(limits, deadline=0))
    study.finish_trial(second_trial, TrialState.DIVERGED, "")
    assert not should_start_trial(study, limits)
