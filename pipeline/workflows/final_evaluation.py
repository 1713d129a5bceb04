"""The last stage of a search or a training: final validation, the test, and the saved model."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, cast

from data_prep import Split
from pipeline.data.episodes import EpisodeShard
from pipeline.data.images import PIXEL_RANGE
from pipeline.distributed.executor import Task, TaskContext
from pipeline.evaluation.contamination import get_contamination_warning
from pipeline.evaluation.scores import Score
from pipeline.models.serialization import save_model
from pipeline.planning.run_context import RunContext
from pipeline.reporting.suspect_labels import write_suspect_labels
from pipeline.schemas.model_metadata import ModelMetadata
from pipeline.schemas.result import BestModelEntry, ImageReview, ModelEntry, RunResult
from pipeline.training.job import TrainingJob
from pipeline.training.protocols import create_protocol
from pipeline.training.protocols.base import FinalModel
from pipeline.training.trained_config import read_trained_config


@dataclass(frozen=True)
class Candidate:
    """A trained model, with the score that selects it."""

    job: TrainingJob
    validation: Score


def _score_validation(shard: EpisodeShard, context: TaskContext) -> Score:
    return create_protocol(context.job).score_validation(context.device, shard)


def _score_test(shard: EpisodeShard, context: TaskContext) -> Score:
    assert context.test_split is not None
    return create_protocol(context.job).score_test(context.test_split, context.device, shard)


def _score_other_shot(context: TaskContext) -> Score | None:
    assert context.test_split is not None
    return create_protocol(context.job).score_other_shot(context.test_split, context.device)


def _fit_final_model(test_score: Score, context: TaskContext) -> FinalModel:
    return create_protocol(context.job).fit_final_model(test_score, context.device)


def validate_jobs(run: RunContext, jobs: Sequence[TrainingJob]) -> list[Candidate]:
    """Score each finished job on the final validation data."""
    run.executor.stage = "final validation"
    return list(map(Candidate, jobs, _score_jobs(run, _score_validation, jobs)))


def score_on_test(run: RunContext, candidates: Sequence[Candidate]) -> list[Score]:
    """Score each candidate on the test data."""
    return score_jobs_on_test(run, [candidate.job for candidate in candidates])


def score_jobs_on_test(run: RunContext, jobs: Sequence[TrainingJob]) -> list[Score]:
    """Score each finished job on the test data."""
    run.executor.stage = "test"
    return _score_jobs(run, _score_test, jobs, run.inputs.dataset.split("test"))


def _score_jobs(
    run: RunContext,
    score_shard: Callable[[EpisodeShard, TaskContext], Score],
    jobs: Sequence[TrainingJob],
    test_split: Split | None = None,
) -> list[Score]:
    """Score `jobs`, dividing each one's episodes if there are fewer jobs than GPUs."""
    protocol = create_protocol(jobs[0])
    worker_count = run.executor.worker_count if run.allocation.gpu_count else 1
    shard_count = min(math.ceil(worker_count / len(jobs)), protocol.max_shard_count)
    tasks = [
        Task(partial(score_shard, EpisodeShard(index, shard_count)), job, test_split)
        for job in jobs
        for index in range(shard_count)
    ]
    return list(map(protocol.merge_scores, batched(run.executor.run_all(tasks), shard_count)))


def create_model_entry(run: RunContext, candidate: Candidate, test_score: Score) -> ModelEntry:
    """Return the fields of result.json that describe any tested model."""
    config = read_trained_config(candidate.job)
    return {
        "config": config.to_values(),
        "validation": candidate.validation.summarize(),
        "test": test_score.summarize(),
        "contaminated": get_contamination_warning(config, run.inputs.dataset.name),
    }


def save_best_model(run: RunContext, candidate: Candidate, test_score: Score) -> BestModelEntry:
    """Calibrate and save the candidate as `best/`, and return its entry in result.json."""
    job, dataset = candidate.job, run.inputs.dataset
    tasks: list[Task[Any]] = [
        Task(partial(_fit_final_model, test_score), job),
        Task(_score_other_shot, job, dataset.split("test")),
    ]
    model, other_shot = cast("tuple[FinalModel, Score | None]", run.executor.run_all(tasks))
    _write_model(run, job, model, run.directory.best_model_directory)
    if model.review:
        write_suspect_labels(run, model.review["suspect_labels"])
    review: ImageReview = model.review or {}
    return {
        **create_model_entry(run, candidate, test_score),
        **review,
        "other_shot": other_shot.summarize() if other_shot else None,
        "confusions": test_score.find_confusions(),
        "calibration": model.calibration,
        "validation_episodes": candidate.validation.to_validation_episodes(
            run.inputs.validation_digest
        ),
    }


def save_models(run: RunContext, models: Sequence[tuple[TrainingJob, Score, Path]]) -> None:
    """Calibrate and save finished jobs, each given with its test score and its directory."""
    tasks = [Task(partial(_fit_final_model, score), job) for job, score, _ in models]
    for index, outcome in run.executor.iter_outcomes(tasks):
        if isinstance(outcome, Exception):
            raise outcome
        job, _, directory = models[index]
        _write_model(run, job, outcome, directory)


def _write_model(run: RunContext, job: TrainingJob, model: FinalModel, directory: Path) -> None:
    dataset = run.inputs.dataset
    metadata = ModelMetadata(
        config=read_trained_config(job),
        channels=dataset.channels,
        preprocessing=dataset.preprocessing | {"pixel_range": PIXEL_RANGE},
        dataset=run.plan.dataset,
        train_classes=list(job.train_split.classes),
        calibration=model.calibration,
    )
    save_model(directory, model.state_dict, metadata, model.support)


def create_result(run: RunContext, best: BestModelEntry, test_evaluation_count: int) -> RunResult:
    """Return the fields of result.json that a search and a training share."""
    return {
        "space": run.plan.space.name,
        "searched": list(run.plan.space.parameters),
        "dataset": run.plan.dataset,
        "protocol": create_protocol(run.create_job(0, run.plan.reference_config)).name,
        "hardware": run.allocation.describe(),
        "devices": {stage: sorted(names) for stage, names in run.executor.used_devices.items()},
        "seconds": time.time() - run.inputs.request.start_time,
        "finished": time.time(),
        "test_looks": test_evaluation_count,
        "best": best,
    }
