"""The body of `pipeline.train`: one training of a space's reference, without Ray."""

import logging
import time
from dataclasses import replace
from typing import cast

import torch

from pipeline.core.devices import configure_training_process, describe_device
from pipeline.core.progress import Progress
from pipeline.distributed.executor import LocalExecutor
from pipeline.planning.inputs import ResolvedInputs
from pipeline.planning.resources import allocate_local_resources
from pipeline.planning.run_context import RunContext, open_run
from pipeline.planning.stage_budgets import (
    get_last_training_budget,
    get_pretraining_budget,
    is_timed,
)
from pipeline.reporting.console import RunOutcome
from pipeline.reporting.plan_summary import format_plan_summary
from pipeline.schemas.result import TrainingResult, read_result, write_result
from pipeline.schemas.trial import REFERENCE_TRIAL
from pipeline.schemas.validation_record import ValidationRecord
from pipeline.tracking.tracker import Tracker
from pipeline.training.pretrainer import needs_pretraining, pretrain_backbone
from pipeline.training.protocols import create_trainer
from pipeline.training.trainer import Trainer
from pipeline.workflows.final_evaluation import (
    create_result,
    save_best_model,
    score_on_test,
    validate_jobs,
)

logger = logging.getLogger(__name__)


def run_training_workflow(inputs: ResolvedInputs) -> RunOutcome:
    """Run or resume a training in this process."""
    configure_training_process()
    executor = LocalExecutor(allocate_local_resources(inputs))
    with open_run(inputs, executor) as run, Tracker(run) as tracker:
        if run.directory.is_complete():
            logger.info(
                f"{run.directory.path} is complete. For a new training, pass a different --out."
            )
            result = cast("TrainingResult", read_result(run.directory.result_file))
        else:
            result = _train_and_evaluate(run, tracker)
            write_result(run.directory.result_file, result)
        tracker.finish_training(result)
    return RunOutcome(run.inputs, run.directory.path, result, tracker.get_url())


def _train_and_evaluate(run: RunContext, tracker: Tracker) -> TrainingResult:
    config, estimate = run.plan.reference_config, run.plan.estimate
    job, device = run.create_job(REFERENCE_TRIAL, config), torch.device(run.allocation.device_type)
    expected_seconds = estimate.reference_trial + estimate.scoring
    expected_seconds += estimate.pretraining if needs_pretraining(job) else 0
    has_timed_episodes = is_timed(run, "train.episodes")
    work = f"{'about ' * has_timed_episodes}{config.train.episodes:,} episodes"
    logger.info(format_plan_summary(run, work, expected_seconds))
    with Progress(run.inputs.request.start_time, time.time() + expected_seconds) as progress:
        run.executor.used_devices["training"].add(describe_device(device))
        pretraining_job = replace(job, time_budget=get_pretraining_budget(run))
        pretrain_backbone(pretraining_job, device, progress.set_status)
        if has_timed_episodes:
            seconds = get_last_training_budget(run, estimate.reference_trial, estimate.scoring)
            job = replace(job, time_budget=seconds)
        records = _run_episodes(create_trainer(job, device), estimate.scoring, tracker, progress)
        progress.start_stage("Scoring on the validation and test data")
        (candidate,) = validate_jobs(run, [job])
        (test_score,) = score_on_test(run, [candidate])
        best = save_best_model(run, candidate, test_score)
    return {
        **create_result(run, best, test_evaluation_count=1),
        "reports": [record.to_json() for record in records],
    }


def _run_episodes(
    trainer: Trainer, scoring_seconds: float, tracker: Tracker, progress: Progress
) -> list[ValidationRecord]:
    first_step, start_time = trainer.step, time.time()

    def update_progress(step: int) -> None:
        step_seconds = (time.time() - start_time) / (step - first_step)
        remaining_seconds = step_seconds * (trainer.total_steps - step) + scoring_seconds
        progress.expected_end_time = time.time() + remaining_seconds
        progress.set_status(f"Episode {step:,} of {trainer.total_steps:,}")

    trainer.on_progress = update_progress
    records = []
    for record in trainer.iter_validations():
        records.append(record)
        tracker.log_validations(records)
        progress.log_event(
            f"Episode {record.episode:,}: loss {record.metrics['train_loss']:.3f}, "
            f"validation {record.metrics['val_accuracy']:.2f}%"
        )
    return records
