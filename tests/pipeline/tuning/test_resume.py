"""Searches that are interrupted, killed, resumed and extended, as real processes."""

import json
import os
import shutil
import signal
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.pipeline.mlflow_store import read_runs
from tests.pipeline.tuning.search_process import (
    TRIAL_FINISHED_PATTERN,
    assert_processes_exit,
    build_search_command,
    kill_process_tree,
    list_descendants,
    parse_finished_trials,
    read_result,
    read_until,
)
from tests.support import QUICK_OVERRIDES, format_set_options, run_module, start_module

pytestmark = pytest.mark.integration

TRIAL_COUNT = 8


class ResumedSearch(NamedTuple):
    working_directory: Path
    command: list
    stderr: str
    """The output of all three processes."""
    result: dict


def get_mlflow_statuses(working_directory):
    return [run.info.status for run in read_runs(working_directory)[1]]


def assert_each_trial_logged_once(working_directory, trial_count):
    client, runs = read_runs(working_directory)
    assert len(runs) == trial_count + 1 and "RUNNING" not in {run.info.status for run in runs}
    for run in runs:
        steps = [point.step for point in client.get_metric_history(run.info.run_id, "score")]
        assert len(steps) == len(set(steps))


def restore_sigint():
    """A shell's background job ignores SIGINT, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def get_artifact_mtimes(working_directory):
    return {path: path.stat().st_mtime_ns for path in (working_directory / "mlruns").rglob("*")}


@pytest.fixture(scope="module")
def search(blobs, tmp_path_factory):
    """A search that got SIGTERM, then SIGKILL, and then finished. The last test extends it."""
    directory = tmp_path_factory.mktemp("resume")
    command = [*build_search_command(blobs, episode_count=180), "--out", "out"]
    with start_module(*command, "--trials", TRIAL_COUNT, cwd=directory) as driver:
        stderr = read_until(driver.stderr, TRIAL_FINISHED_PATTERN)
        descendants = list_descendants(driver)
        driver.send_signal(signal.SIGTERM)
        stderr += driver.communicate(timeout=60)[1]
    assert driver.returncode == 130 and "same command again" in stderr
    assert_processes_exit(descendants)
    assert "RUNNING" not in get_mlflow_statuses(directory)

    with start_module(*command, "--trials", TRIAL_COUNT, cwd=directory) as driver:
        stderr += read_until(driver.stderr, TRIAL_FINISHED_PATTERN)
        kill_process_tree(driver)
        stderr += driver.stderr.read()

    stderr += run_module(*command, "--trials", TRIAL_COUNT, cwd=directory).stderr
    return ResumedSearch(directory, command, stderr, read_result(directory))


def test_after_sigterm_and_sigkill_each_trial_finishes_once(search):
    finished_numbers, trials = parse_finished_trials(search.stderr), search.result["trials"]
    assert finished_numbers and len(finished_numbers) == len(set(finished_numbers))
    assert [trial["number"] for trial in trials] == list(range(TRIAL_COUNT))
    assert {trial["state"] for trial in trials} <= {"complete", "stopped"}
    assert_each_trial_logged_once(search.working_directory, TRIAL_COUNT)


def test_an_interrupted_trial_resumes_from_its_checkpoint(search):
    assert any(start["episode"] for trial in search.result["trials"] for start in trial["starts"])


def test_repeating_a_finished_search_changes_nothing(search):
    directory = search.working_directory
    artifact_mtimes = get_artifact_mtimes(directory)
    process = run_module(*search.command, "--trials", TRIAL_COUNT, cwd=directory)
    assert "is complete" in process.stderr
    assert artifact_mtimes and get_artifact_mtimes(directory) == artifact_mtimes
    assert read_result(directory) == search.result


def test_final_seeds_that_exceed_the_time_limit_are_rejected(search):
    arguments = ["--final-seeds", 50, "--time", "20s"]
    process = run_module(*search.command, *arguments, cwd=search.working_directory, status=2)
    assert "cannot be shortened" in process.stderr


def test_a_finished_search_is_extended_with_more_trials_and_final_seeds(search):
    directory, trial_count = search.working_directory, TRIAL_COUNT + 2
    shutil.copytree(directory / "out/best", directory / "out/best.old")
    arguments = ["--trials", trial_count, "--final-seeds", 2]
    process = run_module(*search.command, *arguments, cwd=directory)
    result = read_result(directory)

    assert sorted(parse_finished_trials(process.stderr)) == [TRIAL_COUNT, TRIAL_COUNT + 1]
    assert result["trials"][:TRIAL_COUNT] == search.result["trials"]
    assert len({json.dumps(trial["config"]) for trial in result["trials"]}) == trial_count
    assert (search.result["test_looks"], result["test_looks"]) == (1, 2)
    assert "scored 2 times" in process.stdout
    assert (directory / "out/best.old/model.json").exists()
    assert_each_trial_logged_once(directory, trial_count)

    assert "--final-seeds=2" in process.stdout and "pretrain.seed=0" in process.stdout
    assert result["final_seeds"] == 2 and result["best"]["config"]["seed"] in (1, 2)
    assert len(set(result["best"]["test_by_seed"])) == 2
    differences = [entry["difference"] for entry in result["finalists"] if entry["number"]]
    assert differences and all(difference["seed_ci95"] > 0 for difference in differences)


@pytest.mark.slow
def test_a_search_survives_ctrl_c_kills_during_scoring_and_a_corrupt_finalist(blobs, tmp_path):
    command = [*build_search_command(blobs), "--out", "out", "--trials", 4]
    command += ["--set", "eval.test_episodes=4000"]
    result_file, weights_file = (
        tmp_path / "out/result.json",
        tmp_path / "out/best/model.safetensors",
    )

    # A terminal sends Ctrl-C to the whole process group.
    with start_module(
        *command, cwd=tmp_path, start_new_session=True, preexec_fn=restore_sigint
    ) as driver:
        stderr = read_until(driver.stderr, TRIAL_FINISHED_PATTERN)
        descendants = list_descendants(driver)
        os.killpg(driver.pid, signal.SIGINT)
        stderr += driver.communicate(timeout=60)[1]
    assert driver.returncode == 130 and "same command again" in stderr
    assert "Traceback" not in stderr
    assert_processes_exit(descendants)

    for stage in ("Scoring the finalists", "Scoring the winner"):
        with start_module(*command, cwd=tmp_path) as driver:
            stderr += read_until(driver.stderr, stage)
            kill_process_tree(driver)
    assert not result_file.exists()
    stderr += run_module(*command, cwd=tmp_path).stderr
    finished_numbers = parse_finished_trials(stderr)
    assert len(finished_numbers) == len(set(finished_numbers))
    result, weights = read_result(tmp_path), weights_file.read_bytes()
    assert (len(result["trials"]), result["test_looks"]) == (4, 1)

    # Simulate a kill just before result.json is written, and a truncated checkpoint of the winner.
    result_file.unlink()
    os.truncate(tmp_path / f"out/checkpoints/trial-{result['best']['number']}-seed-0.pt", 1000)
    assert "Retraining for corrupt or missing" in run_module(*command, cwd=tmp_path).stderr
    new_result = read_result(tmp_path)
    assert (new_result["best"]["test"], new_result["test_looks"]) == (result["best"]["test"], 1)
    assert weights_file.read_bytes() == weights
    statuses = get_mlflow_statuses(tmp_path)
    assert len(statuses) == 5 and "RUNNING" not in statuses


@pytest.mark.slow
def test_a_killed_training_with_a_corrupt_checkpoint_ends_with_the_same_weights(blobs, tmp_path):
    values = QUICK_OVERRIDES | {"train.episodes": 180, "pretrain.epochs": 1}
    command = ["pipeline.train", "--space", "protonet", "--data", blobs.path]
    command += format_set_options(values)
    with start_module(*command, "--out", "killed", cwd=tmp_path) as driver:
        read_until(driver.stderr, "Episode 60: ")
        kill_process_tree(driver)
    os.truncate(tmp_path / "killed/checkpoints/trial-0-seed-0.pt", 1000)
    stderr = run_module(*command, "--out", "killed", cwd=tmp_path).stderr
    assert "Resuming from the previous checkpoint" in stderr

    run_module(*command, "--out", "uninterrupted", cwd=tmp_path)
    expected = (tmp_path / "uninterrupted/best/model.safetensors").read_bytes()
    assert (tmp_path / "killed/best/model.safetensors").read_bytes() == expected
