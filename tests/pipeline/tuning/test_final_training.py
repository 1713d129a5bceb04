"""The long training of a search's winner, and the evidence that it takes to become the winner."""

import json
import time
from dataclasses import replace

import pytest

from pipeline.distributed.executor import LocalExecutor
from pipeline.planning.inputs import resolve_inputs
from pipeline.planning.resources import allocate_local_resources
from pipeline.planning.run_context import open_run
from pipeline.schemas.request import RunRequest
from tests.pipeline.tuning.search_process import read_result
from tests.support import (
    MIN_TRAINING_GAIN,
    QUICK_OVERRIDES,
    format_overrides,
    format_set_options,
    run_module,
)

pytestmark = pytest.mark.integration

TRIAL_EPISODES = 9


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("final_training")


@pytest.fixture(scope="module")
def command(hues, working_directory):
    """A search whose plan has trials too short to learn `hues`, and then a final training."""
    values = QUICK_OVERRIDES | {"train.episodes": TRIAL_EPISODES, "train.lr": 0.004}
    request = RunRequest(
        command="search",
        start_time=time.time(),
        space="lmpnet",
        data=str(hues.path),
        output_directory=working_directory / "out",
        overrides=format_overrides(values),
        device="cpu",
    )
    inputs = resolve_inputs(request)
    with open_run(inputs, LocalExecutor(allocate_local_resources(inputs))) as run:
        estimate = replace(run.plan.estimate, final_training=6)
        replace(run.plan, estimate=estimate).write(run.directory.plan_file)
    arguments = ["--space", "lmpnet", "--data", hues.path, "--out", "out", "--trials", "3"]
    return ["pipeline.search", *arguments, *format_set_options(values)]


@pytest.fixture(scope="module")
def summary(command, working_directory):
    return run_module(*command, cwd=working_directory).stdout


def test_the_saved_model_is_the_winner_trained_for_longer(summary, working_directory):
    result = read_result(working_directory)
    best, winning_trial = result["best"], result["winning_trial"]
    assert winning_trial["config"] == result["trials"][best["number"]]["config"]
    trial_length = {"train.episodes": TRIAL_EPISODES, "train.segment_steps": "even"}
    assert best["config"] | trial_length == winning_trial["config"]
    assert sum(best["config"]["train.segment_steps"]) == best["config"]["train.episodes"]
    assert best["test"]["accuracy"] > winning_trial["test"]["accuracy"] + MIN_TRAINING_GAIN / 2
    assert result["reference"]["config"]["train.episodes"] == TRIAL_EPISODES
    metadata = json.loads((working_directory / "out/best/model.json").read_text())
    assert metadata["config"] == best["config"]


def test_the_summary_and_the_report_give_the_length_of_each_model(summary, working_directory):
    episode_count = read_result(working_directory)["best"]["config"]["train.episodes"]
    report = (working_directory / "out/report.html").read_text()
    for count in (episode_count, TRIAL_EPISODES):
        assert f"after {count:,} episodes" in summary and f", {count:,} episodes" in report
    assert f"--set train.episodes={episode_count} " in summary


def test_only_a_significant_lead_replaces_the_reference(summary, working_directory):
    finalists = read_result(working_directory)["finalists"]
    significant_numbers = {
        finalist["number"]
        for finalist in finalists
        if (difference := finalist["difference"])
        and difference["mean"] > (difference["class_ci95"] or difference["ci95"])
    }
    assert finalists[0]["number"] in (significant_numbers or {0})


def test_a_resumed_search_keeps_the_final_training(summary, command, working_directory):
    best = read_result(working_directory)["best"]
    (checkpoint,) = (working_directory / "out/checkpoints").glob("*.final.pt")
    modification_time = checkpoint.stat().st_mtime_ns
    (working_directory / "out/result.json").unlink()
    run_module(*command, cwd=working_directory)
    assert read_result(working_directory)["best"] == best
    assert checkpoint.stat().st_mtime_ns == modification_time
