"""The Tune searcher that takes trials from the study, and records their outcomes in it.

Ray's OptunaSearch records stopped trials as complete, leaves diverged and timed-out ones
running, and cannot resume a trial.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from pipeline.core.errors import RunError
from pipeline.schemas.trial import TrialAttempt, TrialRecord, TrialState
from pipeline.schemas.validation_record import ValidationRecord
from pipeline.tuning.limits import TrialLimits, should_start_trial
from pipeline.tuning.scheduler import ResumableAsha
from pipeline.tuning.study import Study
from pipeline.tuning.trainable import Message, TrialTask

# If this many trials fail before any succeeds, the rest would fail too.
_MAX_INITIAL_FAILURES = 6


class SearchAborted(BaseException):
    """Carries an error out of `tune.run`, which would attribute an `Exception` to one trial."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def _abort_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SearchAborted(error) from error


class StudySearcher(Searcher):
    """Suggests the study's unfinished trials, then new ones for as long as `limits` allow.

    Args:
        study: The source and the record of the trials.
        limits: When to stop.
        create_task: Returns the work for a trial and its deadline.
        on_trial_change: Called after each change to a trial's record.
        shares_gpus: Whether trials share GPUs. One that runs out of GPU memory then stays RUNNING
            and sets `needs_more_gpu_memory`, and no further trial starts.
    """

    def __init__(
        self,
        study: Study,
        limits: TrialLimits,
        create_task: Callable[[TrialRecord, float], TrialTask],
        on_trial_change: Callable[[TrialRecord], None],
        *,
        shares_gpus: bool = False,
    ) -> None:
        super().__init__(metric="score", mode="max")
        self._study = study
        self._limits = limits
        self._create_task = create_task
        self._on_trial_change = on_trial_change
        self._unfinished = study.get_trials(TrialState.RUNNING)
        self._running: dict[str, TrialRecord] = {}
        self._failure_messages: dict[str, Message] = {}
        self._shares_gpus, self.needs_more_gpu_memory = shares_gpus, False
        self._state_counts: Counter[TrialState] = Counter()

    def create_scheduler(self) -> FIFOScheduler:
        """Return ASHA, with its rungs restored from the study."""
        return ResumableAsha(self._study.trials.values(), self._study.is_required)

    @_abort_on_error()
    def suggest(self, trial_id: str) -> Any:
        if self.needs_more_gpu_memory:
            return Searcher.FINISHED
        if self._unfinished:
            trial = self._unfinished.pop(0)
        elif not should_start_trial(self._study, self._limits):
            return Searcher.FINISHED
        elif self._has_reached_failure_limit():
            # A running trial may still succeed.
            return None if self._running else Searcher.FINISHED
        else:
            trial = self._study.create_trial()
        self._running[trial_id] = trial
        self._on_trial_change(trial)
        deadline = math.inf if self._study.is_required(trial.number) else self._limits.deadline
        return {"number": trial.number, "task": self._create_task(trial, deadline)}

    def _has_reached_failure_limit(self) -> bool:
        """Count only this process's trials, since the user may have fixed an earlier cause."""
        counts = self._state_counts
        failure_count = counts[TrialState.FAILED] + counts[TrialState.DIVERGED]
        return _MAX_INITIAL_FAILURES <= failure_count == counts.total()

    @_abort_on_error()
    def on_trial_result(self, trial_id: str, result: Message) -> None:
        trial = self._running[trial_id]
        if result.get("state") == TrialState.FAILED:
            self._failure_messages[trial_id] = result
        elif _apply_message(trial, result):
            self._study.save_trial(trial)
            self._on_trial_change(trial)

    @_abort_on_error()
    def on_trial_complete(
        self, trial_id: str, result: Message | None = None, error: bool = False
    ) -> None:
        trial = self._running.pop(trial_id)
        result = self._failure_messages.pop(trial_id, None if error else result)
        if result and result.get("out_of_memory") and self._shares_gpus:
            self.needs_more_gpu_memory = True
            return
        if result is None:
            reason = "its process kept dying, perhaps out of memory"
            self._study.finish_trial(trial, TrialState.FAILED, reason)
        elif "abort" in result:
            raise RunError(result["abort"])
        else:
            _apply_message(trial, result)
            state = TrialState(result.get("state", TrialState.STOPPED))
            self._study.finish_trial(trial, state, result.get("reason", ""))
        self._state_counts[trial.state] += 1
        self._on_trial_change(trial)

    def save(self, checkpoint_path: str) -> None:
        """Do nothing, since the study is already stored."""


def _apply_message(trial: TrialRecord, message: Message) -> bool:
    """Update `trial`, and return whether it changed. A resumed trial repeats its validations."""
    if "attempt" in message:
        trial.attempts.append(TrialAttempt.from_json(json.loads(message["attempt"])))
        return True
    if "validation" not in message:
        return False
    record = ValidationRecord.from_json(json.loads(message["validation"]))
    if trial.validations and record.resource_step <= trial.validations[-1].resource_step:
        return False
    trial.validations.append(record)
    return True
