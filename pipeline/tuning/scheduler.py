"""ASHA that resumes from stored trials and exempts some, and the order in which trials start."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ray.tune.schedulers import ASHAScheduler

from pipeline.schemas.trial import REFERENCE_TRIAL, TrialRecord, TrialState
from pipeline.schemas.validation_record import MAX_RESOURCE

# A trial that has been pending for longer is waiting for a node, not for its process to start.
_WORKER_STARTUP_SECONDS = 60


class _TrialHandle(NamedTuple):
    """What ASHA reads of a trial. Tune's ids change when a search resumes, but numbers do not."""

    trial_id: int


class ResumableAsha(ASHAScheduler):
    """Keeps the best third of the trials at 1/9 of training, and again at 1/3."""

    def __init__(
        self,
        stored_trials: Iterable[TrialRecord],
        is_exempt_from_pruning: Callable[[int], bool] = lambda number: number == REFERENCE_TRIAL,
    ) -> None:
        super().__init__(
            "resource_step", "score", "max", max_t=MAX_RESOURCE, grace_period=1, reduction_factor=3
        )
        self._is_exempt_from_pruning = is_exempt_from_pruning
        self._queue_times: dict[int, float] = {}
        for trial in stored_trials:
            for record in trial.validations:
                result = {"resource_step": record.resource_step, "score": record.score}
                self.get_decision(trial.number, result)

    def get_decision(self, trial_number: int, result: dict[str, Any]) -> str:
        """Record `result` at its rung, and return CONTINUE or STOP."""
        handle: Any = _TrialHandle(trial_number)
        super().on_trial_add(None, handle)  # type: ignore[arg-type]
        return super().on_trial_result(None, handle, result)  # type: ignore[arg-type]

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """Give a free worker to the newest pending trial, unless another is overdue.

        Tune kills the worker that was starting for the chosen trial. If that were always the
        oldest, short trials would prevent the search from ever reaching its full concurrency.
        """
        now = time.monotonic()

        def get_priority(trial: Any) -> tuple[float, int]:
            number = trial.config["number"]
            wait_seconds = now - self._queue_times.setdefault(number, now)
            is_overdue = trial.num_failures or wait_seconds > _WORKER_STARTUP_SECONDS
            return -wait_seconds if is_overdue else wait_seconds, number

        pending = (t for t in tune_controller.get_live_trials() if t.status == t.PENDING)
        return min(pending, key=get_priority, default=None)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if result.get("state") == TrialState.FAILED:
            # The exception that follows must end the trial, not restart it.
            trial.max_failures = 0
            return self.CONTINUE
        number = trial.config["number"]
        decision = self.get_decision(number, result)
        return self.CONTINUE if self._is_exempt_from_pruning(number) else decision

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        """Ignore the last result, which ASHA would otherwise record at an earlier rung."""
