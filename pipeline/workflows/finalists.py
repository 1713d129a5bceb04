"""Retraining the best trials, selecting the winner, and testing it beside the reference."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from statistics import fmean
from typing import NamedTuple, cast

from pipeline.core.errors import RunError, is_out_of_memory
from pipeline.core.progress import Progress
from pipeline.distributed.executor import Task
from pipeline.evaluation.scores import CrossValidationScore, Score, compare_scores
from pipeline.planning.budget import FINALIST_COUNT
from pipeline.planning.run_context import RunContext
from pipeline.schemas.result import (
    BestModelEntry,
    FinalistEntry,
    GridPointEntry,
    ModelEntry,
    PairedDifference,
)
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialRecord, TrialState
from pipeline.training.checkpoint import is_final_checkpoint
from pipeline.training.job import TrainingJob
from pipeline.tuning.study import Study
from pipeline.tuning.training_task import make_error_message
from pipeline.workflows.final_evaluation import (
    Candidate,
    create_model_entry,
    save_best_model,
    save_models,
    score_on_test,
    validate_jobs,
)
from pipeline.workflows.final_training import train_to_completion


@dataclass(frozen=True)
class Finalist:
    """A trial's configuration, with one candidate per training seed."""

    number: int
    candidates: Sequence[Candidate]

    @property
    def validation_scores(self) -> list[Score]:
        return [candidate.validation for candidate in self.candidates]

    @property
    def mean_score(self) -> float:
        return fmean(score.mean for score in self.validation_scores)

    @property
    def log_loss(self) -> float | None:
        """The value that selects under `eval.selection=nested`, and otherwise None."""
        if not self.candidates[0].job.config.eval.is_nested:
            return None
        return fmean(cast("CrossValidationScore", s).log_loss for s in self.validation_scores)

    @property
    def best_seed_index(self) -> int:
        means = [score.mean for score in self.validation_scores]
        return means.index(max(means))


class Selection(NamedTuple):
    """The fields of result.json that `select_best_trial` determines."""

    best: BestModelEntry
    winning_trial: ModelEntry | None
    reference: ModelEntry | None
    difference: PairedDifference | None
    finalists: list[FinalistEntry]


def get_top_trials(study: Study) -> list[TrialRecord]:
    """Return the best complete trials and the reference, best first.

    For a grid, and for nested selection, which does not rank by this score, return all.
    """
    complete = sorted(
        study.get_trials(TrialState.COMPLETE), key=lambda t: (-(t.score or 0), t.number)
    )
    return [
        trial
        for rank, trial in enumerate(complete)
        if rank < FINALIST_COUNT or study.is_required(trial.number) or trial.config.eval.is_nested
    ]


def train_finalists(
    run: RunContext, study: Study, seed_count: int, progress: Progress
) -> dict[int, list[TrainingJob]]:
    """Return each finalist's finished jobs by trial number, training any that are not finished.

    Raises:
        RunError: If no finalist has a model.
    """
    # New seeds replace the trial's own, whose score is biased upward by the selection.
    seed_offsets = range(1, seed_count + 1) if seed_count else [0]
    jobs = {
        trial.number: [
            run.create_job(
                trial.number, trial.config.with_values({"seed": trial.config.seed + offset})
            )
            for offset in seed_offsets
        ]
        for trial in get_top_trials(study)
    }
    unfinished = [
        (number, job)
        for number, trial_jobs in jobs.items()
        for job in trial_jobs
        if not is_final_checkpoint(job.checkpoint_path)
    ]
    if unfinished:
        names = ", ".join(job.checkpoint_path.name for _, job in unfinished)
        progress.start_stage(
            f"Retraining {len(jobs)} finalists with {seed_count} new seeds"
            if seed_count
            else f"Retraining for corrupt or missing checkpoints: {names}"
        )
    for index, error in _retrain_jobs(run, [job for _, job in unfinished]).items():
        message, (number, _) = make_error_message(error), unfinished[index]
        if "abort" in message:
            raise RunError(message["abort"])
        if jobs.pop(number, None):
            event = f"Retraining failed for trial {number}, which cannot win: {message['reason']}"
            progress.log_event(event, logging.WARNING)
    if not jobs:
        raise _make_no_model_error(study)
    run.directory.delete_fallback_checkpoints(jobs)
    return jobs


def _retrain_jobs(run: RunContext, jobs: Sequence[TrainingJob]) -> dict[int, Exception]:
    """Train `jobs` concurrently, and return the error of each that failed, by its index."""
    run.executor.stage = "retraining"
    tasks = [Task(train_to_completion, job) for job in jobs]
    errors = dict(run.executor.iter_outcomes(tasks, trial_sized=True))
    if run.allocation.trials_per_gpu > 1:
        retried = [index for index, error in errors.items() if error and is_out_of_memory(error)]
        for position, error in run.executor.iter_outcomes([tasks[index] for index in retried]):
            errors[retried[position]] = error
    return {index: error for index, error in errors.items() if error is not None}


def _make_no_model_error(study: Study) -> RunError:
    reference = study.trials[REFERENCE_TRIAL]
    cause = "Retraining failed for every finalist."
    if reference.reason:
        cause = f"The reference {reference.state}: {reference.reason}."
    return RunError(
        f"none of the {len(study.trials)} trials produced a model. {cause} Fix that, then increase "
        "--trials or pass a different --out."
    )


def validate_finalists(run: RunContext, jobs: dict[int, list[TrainingJob]]) -> list[Finalist]:
    """Score all jobs on the final validation data, and return the finalists, best first."""
    candidates = iter(validate_jobs(run, [job for seeds in jobs.values() for job in seeds]))
    finalists = [Finalist(number, [next(candidates) for _ in jobs[number]]) for number in jobs]
    # The reference has the lowest number, so it wins ties.
    finalists.sort(
        key=lambda finalist: (finalist.log_loss or 0, -finalist.mean_score, finalist.number)
    )
    if run.plan.estimate.final_training and (reference := _find_reference(finalists)):
        # A short trial's small lead says little about a long training.
        finalists.sort(key=lambda finalist: _get_evidence_rank(finalist, reference))
    return finalists


def _find_reference(finalists: Sequence[Finalist]) -> Finalist | None:
    return next((finalist for finalist in finalists if finalist.number == REFERENCE_TRIAL), None)


def _get_evidence_rank(finalist: Finalist, reference: Finalist) -> int:
    """Return 0 if `finalist` is significantly above `reference`, 1 if it is it, and otherwise 2."""
    if finalist is reference:
        return 1
    difference = compare_scores(finalist.validation_scores, reference.validation_scores)
    return 0 if difference["mean"] > (difference["class_ci95"] or difference["ci95"]) else 2


def select_best_trial(
    run: RunContext, finalists: Sequence[Finalist], final_job: TrainingJob | None = None
) -> Selection:
    """Test the first of `finalists` and the reference, and save the best model.

    That is the model of `final_job`, the winner's longer training, unless it validates worse.
    In a grid, every finalist is tested and saved.
    """
    winner, reference = finalists[0], _find_reference(finalists)
    tested = [winner] if reference is None or reference is winner else [winner, reference]
    compared_count = len(tested)
    if run.plan.space.is_grid:
        tested += [finalist for finalist in finalists[1:] if finalist is not reference]
    winner_validation = winner.candidates[winner.best_seed_index].validation.mean
    longer = validate_jobs(run, [final_job]) if final_job else []
    longer = [candidate for candidate in longer if candidate.validation.mean >= winner_validation]
    candidates = [candidate for finalist in tested for candidate in finalist.candidates]
    remaining_scores = iter(score_on_test(run, candidates + longer))
    scores = [list(islice(remaining_scores, len(finalist.candidates))) for finalist in tested]
    entries = list(map(partial(_create_tested_entry, run), tested, scores))
    if longer:
        score = next(remaining_scores)
        best = save_best_model(run, longer[0], score)
        best["test_by_seed"] = [score.mean]
    else:
        index = winner.best_seed_index
        best = save_best_model(run, winner.candidates[index], scores[0][index])
        best["test_by_seed"] = entries[0]["test_by_seed"]
    best["number"] = winner.number
    reference_entry = best if reference is winner and not longer else entries[compared_count - 1]
    finalist_entries = [_create_finalist_entry(finalist, reference) for finalist in finalists]
    if run.plan.space.is_grid:
        point_fields = _save_grid_points(run, tested, scores)
        for entry in finalist_entries:
            entry["point"] = point_fields[entry["number"]]
    return Selection(
        best=best,
        winning_trial=entries[0] if longer else None,
        reference=reference_entry if reference else None,
        difference=compare_scores(*scores[:2]) if compared_count > 1 else None,
        finalists=finalist_entries,
    )


def _save_grid_points(
    run: RunContext, points: Sequence[Finalist], scores: Sequence[list[Score]]
) -> dict[int, GridPointEntry]:
    """Save each point's best seed, except for the first point's, which is the saved winner."""
    scores_by_number = {point.number: s for point, s in zip(points, scores, strict=True)}
    reference_scores = scores_by_number.get(REFERENCE_TRIAL)
    entries: dict[int, GridPointEntry] = {}
    models = []
    for point, point_scores in zip(points, scores, strict=True):
        index, directory = point.best_seed_index, run.directory.best_model_directory
        if point is not points[0]:
            directory = run.directory.grid_directory / f"trial-{point.number}"
            models.append((point.candidates[index].job, point_scores[index], directory))
        difference = None
        if reference_scores and point.number != REFERENCE_TRIAL:
            difference = compare_scores(point_scores, reference_scores)
        entries[point.number] = {
            "test": point_scores[index].summarize(),
            "test_by_seed": [score.mean for score in point_scores],
            "difference": difference,
            "model": directory.relative_to(run.directory.path.resolve()).as_posix(),
        }
    # An earlier command may have had other seeds, and another winner.
    shutil.rmtree(run.directory.grid_directory, ignore_errors=True)
    save_models(run, models)
    return entries


def _create_tested_entry(run: RunContext, finalist: Finalist, scores: list[Score]) -> ModelEntry:
    index = finalist.best_seed_index
    entry = create_model_entry(run, finalist.candidates[index], scores[index])
    entry["number"], entry["test_by_seed"] = finalist.number, [score.mean for score in scores]
    return entry


def _create_finalist_entry(finalist: Finalist, reference: Finalist | None) -> FinalistEntry:
    difference = None
    if reference is not None and finalist is not reference:
        difference = compare_scores(finalist.validation_scores, reference.validation_scores)
    return {
        "number": finalist.number,
        "score": finalist.mean_score,
        "log_loss": finalist.log_loss,
        "difference": difference,
    }
