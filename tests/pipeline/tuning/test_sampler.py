"""The first trials of a search, on a synthetic score."""

import math
from statistics import fmean

import pytest

from pipeline.schemas.config import SCHEMA
from pipeline.schemas.run_directory import RunDirectory
from pipeline.schemas.trial import TrialState
from pipeline.schemas.validation_record import MAX_RESOURCE, ValidationRecord
from pipeline.tuning.study import Study
from pipeline.tuning.study_storage import StudyStorage
from search_spaces import load_space

pytestmark = pytest.mark.integration


def sample_scores(directory, seed, optimal_lr):
    """Return the scores of twelve trials. The optimum is the reference, apart from `train.lr`."""
    space = load_space("lmpnet", SCHEMA, [f"seed={seed}"])
    directory.mkdir()
    study, scores = Study(StudyStorage(RunDirectory(directory), "id"), space), []
    for _ in range(12):
        trial = study.create_trial()
        values = trial.config.to_values()
        distance = 4 * abs(math.log(values["train.lr"] / optimal_lr))
        for name in ("model.scale", "train.head_lr_factor", "train.weight_decay"):
            distance += abs(math.log(values[name] / space.reference[name]))
        scores.append(-distance)
        trial.validations.append(ValidationRecord(9, MAX_RESOURCE, -distance, {}, 0, 0))
        study.finish_trial(trial, TrialState.COMPLETE, "")
    return scores


def test_mutations_score_higher_than_uniform_samples_around_a_good_reference(tmp_path):
    searches = [sample_scores(tmp_path / str(seed), seed, 0.004) for seed in range(3)]
    uniform, mutated = (
        fmean(scores[number] for scores in searches for number in numbers)
        for numbers in ([1, 4, 7, 10], [2, 3, 5, 6, 8, 9, 11])
    )
    assert mutated > uniform / 2


def test_mutations_follow_the_best_trial_away_from_a_poor_reference(tmp_path):
    searches = [sample_scores(tmp_path / str(seed), seed, 0.0003) for seed in range(3)]
    assert fmean(max(scores) for scores in searches) > searches[0][0] / 2
    assert fmean(scores[11] for scores in searches) > searches[0][0] + 3


@pytest.mark.parametrize("distribution", ["log: [0.002, 0.02]", "choice: [0.002, 0.01, 0.02]"])
def test_a_mutation_never_repeats_its_parent(tmp_path, distribution):
    (tmp_path / "space.yaml").write_text(f"search: {{train.lr: {{{distribution}}}}}")
    space = load_space(str(tmp_path / "space.yaml"), SCHEMA)
    study = Study(StudyStorage(RunDirectory(tmp_path), "id"), space)
    rates = [study.create_trial().config.train.lr for _ in range(12)]
    assert all(rate != rates[0] for number, rate in enumerate(rates[1:], 1) if number % 3 != 1)
