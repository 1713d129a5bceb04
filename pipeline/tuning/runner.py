"""Running a searcher's trials with `tune.run`."""

import io
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from ray import tune
from ray.tune.search import ConcurrencyLimiter

from pipeline.distributed.ray_executor import RayExecutor
from pipeline.distributed.stop_broadcast import stop_workers_if_requested
from pipeline.tuning.searcher import SearchAborted, StudySearcher
from pipeline.tuning.trainable import TrialActor

_HEARTBEAT_SECONDS = 2


def run_trials(
    executor: RayExecutor,
    searcher: StudySearcher,
    on_heartbeat: Callable[[int], None] = lambda pending_count: None,
) -> None:
    """Run trials until `searcher` is finished.

    Every few seconds, `on_heartbeat` receives the number of trials that wait for a worker.
    """
    allocation = executor.allocation
    executor.release_workers()
    # This many trials are pending together, so an autoscaler sees the whole demand.
    limiter = ConcurrencyLimiter(searcher, executor.poll_trial_capacity())

    def handle_heartbeat(pending_count: int) -> None:
        limiter.max_concurrent = executor.poll_trial_capacity()
        on_heartbeat(pending_count)

    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with (
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(io.StringIO()),
        tempfile.TemporaryDirectory(prefix="fewshot-tune-", ignore_cleanup_errors=True) as storage,
    ):
        try:
            # `Tuner` would pickle the searcher, for a restore that does not work with Optuna's RDB.
            tune.run(
                TrialActor,
                search_alg=limiter,
                scheduler=searcher.create_scheduler(),
                num_samples=-1,
                resources_per_trial={
                    "cpu": allocation.cpus_per_trial,
                    "gpu": allocation.gpus_per_trial,
                    "memory": allocation.memory_bytes_per_trial,
                },
                reuse_actors=True,
                # A trial whose process dies resumes from its own checkpoint.
                max_failures=executor.max_restarts,
                raise_on_failed_trial=False,
                storage_path=storage,
                trial_dirname_creator=lambda trial: trial.trial_id,
                callbacks=[_HeartbeatCallback(handle_heartbeat)],
                verbose=0,
            )
        except SearchAborted as aborted:
            raise aborted.error from aborted.error.__cause__


class _HeartbeatCallback(tune.Callback):
    def __init__(self, on_heartbeat: Callable[[int], None]) -> None:
        self._on_heartbeat = on_heartbeat
        self._last_time = time.time()

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        stop_workers_if_requested(
            trial.temporary_state.ray_actor for trial in trials if trial.status == trial.RUNNING
        )
        if time.time() - self._last_time > _HEARTBEAT_SECONDS:
            self._last_time = time.time()
            self._on_heartbeat(sum(trial.status == trial.PENDING for trial in trials))
