"""Measure whether early validation scores predict final ones well enough for ASHA to prune on.

This trains random configurations to completion. It then simulates searches over their recorded
validations, with and without ASHA, under the same budget of training episodes.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import optuna
import torch
from scipy.stats import spearmanr

from data_prep.images.worker_pool import count_usable_cores
from pipeline.core.devices import configure_training_process, select_device
from pipeline.distributed.environment import configure_ray_environment
from pipeline.planning.inputs import ResolvedInputs, resolve_inputs
from pipeline.schemas.config import Config
from pipeline.schemas.request import RunRequest
from pipeline.schemas.validation_record import MAX_RESOURCE, ValidationRecord
from pipeline.training.job import TrainingJob
from pipeline.training.pretrainer import pretrain_backbone
from pipeline.training.protocols import create_trainer

LearningCurve = list[ValidationRecord]

_DEFAULT_OVERRIDES = (
    *("model.backbone=conv4", "pretrain.epochs=0", "train.episodes=270"),
    *("eval.episodes=150", "eval.pool=1600"),
)
_SIMULATION_COUNT = 2000


def record_learning_curve(job: TrainingJob) -> LearningCurve:
    """Train `job` to completion on one thread, and return its validations."""
    configure_training_process()
    torch.set_num_threads(1)
    return list(create_trainer(job, select_device()).iter_validations())


def train_random_configs(inputs: ResolvedInputs, trial_count: int) -> list[LearningCurve]:
    """Return the learning curves of `trial_count` random configurations of the space."""
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    with tempfile.TemporaryDirectory() as temp_directory:
        jobs = [
            TrainingJob(
                config=Config.from_values(inputs.space.sample(study.ask())),
                train_split=inputs.dataset.split("train"),
                val_split=inputs.dataset.split("val"),
                checkpoint_path=Path(temp_directory, f"{number}.pt"),
                pretrained_directory=Path(temp_directory),
            )
            for number in range(trial_count)
        ]
        for job in jobs:
            pretrain_backbone(job, select_device(), set_status=lambda status: None)
        with ProcessPoolExecutor(count_usable_cores(), get_context("spawn")) as pool:
            return list(pool.map(record_learning_curve, jobs))


def simulate_search(curves: Sequence[LearningCurve], budget: int, *, use_asha: bool) -> float:
    """Return the best final score of the trials that complete within `budget` resource steps."""
    # This imports Ray, so it must follow `configure_ray_environment`.
    from pipeline.tuning.scheduler import ResumableAsha

    asha, best_score = ResumableAsha([]), 0.0
    for number, curve in enumerate(curves):
        for record in curve:
            result = {"resource_step": record.resource_step, "score": record.score}
            if use_asha and asha.get_decision(number, result) == asha.STOP:
                break
        budget -= record.resource_step
        if budget < 0:
            break
        if record.resource_step == MAX_RESOURCE:
            best_score = max(best_score, record.score)
    return best_score


def print_rank_correlations(curves: Sequence[LearningCurve]) -> None:
    """Print Spearman's correlation between each validation's scores and the final scores."""
    scores = np.array([[record.score for record in curve] for curve in curves])
    final_scores = scores[:, -1]
    print(f"Final scores: {final_scores.min():.2f} to {final_scores.max():.2f}")
    for index, record in enumerate(curves[0][:-1]):
        correlation = spearmanr(scores[:, index], final_scores).statistic
        progress = f"{record.resource_step}/{MAX_RESOURCE}"
        print(f"Rank correlation with the final score at {progress}: {correlation:.2f}")


def print_simulated_searches(curves: Sequence[LearningCurve]) -> None:
    """Print the mean best score over random trial orders, with and without ASHA."""
    rng = np.random.default_rng(0)
    permutations = (rng.permutation(len(curves)).tolist() for _ in range(_SIMULATION_COUNT))
    orders = [[curves[index] for index in permutation] for permutation in permutations]
    for full_trial_count in (3, 5):
        budget = full_trial_count * MAX_RESOURCE
        asha_score, random_score = (
            np.mean([simulate_search(order, budget, use_asha=use_asha) for order in orders])
            for use_asha in (True, False)
        )
        print(
            f"Best score within a budget of {full_trial_count} full trials: "
            f"ASHA {asha_score:.2f}, random search {random_score:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.early_scores", description=__doc__)
    parser.add_argument("--data", help="default: glyphs")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--set", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    configure_ray_environment(joins_cluster=False)
    configure_training_process()
    request = RunRequest(
        command="search",
        start_time=time.time(),
        space="lmpnet",
        data=arguments.data,
        overrides=[*_DEFAULT_OVERRIDES, *arguments.overrides],
    )
    curves = train_random_configs(resolve_inputs(request), arguments.trials)
    print_rank_correlations(curves)
    print_simulated_searches(curves)


if __name__ == "__main__":
    main()
