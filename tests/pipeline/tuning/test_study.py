import math

import pytest

from pipeline.schemas.trial import TrialState
from tests.pipeline.tuning.studies import make_validation, open_study

pytestmark = pytest.mark.integration


def test_tpe_avoids_the_region_in_which_trials_diverge(tmp_path):
    study = open_study(tmp_path)
    for _ in range(24):
        trial = study.create_trial()
        # The score rises with the learning rate, but the upper half of its log range diverges.
        learning_rate = trial.config.train.lr
        trial.validations.append(make_validation(90 + math.log10(learning_rate)))
        state = TrialState.DIVERGED if learning_rate > 1e-3 else TrialState.COMPLETE
        study.finish_trial(trial, state, "")
    late_states = [trial.state for trial in study.trials.values()][12:]
    # If diverged trials were hidden from TPE, all of these would diverge.
    assert late_states.count(TrialState.DIVERGED) <= len(late_states) / 2


def test_a_requeued_trial_keeps_its_number(tmp_path):
    study = open_study(tmp_path)
    reference = study.create_trial()
    study.create_trial()
    study.finish_trial(reference, TrialState.FAILED, "transient error")
    assert study.get_resumable_trials() == list(study.trials.values())
    study.requeue_trial(reference)

    resumed_study = open_study(tmp_path)
    assert resumed_study.trials[0] == reference and reference.state == TrialState.RUNNING
    assert resumed_study.create_trial().number == 2


def test_a_resumed_study_samples_the_same_configs_as_an_uninterrupted_one(tmp_path):
    final_states = [TrialState.COMPLETE, TrialState.STOPPED, TrialState.FAILED]
    unfinished_number = 3

    def sample_configs(directory, restart_number):
        directory.mkdir()
        for number in range(9):
            if number in (0, restart_number):
                study = open_study(directory)
            trial = study.create_trial()
            trial.validations.append(make_validation(50 + trial.config.train.lr, resource_step=1))
            if number != unfinished_number:
                study.finish_trial(trial, final_states[number % 3], "")
        return [trial.config for trial in study.trials.values()]

    expected = sample_configs(tmp_path / "uninterrupted", restart_number=None)
    assert sample_configs(tmp_path / "resumed", restart_number=7) == expected


def test_a_grid_yields_each_point_once_across_a_restart(tmp_path):
    space_yaml = (
        "reference: {train.lr: 0.1, model.width: 8}\n"
        "grid: {train.lr: [0.2, 0.1], model.width: [8, 16]}"
    )
    open_study(tmp_path, space_yaml).create_trial()
    study = open_study(tmp_path, space_yaml)
    for _ in range(3):
        study.create_trial()
    points = [(trial.config.train.lr, trial.config.model.width) for trial in study.trials.values()]
    assert points[0] == (0.1, 8) and len(set(points)) == 4
    assert all(study.is_required(number) for number in study.trials)
