"""Compare TPE with ASHA against random search, under the same budget of training episodes.

Both strategies start with the reference and run their trials sequentially. The best complete
trial of each is then scored on new validation episodes.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import optuna
import torch

from data_prep.images.worker_pool import count_usable_cores
from pipeline.core.devices import configure_training_process, select_device
from pipeline.distributed.environment import configure_ray_environment
from pipeline.evaluation.scores import score_split
from pipeline.planning.inputs import resolve_inputs
from pipeline.schemas.config import Config
from pipeline.schemas.request import RunRequest
from pipeline.schemas.run_directory import RunDirectory
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialState
from pipeline.schemas.validation_record import MAX_RESOURCE, ValidationRecord
from pipeline.training.job import TrainingJob
from pipeline.training.protocols import create_protocol, create_trainer
from pipeline.tuning.study import Study
from pipeline.tuning.study_storage import StudyStorage
from search_spaces import Space

_DEFAULT_OVERRIDES = (
    *("model.backbone=conv4", "model.width=16", "pretrain.epochs=0", "train.episodes=135"),
    *("eval.episodes=50", "eval.pool=1000"),
)
_SCORING_EPISODES = 500


class RandomSearch:
    """Samples uniformly after the reference, and trains every trial to completion."""

    title = "Random search"

    def __init__(self, space: Space, directory: Path) -> None:
        self._space = space
        sampler = optuna.samplers.RandomSampler(space.reference["seed"])
        self._study = optuna.create_study(sampler=sampler)
        self._study.enqueue_trial(space.get_reference_params())

    def start_trial(self) -> Config:
        """Return the next trial's configuration."""
        return Config.from_values(self._space.sample(self._study.ask()))

    def report_validation(self, record: ValidationRecord) -> bool:
        """Return whether to prune the current trial, which is never."""
        return False


class TpeAshaSearch:
    """Uses the sampler and the scheduler of `pipeline.search`, without running Tune."""

    title = "TPE with ASHA"

    def __init__(self, space: Space, directory: Path) -> None:
        # This imports Ray, so it must follow `configure_ray_environment`.
        from pipeline.tuning.scheduler import ResumableAsha

        self._study = Study(StudyStorage(RunDirectory(directory), plan_id=""), space)
        self._asha = ResumableAsha([])

    def start_trial(self) -> Config:
        """Return the next trial's configuration."""
        self._trial = self._study.create_trial()
        return self._trial.config

    def report_validation(self, record: ValidationRecord) -> bool:
        """Record a validation of the current trial, and return whether to prune the trial."""
        trial = self._trial
        trial.validations.append(record)
        result = {"resource_step": record.resource_step, "score": record.score}
        decision = self._asha.get_decision(trial.number, result)
        if record.resource_step == MAX_RESOURCE:
            self._study.finish_trial(trial, TrialState.COMPLETE, reason="")
        elif decision == self._asha.STOP and trial.number != REFERENCE_TRIAL:
            self._study.finish_trial(trial, TrialState.STOPPED, reason="")
        return trial.state == TrialState.STOPPED


class StrategyResult(NamedTuple):
    score: float
    trial_count: int


def run_strategy(
    arguments: argparse.Namespace, strategy_class: type[RandomSearch | TpeAshaSearch], seed: int
) -> StrategyResult:
    """Run trials on one thread until the budget cannot cover another full trial."""
    configure_training_process()
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    request = RunRequest(
        command="search",
        start_time=0,
        space=arguments.space,
        data=arguments.data,
        overrides=[*_DEFAULT_OVERRIDES, *arguments.overrides, f"seed={seed}"],
    )
    inputs, device = resolve_inputs(request), select_device()
    train_split, val_split = inputs.dataset.split("train"), inputs.dataset.split("val")
    with tempfile.TemporaryDirectory() as temp_name:
        directory = Path(temp_name)
        strategy = strategy_class(inputs.space, directory)
        remaining_steps, trial_count, completed = arguments.budget * MAX_RESOURCE, 0, []
        while remaining_steps >= MAX_RESOURCE:
            config, checkpoint_path = strategy.start_trial(), directory / f"{trial_count}.pt"
            job = TrainingJob(config, train_split, val_split, checkpoint_path, directory)
            for record in create_trainer(job, device).iter_validations():
                if strategy.report_validation(record):
                    break
            if record.resource_step == MAX_RESOURCE:
                completed.append((record.score, job))
            remaining_steps -= record.resource_step
            trial_count += 1
        _, best_job = max(completed, key=lambda pair: pair[0])
        (model,) = create_protocol(best_job).load_trained_models(device)
    score = score_split(model, val_split, best_job.config.eval, _SCORING_EPISODES)
    return StrategyResult(score.mean, trial_count)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.search_strategy", description=__doc__
    )
    parser.add_argument("--space", default="lmpnet")
    parser.add_argument("--data", help="default: glyphs")
    parser.add_argument("--budget", type=int, default=8, help="in full trials")
    parser.add_argument("--seeds", type=int, default=5, help="number of searches per strategy")
    parser.add_argument("--set", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    configure_ray_environment(joins_cluster=False)
    with ProcessPoolExecutor(count_usable_cores(), get_context("spawn")) as pool:
        pending_results = {
            strategy_class.title: pool.map(
                partial(run_strategy, arguments, strategy_class), range(arguments.seeds)
            )
            for strategy_class in (TpeAshaSearch, RandomSearch)
        }
        for title, results in pending_results.items():
            scores, trial_counts = zip(*results, strict=True)
            by_seed = ", ".join(f"{score:.2f}" for score in scores)
            print(f"{title}: {fmean(scores):.2f} ({by_seed}), {fmean(trial_counts):.0f} trials")


if __name__ == "__main__":
    main()
