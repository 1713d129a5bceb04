"""Retraining a comparison's winners with several seeds, and saving and testing their models."""

import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from data_prep import Dataset
from pipeline.core.cluster_info import ClusterInfo
from pipeline.core.errors import DivergedError, RunError
from pipeline.core.progress import Progress
from pipeline.distributed.executor import Task, TaskContext
from pipeline.evaluation.scores import score_split
from pipeline.planning.comparison_inputs import ComparisonInputs, get_test_split
from pipeline.planning.comparison_plan import get_retraining_ratio
from pipeline.planning.comparison_schedule import RetrainingBudget
from pipeline.planning.inputs import ResolvedInputs
from pipeline.planning.run_context import RunContext, open_run
from pipeline.planning.stage_budgets import is_timed
from pipeline.prediction.channel_conversion import convert_split_channels
from pipeline.schemas.comparison import CellDirectory, CellRecord
from pipeline.schemas.config import Config
from pipeline.training.checkpoint import is_final_checkpoint
from pipeline.training.job import TrainingJob
from pipeline.training.pretrainer import pretrain_backbone
from pipeline.training.trainer import load_trained_models
from pipeline.workflows.final_evaluation import save_models, score_jobs_on_test
from pipeline.workflows.final_training import train_to_completion
from pipeline.workflows.search_executor import create_executor

logger = logging.getLogger(__name__)


def list_seeds(config: Config, seed_count: int) -> list[int]:
    """Return new seeds for `config`. The score of its own seed is biased by the selection."""
    return list(range(config.seed + 1, config.seed + 1 + seed_count))


@contextmanager
def measure_cell_time(
    record: CellRecord, directory: CellDirectory, field_name: str
) -> Iterator[None]:
    """Add the context's wall time to a field of `record` and store it, even after an error."""
    start_time = time.time()
    try:
        yield
    finally:
        setattr(record, field_name, getattr(record, field_name) + time.time() - start_time)
        record.write(directory.record_file)


class _SeedTiming(NamedTuple):
    """The Unix time at which a seed's training ends, and the stages that are fitted to it."""

    deadline: float
    pretraining_fraction: float
    has_timed_pretraining: bool
    has_timed_episodes: bool


class SeedRunner:
    """Brings one cell's models and scores up to date with its search's winner.

    Args:
        comparison: Gives the number of seeds and the datasets.
        search_inputs: The inputs of the cell's finished search.
        directory: The cell's directory.
        config: The winner, with the comparison's `eval.test_episodes`.
        cluster: The cluster whose head this is, if any.
        budget: The time for each seed. None keeps the lengths of `config`.
    """

    def __init__(
        self,
        comparison: ComparisonInputs,
        search_inputs: ResolvedInputs,
        directory: CellDirectory,
        config: Config,
        cluster: ClusterInfo | None,
        budget: RetrainingBudget | None = None,
    ) -> None:
        self._inputs, self._directory, self._config = search_inputs, directory, config
        self._cluster, self._comparison, self._budget = cluster, comparison, budget
        self._datasets = [comparison.dataset, *comparison.other_datasets]
        self._seeds = list_seeds(config, comparison.request.seed_count)
        self._record = CellRecord.read(directory.record_file)

    def complete_seeds(self) -> CellRecord:
        """Do the remaining work, and return the cell's record.

        Raises:
            RunError: If the training diverged with every seed.
        """
        record = self._record
        if record.config != self._config:
            # The search was extended, and has another winner.
            for seed in list(record.seeds):
                self._discard_results(seed)
            if self._directory.retraining.path.exists():
                shutil.rmtree(self._directory.retraining.path)
            record.config = self._config
            record.write(self._directory.record_file)
        if any(map(self._is_unfinished, self._seeds)):
            with measure_cell_time(record, self._directory, "retraining_seconds"):
                self._finish_seeds()
        if all(record.seeds[seed]["diverged"] for seed in self._seeds):
            raise RunError(
                f"the winner diverged with all {len(self._seeds)} seeds. Increase --seeds, or "
                "remove its space from --spaces."
            )
        return record

    def _is_unfinished(self, seed: int) -> bool:
        if (seed_record := self._record.seeds.get(seed)) is None:
            return True
        has_scores = all(d.fingerprint in seed_record["accuracies"] for d in self._datasets)
        has_model = self._directory.get_model_directory(seed).exists()
        return not (seed_record["diverged"] or (has_scores and has_model))

    def _discard_results(self, seed: int) -> None:
        self._record.seeds.pop(seed, None)
        self._record.write(self._directory.record_file)
        if (model_directory := self._directory.get_model_directory(seed)).exists():
            shutil.rmtree(model_directory)

    def _finish_seeds(self) -> None:
        with (
            closing(create_executor(self._inputs, self._cluster)) as executor,
            open_run(self._inputs, executor) as search_run,
        ):
            run = replace(search_run, directory=self._directory.retraining)
            jobs = [
                run.create_job(0, self._config.with_values({"seed": seed, "pretrain.seed": seed}))
                for seed in filter(self._is_unfinished, self._seeds)
            ]
            ratio = get_retraining_ratio(len(jobs), executor.worker_count)
            with Progress(
                time.time(), time.time() + ratio * self._record.search_seconds
            ) as progress:
                jobs = self._train_jobs(run, jobs, progress)
            self._save_and_test(run, jobs)
        for dataset in self._comparison.other_datasets:
            self._test_on_other_dataset(dataset, jobs)

    def _train_jobs(
        self, run: RunContext, jobs: Sequence[TrainingJob], progress: Progress
    ) -> list[TrainingJob]:
        """Train the jobs that are unfinished, and return all that have not diverged."""
        unfinished = [job for job in jobs if not is_final_checkpoint(job.checkpoint_path)]
        for job in unfinished:
            # On a GPU, training again may not give the weights that were tested.
            self._discard_results(job.config.seed)
        if unfinished:
            seeds = ", ".join(str(job.config.seed) for job in unfinished)
            progress.start_stage(f"Retraining the winner with the seeds {seeds}")
        run.executor.stage, run.executor.on_status = "retraining", progress.set_status
        tasks = [
            Task(partial(_pretrain_and_train, self._get_seed_timing(run, index)), job)
            for index, job in enumerate(unfinished)
        ]
        for index, error in run.executor.iter_outcomes(tasks):
            seed = unfinished[index].config.seed
            if isinstance(error, DivergedError):
                progress.log_event(f"Seed {seed} is excluded: {error}", logging.WARNING)
                self._record.seeds[seed] = {"diverged": True, "accuracies": {}}
            elif error:
                raise error
            else:
                progress.log_event(f"Seed {seed} is trained")
        run.directory.delete_fallback_checkpoints([0])
        run.directory.delete_pretraining_checkpoints()
        return [job for job in jobs if self._is_unfinished(job.config.seed)]

    def _get_seed_timing(self, run: RunContext, job_index: int) -> _SeedTiming | None:
        """Return the timing of a job that is submitted now, or None if it keeps its lengths."""
        if self._budget is None or self._budget.fits_winner:
            return None
        round_count = 1 + job_index // run.executor.worker_count
        return _SeedTiming(
            deadline=time.time() + round_count * self._budget.seconds_per_seed,
            pretraining_fraction=self._budget.pretraining_fraction,
            has_timed_pretraining=is_timed(run, "pretrain.epochs"),
            has_timed_episodes=is_timed(run, "train.episodes"),
        )

    def _save_and_test(self, run: RunContext, jobs: Sequence[TrainingJob]) -> None:
        directories = [self._directory.get_model_directory(job.config.seed) for job in jobs]
        pending = [
            (job, directory)
            for job, directory in zip(jobs, directories, strict=True)
            if not (directory.exists() and self._has_score(job, self._comparison.dataset))
        ]
        if not pending:
            return
        logger.info(f"Testing on {self._config.eval.test_episodes:,} episodes")
        scores = score_jobs_on_test(run, [job for job, _ in pending])
        save_models(
            run, [(job, score, path) for (job, path), score in zip(pending, scores, strict=True)]
        )
        for (job, _), score in zip(pending, scores, strict=True):
            self._store_score(job, self._comparison.dataset, score.accuracies.tolist())

    def _test_on_other_dataset(self, dataset: Dataset, jobs: Sequence[TrainingJob]) -> None:
        if not (jobs := [job for job in jobs if not self._has_score(job, dataset)]):
            return
        logger.info(f"Testing on {dataset.name}")
        resized = dataset.resized(self._config.data.size)
        split, channels = get_test_split(resized), self._inputs.dataset.channels
        # A worker caches shards by the executor's dataset, so these jobs may refer to no other.
        tasks = [
            Task(
                partial(_score_other_dataset, channels),
                replace(job, train_split=split, val_split=split),
            )
            for job in jobs
        ]
        inputs = replace(self._inputs, dataset=resized)
        with closing(create_executor(inputs, self._cluster)) as executor:
            for job, accuracies in zip(jobs, executor.run_all(tasks), strict=True):
                self._store_score(job, dataset, accuracies)

    def _has_score(self, job: TrainingJob, dataset: Dataset) -> bool:
        seed_record = self._record.seeds.get(job.config.seed)
        return seed_record is not None and dataset.fingerprint in seed_record["accuracies"]

    def _store_score(self, job: TrainingJob, dataset: Dataset, accuracies: list[float]) -> None:
        seeds = self._record.seeds
        seed_record = seeds.setdefault(job.config.seed, {"diverged": False, "accuracies": {}})
        seed_record["accuracies"][dataset.fingerprint] = accuracies
        self._record.write(self._directory.record_file)


def _pretrain_and_train(timing: _SeedTiming | None, context: TaskContext) -> None:
    pretraining_job = context.job
    if timing and timing.has_timed_pretraining:
        seconds = timing.pretraining_fraction * (timing.deadline - time.time())
        pretraining_job = replace(context.job, time_budget=seconds)
    pretrain_backbone(pretraining_job, context.device, context.set_status)
    if timing and timing.has_timed_episodes:
        job = replace(context.job, time_budget=timing.deadline - time.time())
        context = replace(context, job=job)
    train_to_completion(context)


def _score_other_dataset(channels: int, context: TaskContext) -> list[float]:
    """Score the job's model, which has `channels`, on the job's `val_split`."""
    split, options = (
        convert_split_channels(context.job.val_split, channels),
        context.job.config.eval,
    )
    (model,) = load_trained_models(replace(context.job, train_split=split), 1, context.device)
    accuracies: list[float] = score_split(
        model, split, options, options.test_episodes
    ).accuracies.tolist()
    return accuracies
