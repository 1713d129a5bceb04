import math

import pytest
from ray.tune.search import Searcher

from pipeline.schemas.trial import TrialState
from pipeline.tuning.limits import TrialLimits
from pipeline.tuning.searcher import StudySearcher
from pipeline.tuning.trainable import make_end_message
from tests.pipeline.tuning.studies import make_validation, open_study


@pytest.mark.integration
@pytest.mark.parametrize(
    ("reference_state", "expects_more_trials"),
    [(TrialState.FAILED, False), (TrialState.COMPLETE, True)],
)
def test_after_six_initial_failures_the_search_continues_only_if_a_running_trial_succeeds(
    tmp_path, reference_state, expects_more_trials
):
    study = open_study(tmp_path)
    limits = TrialLimits(trial_count=500, deadline=math.inf, expected_trial_seconds=1)
    searcher = StudySearcher(study, limits, lambda trial, deadline: None, lambda trial: None)
    searcher.suggest("reference")
    while searcher.suggest("failing"):
        searcher.on_trial_complete("failing", make_end_message(TrialState.FAILED))
    assert len(study.trials) == 7

    study.trials[0].validations.append(make_validation(score=50))
    searcher.on_trial_complete("reference", make_end_message(reference_state))
    assert (searcher.suggest("next") != Searcher.FINISHED) == expects_more_trials
