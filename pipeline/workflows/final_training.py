"""Training the winning configuration again, on all cores, for the time that remains."""

import logging
import time
from dataclasses import replace

from pipeline.core.errors import DivergedError
from pipeline.core.progress import Progress, format_duration
from pipeline.distributed.executor import Task, TaskContext
from pipeline.planning.run_context import RunContext
from pipeline.planning.stage_budgets import get_last_training_budget
from pipeline.schemas.trial import REFERENCE_TRIAL
from pipeline.training.checkpoint import is_final_checkpoint
from pipeline.training.job import TrainingJob
from pipeline.training.protocols import create_trainer
from pipeline.tuning.study import Study

# A training that is not this much longer than the trial would gain nothing.
_MIN_LENGTH_RATIO = 1.25
# The final model's validation, calibration and two tests, and its trial's test, in units of a test.
_SCORING_COST_IN_TESTS = 3.6


def run_final_training(
    run: RunContext, study: Study, trial_number: int, progress: Progress
) -> TrainingJob | None:
    """Train a trial's configuration from its pre-trained backbone, for the time that remains.

    The study records that it has started, so that a resumed search continues the same training.

    Returns:
        The finished job, or None if it diverged or the time allows no more than the trial had.
    """
    trial, estimate = study.trials[trial_number], run.plan.estimate
    scoring_seconds = _estimate_scoring_seconds(run, study, trial_number)
    seconds = get_last_training_budget(run, estimate.final_training, scoring_seconds)
    run.executor.stage = "final training"
    planned_counts: dict[str, int] = study.get_user_attr("final_episodes") or {}
    if str(trial_number) not in planned_counts:
        length_ratio = run.allocation.parallel_speedup * seconds / trial.seconds
        if length_ratio < _MIN_LENGTH_RATIO:
            return None
        planned_counts[str(trial_number)] = int(length_ratio * trial.config.train.episodes)
        study.set_user_attr("final_episodes", planned_counts)
    config = trial.config.with_values({"train.episodes": planned_counts[str(trial_number)]})
    job = run.create_job(trial_number, config)
    checkpoint_path = job.checkpoint_path.with_suffix(".final.pt")
    job = replace(job, checkpoint_path=checkpoint_path, time_budget=seconds)
    if not is_final_checkpoint(job.checkpoint_path):
        progress.expected_end_time = time.time() + seconds + scoring_seconds
        progress.start_stage(f"Training trial {trial_number} again, for {format_duration(seconds)}")
        try:
            run.executor.run(Task(train_to_completion, job))
        except DivergedError as error:
            progress.log_event(f"The trial's own model will be saved: {error}", logging.WARNING)
            return None
    return job


def _estimate_scoring_seconds(run: RunContext, study: Study, trial_number: int) -> float:
    """Return the duration of the scoring that follows the final training of a trial."""
    test_count = _SCORING_COST_IN_TESTS
    if trial_number != REFERENCE_TRIAL and (seconds := study.trials[REFERENCE_TRIAL].seconds):
        # The winner may be slower than the reference, which is then tested too.
        test_count = test_count * max(1, study.trials[trial_number].seconds / seconds) + 1
    return test_count * run.plan.estimate.reference_test


def train_to_completion(context: TaskContext) -> None:
    """Train the context's job to its end, resuming from its checkpoint."""
    trainer = create_trainer(context.job, context.device)
    for record in trainer.iter_validations():
        accuracy = record.metrics["val_accuracy"]
        context.set_status(
            f"Episode {record.episode:,} of {trainer.total_steps:,}: validation {accuracy:.2f}%"
        )
