"""A search whose trial count and stage lengths all follow from `--time`."""

import pytest

from pipeline.schemas.plan import Plan
from tests.pipeline.tuning.search_process import read_result
from tests.support import (
    MIN_TRAINING_GAIN,
    compute_untrained_test_accuracy,
    format_set_options,
    run_module,
)

pytestmark = pytest.mark.integration

# Start-up takes about 20 s on an idle machine. The rest is the margin for a loaded one.
TIME_LIMIT_SECONDS = 70


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("time_limit")


@pytest.fixture(scope="module")
def command(hues):
    arguments = ["--space", "lmpnet", "--data", hues.path, "--out", "out"]
    arguments += format_set_options({"model.backbone": "conv4", "model.width": 8})
    return ["pipeline.search", *arguments, "--time", f"{TIME_LIMIT_SECONDS}s"]


@pytest.fixture(scope="module")
def result(command, working_directory):
    assert "until time is up" in run_module(*command, cwd=working_directory).stderr
    return read_result(working_directory)


def test_the_plan_resolves_every_length_within_the_limit(result, working_directory):
    plan = Plan.read(working_directory / "out/plan.json")
    assert (plan.time_limit, plan.trial_count) == (TIME_LIMIT_SECONDS, None)
    for key in ("pretrain.epochs", "train.episodes", "eval.episodes", "eval.test_episodes"):
        assert plan.requested_space.reference[key] is None and plan.space.reference[key] > 0, key
    estimate = plan.estimate
    assert estimate.reference_trial <= plan.trial_budget_seconds
    training_seconds = estimate.pretraining + plan.trial_budget_seconds + estimate.final_training
    assert training_seconds + estimate.scoring < TIME_LIMIT_SECONDS

    config = plan.reference_config
    assert result["trials"][0]["episodes"] == config.train.episodes
    assert result["best"]["test"]["episodes"] == config.eval.test_episodes
    assert len(result["best"]["config"]["pretrain.segment_steps"]) == 9


def test_the_reference_completes_and_no_other_trial_fails(result):
    reference, *other_trials = result["trials"]
    assert reference["state"] == "complete" and result["reference"]["number"] == 0
    assert {trial["state"] for trial in other_trials} <= {"complete", "stopped", "timed_out"}


@pytest.mark.slow
def test_the_time_suffices_to_validate_other_trials(result):
    """Needs an idle machine: if start-up is slow, only the reference may exceed the deadline."""
    assert any(trial["score"] is not None for trial in result["trials"][1:])


def test_the_winner_outperforms_its_untrained_model(result, hues):
    untrained_accuracy = compute_untrained_test_accuracy(result["best"]["config"], hues)
    assert result["best"]["test"]["accuracy"] > untrained_accuracy + MIN_TRAINING_GAIN


def test_repeating_the_command_does_not_grant_more_time(result, command, working_directory):
    assert "is complete" in run_module(*command, cwd=working_directory).stderr
    assert read_result(working_directory) == result
