"""The body of `pipeline.search`: pre-training, trials, finalists and the test. Each can resume."""

import logging
import math
import time
from contextlib import closing
from dataclasses import replace
from typing import cast

from pipeline.core.cluster_info import ClusterInfo
from pipeline.core.devices import configure_training_process
from pipeline.core.errors import UserError
from pipeline.core.progress import Progress, format_duration
from pipeline.distributed.executor import Task, TaskContext
from pipeline.distributed.ray_executor import RayExecutor
from pipeline.planning.initial_trials import list_initial_params
from pipeline.planning.inputs import ResolvedInputs
from pipeline.planning.planner import get_final_seed_count, runs_trials_in_driver
from pipeline.planning.resources import (
    share_gpus,
)
from pipeline.planning.run_context import RunContext, open_run
from pipeline.planning.stage_budgets import get_pretraining_budget
from pipeline.reporting.console import RunOutcome
from pipeline.reporting.html_report import write_html_report
from pipeline.reporting.plan_summary import format_plan_summary
from pipeline.schemas.config import Config
from pipeline.schemas.result import SearchResultData, read_result, write_result
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialRecord, TrialState
from pipeline.tracking.tracker import Tracker
from pipeline.training.job import TrainingJob, list_pretraining_keys
from pipeline.training.pretrainer import needs_pretraining, pretrain_backbone
from pipeline.tuning.driver_trials import DriverTask, run_trials_in_driver
from pipeline.tuning.limits import SearchSchedule, TrialLimits, should_start_trial
from pipeline.tuning.runner import run_trials
from pipeline.tuning.searcher import StudySearcher
from pipeline.tuning.study import Study
from pipeline.tuning.study_storage import StudyStorage
from pipeline.tuning.training_task import TrainingTask
from pipeline.workflows.final_evaluation import create_result
from pipeline.workflows.final_training import run_final_training
from pipeline.workflows.finalists import select_best_trial, train_finalists, validate_finalists
from pipeline.workflows.nested_selection import apply_nested_score
from pipeline.workflows.prediction_times import add_prediction_times
from pipeline.workflows.search_callbacks import TrialCallbacks
from pipeline.workflows.search_executor import create_executor

logger = logging.getLogger(__name__)


def run_search_workflow(inputs: ResolvedInputs, cluster: ClusterInfo | None = None) -> RunOutcome:
    """Run or resume a search, on `cluster` or, if that is None, on this machine."""
    _validate_grid_request(inputs)
    configure_training_process()
    with closing(create_executor(inputs, cluster)) as executor, open_run(inputs, executor) as run:
        search = _Search(run, executor)
        with Tracker(run) as tracker:
            result = search.run(tracker)
            executor.close()
            tracker.finish_search(result)
    return RunOutcome(
        replace(run.inputs, space=run.plan.space), run.directory.path, result, tracker.get_url()
    )


def _validate_grid_request(inputs: ResolvedInputs) -> None:
    space, trial_count = inputs.space, inputs.request.trials
    if space.is_grid and trial_count not in (
        None,
        point_count := len(space.enumerate_grid_points()),
    ):
        raise UserError(
            f"{space.name} is a grid of {point_count} points, and runs each once. Remove --trials."
        )


def _run_pretraining(context: TaskContext) -> None:
    pretrain_backbone(context.job, context.device, context.set_status)


class _Search:
    """The work that remains of one search. The constructor validates it, and changes nothing."""

    def __init__(self, run: RunContext, executor: RayExecutor) -> None:
        self._run, self._executor, self._request = run, executor, run.inputs.request
        self._study = study = Study(StudyStorage(run.directory, run.plan.id), run.plan.space)
        self._seed_count = get_final_seed_count(run.inputs, run.allocation)
        self._pretraining_jobs = self._find_pretraining_jobs()
        self._schedule = self._create_schedule()
        self._retryable_trials = self._schedule.get_retryable_trials()
        has_unfinished = bool(study.get_trials(TrialState.RUNNING) or self._retryable_trials)
        self._has_trials_to_run = has_unfinished or should_start_trial(study, self._schedule.limits)
        self._stored_result = self._read_current_result()
        if not self._stored_result:
            self._schedule.check_time_limit()

    def _find_pretraining_jobs(self) -> list[TrainingJob]:
        space = self._run.plan.space
        all_values = space.enumerate_boundary_configs(list_pretraining_keys(space))
        jobs = (self._run.create_job(REFERENCE_TRIAL, Config.from_values(v)) for v in all_values)
        distinct_jobs = list({job.pretrained_path: job for job in jobs}.values())
        # Several pre-trainings keep their planned length, so that trials can compare them.
        time_budget = get_pretraining_budget(self._run) if len(distinct_jobs) == 1 else None
        return [
            replace(job, time_budget=time_budget) for job in distinct_jobs if needs_pretraining(job)
        ]

    def _create_schedule(self) -> SearchSchedule:
        return SearchSchedule(
            self._run, self._study, needs_pretraining=bool(self._pretraining_jobs)
        )

    def _read_current_result(self) -> SearchResultData | None:
        """Return the stored result, if this command would not change it."""
        directory, study = self._run.directory, self._study
        if (
            self._has_trials_to_run
            or study.get_user_attr("concluding")
            or not directory.is_complete()
        ):
            return None
        result = cast("SearchResultData", read_result(directory.result_file))
        if [t["state"] for t in result["trials"]] != [t.state for t in study.trials.values()]:
            return None
        return result if self._request.final_seeds in (None, result["final_seeds"]) else None

    def run(self, tracker: Tracker) -> SearchResultData:
        """Do the remaining work, and return the content of result.json."""
        run, study = self._run, self._study
        for trial in self._retryable_trials:
            study.requeue_trial(trial)
        for trial in study.trials.values():
            tracker.log_trial(trial)
        if self._stored_result:
            remedy = "Pass" if study.grid_points else "Extend it with a larger --trials, or pass"
            logger.info(
                f"{run.directory.path} is complete, with {len(study.trials)} trials. {remedy} a "
                "different --out."
            )
            return self._stored_result
        if self._request.trials:
            study.set_user_attr("trials", self._request.trials)
        if run.allocation.cluster_name:
            # The trials' time budget starts when the workers have started.
            run.executor.wait_for_workers()
            self._schedule = self._create_schedule()
        progress = Progress(self._request.start_time, self._schedule.estimate_end_time())
        run.executor.on_status = progress.set_status
        expected_seconds = progress.expected_end_time - time.time()
        logger.info(format_plan_summary(run, self._describe_work(), expected_seconds))
        with progress:
            run.executor.stage = "pre-training"
            run.executor.run_all([Task(_run_pretraining, job) for job in self._pretraining_jobs])
            run.directory.delete_pretraining_checkpoints()
            self._schedule.mark_pretraining_done()
            if self._has_trials_to_run:
                self._run_trials(tracker, progress)
            progress.expected_end_time = time.time() + self._schedule.seconds_after_trials
            result = self._evaluate_finalists(progress)
            result = apply_nested_score(run, result, study.trials.values())
            add_prediction_times(run, result)
            result["finished"] = time.time()
            result["seconds"] = result["finished"] - self._request.start_time
        write_html_report(run, result, list(study.trials.values()))
        write_result(run.directory.result_file, result)
        study.set_user_attr("concluding", False)
        return result

    def _describe_work(self) -> str:
        count = self._schedule.limits.trial_count or "until time is up,"
        episodes = self._run.plan.reference_config.train.episodes
        length = f"{episodes:,}" if self._study.grid_points else f"up to {episodes:,}"
        concurrency = self._run.allocation.max_concurrent_trials
        training = f"of {length} episodes" if episodes else "without training"
        work = f"{count} trials {training}, {concurrency} at a time"
        if self._study.trials:
            work += f" (resuming after {len(self._study.trials)})"
        if self._seed_count:
            work += f"; finalists retrained with {self._seed_count} seeds"
        if seconds := self._run.plan.estimate.final_training:
            work += f"; then about {format_duration(seconds)} to train the winner again"
        return work

    def _run_trials(self, tracker: Tracker, progress: Progress) -> None:
        study, limits = self._study, self._schedule.limits
        callbacks = TrialCallbacks(self._run, study, self._schedule, tracker, progress)

        def run_with_limits(limits: TrialLimits) -> None:
            while True:
                trials_per_gpu = self._run.allocation.trials_per_gpu
                searcher = StudySearcher(
                    study,
                    limits,
                    self._create_trial_task,
                    callbacks.on_trial_change,
                    shares_gpus=trials_per_gpu > 1,
                )
                run_trials(self._executor, searcher, callbacks.on_heartbeat)
                if not searcher.needs_more_gpu_memory:
                    return
                self._executor.allocation = share_gpus(
                    self._run.inputs, self._run.allocation, trials_per_gpu // 2
                )
                progress.log_event(
                    f"A trial ran out of GPU memory with {trials_per_gpu} trials per GPU. "
                    f"Resuming it with {trials_per_gpu // 2}"
                )

        progress.start_stage("Starting trials")
        if runs_trials_in_driver(self._run.inputs, self._run.allocation):
            self._run_trials_in_driver(callbacks)
            return
        run_with_limits(limits)
        if limits.trial_count is None:
            study.set_user_attr("trials", len(study.trials))
        reference = study.trials[REFERENCE_TRIAL]
        if reference.state == TrialState.FAILED and study.get_trials(TrialState.COMPLETE):
            # Concurrent trials may have used its memory, and the comparison needs it.
            progress.start_stage("Retrying the reference alone")
            study.requeue_trial(reference)
            run_with_limits(replace(limits, trial_count=len(study.trials)))

    def _run_trials_in_driver(self, callbacks: TrialCallbacks) -> None:
        run, limits = self._run, self._schedule.limits

        def create_task(trial: TrialRecord, deadline: float) -> DriverTask:
            return DriverTask(run.create_job(trial.number, trial.config))

        # The features of the initial trials have been computed, which was nearly all of their cost.
        initial_count = min(len(list_initial_params(run.plan.space)), limits.trial_count or 1)
        for stage_limits in replace(limits, trial_count=initial_count, deadline=math.inf), limits:
            run_trials_in_driver(
                StudySearcher(self._study, stage_limits, create_task, callbacks.on_trial_change)
            )

    def _create_trial_task(self, trial: TrialRecord, deadline: float) -> TrainingTask:
        job = self._run.create_job(trial.number, trial.config)
        thread_count = self._run.allocation.cpus_per_trial
        return TrainingTask(self._executor.package_job(job, thread_count), deadline)

    def _evaluate_finalists(self, progress: Progress) -> SearchResultData:
        run, study = self._run, self._study
        attempts = (attempt for trial in study.trials.values() for attempt in trial.attempts)
        run.executor.used_devices["trials"] = {
            attempt.device for attempt in attempts if attempt.device
        }
        jobs = train_finalists(run, study, self._seed_count, progress)
        progress.start_stage("Scoring the finalists on the final validation data")
        finalists = validate_finalists(run, jobs)
        final_job = None
        if run.plan.estimate.final_training:
            final_job = run_final_training(run, study, finalists[0].number, progress)
        progress.start_stage("Scoring the winner and the reference on the test data")
        test_evaluation_count = self._record_test_evaluation()
        # Until result.json is written, best/ may not be the model that the old result describes.
        study.set_user_attr("concluding", True)
        selection = select_best_trial(run, finalists, final_job)
        return {
            **create_result(run, selection.best, test_evaluation_count),
            "winning_trial": selection.winning_trial,
            "reference": selection.reference,
            "difference": selection.difference,
            "finalists": selection.finalists,
            "final_seeds": self._seed_count,
            "trials": [trial.to_result_entry() for trial in study.trials.values()],
        }

    def _record_test_evaluation(self) -> int:
        """Count the evaluation beforehand, so that a crash cannot hide it. Repeats count once."""
        study = self._study
        evaluations = study.get_user_attr("test_looks") or []
        current = [len(study.trials), len(study.get_trials(TrialState.COMPLETE)), self._seed_count]
        if current not in evaluations:
            study.set_user_attr("test_looks", evaluations := [*evaluations, current])
        return len(evaluations)
