"""The state and the reason that are recorded for each way in which a trial can end."""

import math
import shutil
import time
from contextlib import closing

import pytest

from pipeline.core.atomic_io import PARTIAL_SUFFIX
from pipeline.core.errors import RunError
from pipeline.distributed.ray_executor import LocalRayExecutor
from pipeline.planning.inputs import resolve_inputs
from pipeline.planning.resources import allocate_local_resources
from pipeline.planning.run_context import open_run
from pipeline.schemas.request import RunRequest
from pipeline.schemas.trial import TrialState
from pipeline.tracking.tracker import Tracker
from pipeline.tuning.limits import SearchSchedule, TrialLimits
from pipeline.tuning.runner import run_trials
from pipeline.tuning.searcher import StudySearcher
from pipeline.tuning.study import Study
from pipeline.tuning.study_storage import StudyStorage
from pipeline.tuning.training_task import TrainingTask
from pipeline.workflows.finalists import get_top_trials
from tests.pipeline.mlflow_store import read_runs
from tests.pipeline.tuning.plugins import fault_codes
from tests.pipeline.tuning.search_process import (
    PLUGIN_ENVIRONMENT,
    build_search_command,
    read_result,
)
from tests.support import QUICK_OVERRIDES, format_overrides, format_set_options, run_module

pytestmark = pytest.mark.integration


@pytest.fixture
def run(blobs, tmp_path, monkeypatch):
    """An open search whose test shards are deleted, since no trial may read them."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("PYTHONPATH", PLUGIN_ENVIRONMENT["PYTHONPATH"])
    monkeypatch.chdir(tmp_path)
    shard_directory = shutil.copytree(blobs.path, tmp_path / "shards")
    request = RunRequest(
        command="search",
        start_time=time.time(),
        space="lmpnet",
        data=str(shard_directory),
        overrides=format_overrides(QUICK_OVERRIDES),
        device="cpu",
        trials=4,
    )
    inputs = resolve_inputs(request)
    with (
        closing(LocalRayExecutor(allocate_local_resources(inputs))) as executor,
        open_run(inputs, executor) as run,
    ):
        for shard in blobs.split("test").shards:
            (shard_directory / shard.file).unlink()
        yield run


def load_study(run):
    return Study(StudyStorage(run.directory, run.plan.id), run.plan.space)


def run_unfinished_trials(run, study, tracker, deadline):
    def create_task(trial, trial_deadline):
        job = run.create_job(trial.number, trial.config)
        remote_job = run.executor.package_job(job, run.allocation.cpus_per_trial)
        return TrainingTask(remote_job, trial_deadline)

    limits = TrialLimits(len(study.trials), deadline, expected_trial_seconds=1)
    run_trials(run.executor, StudySearcher(study, limits, create_task, tracker.log_trial))


def test_each_outcome_is_recorded_in_the_study_and_in_mlflow(run, tmp_path, monkeypatch):
    study = load_study(run)
    study.create_trial()
    timed_out_trial = study.create_trial()
    for fault_code in (
        fault_codes.NAN_OUTPUT,
        fault_codes.EXCEPTION,
        fault_codes.OUT_OF_MEMORY,
        fault_codes.PROCESS_KILL,
    ):
        values = {"model.head": "faults:FaultyHead", "model.scale": fault_code}
        study.create_trial().config = run.plan.reference_config.with_values(values)
    # Required trials ignore the deadline.
    monkeypatch.setattr(study, "is_required", lambda number: number != timed_out_trial.number)
    checkpoint_path = run.create_job(timed_out_trial.number, timed_out_trial.config).checkpoint_path

    with Tracker(run) as tracker:
        run_unfinished_trials(run, study, tracker, deadline=0)
        stored_study = load_study(run)
        schedule = SearchSchedule(run, stored_study, needs_pretraining=False)
        assert schedule.get_retryable_trials() == [timed_out_trial]

        study.requeue_trial(timed_out_trial)
        checkpoint_path.with_name(checkpoint_path.name + PARTIAL_SUFFIX).symlink_to("/dev/full")
        with pytest.raises(RunError, match=r"disk of .* is full: cannot write .*trial-1-"):
            run_unfinished_trials(run, study, tracker, deadline=math.inf)

    expected_outcomes = [
        (TrialState.COMPLETE, "", "FINISHED"),
        (TrialState.TIMED_OUT, "the time limit was reached", "KILLED"),
        (TrialState.DIVERGED, "not finite", "FAILED"),
        (TrialState.FAILED, "ValueError: injected exception", "FAILED"),
        (TrialState.FAILED, "allocate memory", "FAILED"),
        (TrialState.FAILED, "kept dying", "FAILED"),
    ]
    mlflow_runs = {r.data.tags.get("trial"): r for r in read_runs(tmp_path)[1]}
    for trial, (state, reason, mlflow_status) in zip(
        stored_study.trials.values(), expected_outcomes, strict=True
    ):
        assert (trial.state, mlflow_runs[str(trial.number)].info.status) == (state, mlflow_status)
        assert reason in trial.reason
    assert "injected exception" in mlflow_runs["3"].data.tags["reason"]
    assert len(stored_study.trials[5].attempts) == 2
    assert [trial.number for trial in get_top_trials(stored_study)] == [0]

    # The full disk aborts the search, but leaves the trial resumable.
    assert load_study(run).trials[1].state == TrialState.RUNNING
    assert checkpoint_path.exists()
    assert "reason" not in mlflow_runs["1"].data.tags and len(mlflow_runs) == 7


@pytest.mark.slow
def test_a_search_in_which_every_trial_diverges_stops_early_with_the_cause(blobs, tmp_path):
    command = [*build_search_command(blobs), "--trials", 500, "--set", "train.lr=1e30"]
    assert "The reference diverged" in run_module(*command, cwd=tmp_path, status=1).stderr
    _, mlflow_runs = read_runs(tmp_path)
    assert len(mlflow_runs) < 20 and {r.info.status for r in mlflow_runs} == {"FAILED"}


@pytest.mark.slow
def test_a_grid_completes_every_point_and_retries_a_failed_reference(blobs, tmp_path):
    space_file = tmp_path / "grid.yaml"
    space_file.write_text(
        "reference: {model.head: 'faults:FaultyHead', model.backbone: conv4_pooled}\n"
        f"grid: {{model.scale: [{fault_codes.TRANSIENT_EXCEPTION}, 1, 0.1, 0.01, 0.001]}}\n"
    )
    command = ["pipeline.search", "--space", space_file, "--data", blobs.path, "--out", "out"]
    command += format_set_options(QUICK_OVERRIDES)
    env = PLUGIN_ENVIRONMENT | {"FAULT_MARKER_FILE": str(tmp_path / "marker")}
    rejected = run_module(*command, "--trials", 3, cwd=tmp_path, env=env, status=2)
    assert "Remove --trials" in rejected.stderr

    assert "Retrying the reference" in run_module(*command, cwd=tmp_path, env=env).stderr
    result = read_result(tmp_path)
    assert [trial["state"] for trial in result["trials"]] == ["complete"] * 5
    assert len({trial["config"]["model.scale"] for trial in result["trials"]}) == 5
    assert result["reference"] and len(result["trials"][0]["starts"]) == 2
    assert [r.info.status for r in read_runs(tmp_path)[1]] == ["FINISHED"] * 6
