"""The same sleeping trials on stock Ray Tune, with OptunaSearch, ASHA and its MLflow callback."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from benchmarks.scheduling.sleeping_task import StartupBarrier, report_to_tune
from pipeline.distributed.ray_runtime import start_local_ray
from pipeline.schemas.validation_record import MAX_RESOURCE
from search_spaces import Space


class _RecorderCallback(tune.Callback):
    def __init__(self, record: Callable[[float | None], None]) -> None:
        self._record = record

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: Any, **info: Any
    ) -> None:
        self._record(None)

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._record(trial.last_result["slept_seconds"])

    def __getstate__(self) -> dict[str, Any]:
        return {}


def run_stock_search(
    space: Space,
    trial_count: int,
    concurrency: int,
    trial_seconds: float,
    record: Callable[[float | None], None],
) -> None:
    """Run the search in the current directory. `record` is `CounterRecorder.record_event`.

    The study is in memory, actors are reused, and Tune's file loggers and snapshots are off, all
    of which favors the baseline.
    """
    searcher = OptunaSearch(partial(_sample_values, space), metric="score", mode="max", seed=0)
    scheduler = ASHAScheduler(
        "resource_step", "score", "max", max_t=MAX_RESOURCE, grace_period=1, reduction_factor=3
    )
    tracking_uri = f"sqlite:///{Path.cwd()}/stock-mlflow.db"
    with start_local_ray(concurrency, 0):
        tune.run(
            partial(report_to_tune, trial_seconds, StartupBarrier.create(concurrency)),
            search_alg=searcher,
            scheduler=scheduler,
            num_samples=trial_count,
            max_concurrent_trials=concurrency,
            reuse_actors=True,
            storage_path=str(Path("stock-results").absolute()),
            trial_dirname_creator=lambda trial: trial.trial_id,
            callbacks=[
                MLflowLoggerCallback(tracking_uri, experiment_name="stock"),
                _RecorderCallback(record),
            ],
            verbose=0,
        )


def _sample_values(space: Space, optuna_trial: Any) -> None:
    """Return None, so that the config, which is logged with every result, has few keys."""
    space.sample(optuna_trial)
