"""How many trials a search may start, until when, and when it expects to end."""

import math
import time
from dataclasses import dataclass
from statistics import median

from pipeline.core.errors import UserError
from pipeline.core.progress import format_duration
from pipeline.planning.budget import TRIAL_TIME_MARGIN
from pipeline.planning.planner import get_final_seed_count, get_overhead_seconds
from pipeline.planning.run_context import RunContext
from pipeline.planning.stage_budgets import SHUTDOWN_FRACTION
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialRecord, TrialState
from pipeline.tuning.study import Study


@dataclass(frozen=True)
class TrialLimits:
    trial_count: int | None
    """For the whole study. None starts trials while one can still finish before the deadline."""
    deadline: float
    """A Unix time."""
    expected_trial_seconds: float


def should_start_trial(study: Study, limits: TrialLimits) -> bool:
    """Return whether `limits` allow another new trial. The reference is always allowed."""
    if not study.trials:
        return True
    if limits.trial_count is not None:
        return len(study.trials) < limits.trial_count and time.time() < limits.deadline
    if len(study.trials) == len(study.get_trials(TrialState.RUNNING)):
        # However slow the start-up was, the first round uses every worker.
        return time.time() < limits.deadline
    durations = [trial.seconds for trial in study.get_trials(TrialState.COMPLETE)]
    expected_seconds = median(durations or [limits.expected_trial_seconds])
    return time.time() + TRIAL_TIME_MARGIN * expected_seconds < limits.deadline


class SearchSchedule:
    """The limits and the time estimates for the work that remains when it is created."""

    def __init__(self, run: RunContext, study: Study, *, needs_pretraining: bool) -> None:
        self._run, self._study = run, study
        self._request, self._estimate = run.inputs.request, run.plan.estimate
        self._concurrency = run.allocation.max_concurrent_trials
        self._pretraining_seconds = self._estimate.pretraining if needs_pretraining else 0
        overhead_seconds = get_overhead_seconds(run.inputs, run.allocation)
        self._startup_seconds = (1 - SHUTDOWN_FRACTION) * overhead_seconds
        seed_count = get_final_seed_count(run.inputs, run.allocation)
        final_seconds = self._estimate.get_final_seconds(seed_count, self._concurrency)
        self._final_evaluation_seconds = final_seconds + SHUTDOWN_FRACTION * overhead_seconds
        self.seconds_after_trials = self._final_evaluation_seconds + self._estimate.final_training
        self.limits = self._compute_limits()

    def _compute_limits(self) -> TrialLimits:
        request, study, plan = self._request, self._study, self._run.plan
        if study.grid_points:
            return TrialLimits(len(study.grid_points), math.inf, self._estimate.typical_trial)
        trial_count = request.trials or study.get_user_attr("trials") or plan.trial_count
        if not plan.space.parameters:
            trial_count = 1
        deadline = math.inf
        if request.time_limit:
            deadline = request.start_time + request.time_limit - self._final_evaluation_seconds
            # Trials that the user asked for by number take precedence over the final training.
            deadline -= 0 if trial_count else self._estimate.final_training
        if trial_count is None:
            used_seconds = sum(trial.seconds for trial in study.trials.values()) / self._concurrency
            # Interrupted trials get enough time to finish.
            minimum = self._estimate.worst_case_trial if study.get_trials(TrialState.RUNNING) else 0
            trials_start = time.time() + self._pretraining_seconds + self._startup_seconds
            deadline = min(
                deadline, trials_start + max(plan.trial_budget_seconds - used_seconds, minimum)
            )
        return TrialLimits(trial_count, deadline, self._estimate.typical_trial)

    def get_retryable_trials(self) -> list[TrialRecord]:
        """Return the finished trials that this command runs again.

        Timed-out trials are retried only with `--trials` or if the search continues, so that
        repeating a search that has used up its time changes nothing.
        """
        states = [TrialState.FAILED]
        if self._request.trials or should_start_trial(self._study, self.limits):
            states.append(TrialState.TIMED_OUT)
        return [trial for trial in self._study.get_resumable_trials() if trial.state in states]

    def check_time_limit(self) -> None:
        """Raise UserError if `--time` is less than the planned stages that cannot be shortened."""
        reference = self._study.trials.get(REFERENCE_TRIAL)
        required_seconds = self._pretraining_seconds + self._final_evaluation_seconds
        if reference is None or reference.state in (TrialState.RUNNING, TrialState.FAILED):
            used_seconds = reference.seconds if reference else 0
            required_seconds += max(0, self._estimate.reference_trial - used_seconds)
        if required_seconds > (self._request.time_limit or math.inf):
            raise UserError(
                f"the plan in {self._run.directory.path} still needs "
                f"{format_duration(required_seconds)} that cannot be shortened. Increase --time, "
                "or pass a different --out to plan a new run."
            )

    def mark_pretraining_done(self) -> None:
        """Exclude pre-training from later estimates."""
        self._pretraining_seconds = 0

    def estimate_end_time(self) -> float:
        """Return the Unix time at which the command is expected to finish."""
        study, trials_end = self._study, self.limits.deadline
        if self.limits.trial_count is not None:
            finished_count = len(study.trials) - len(study.get_trials(TrialState.RUNNING))
            remaining_count = max(0, self.limits.trial_count - finished_count)
            seconds = self._estimate.get_trials_seconds(remaining_count, self._concurrency)
            trials_end = min(trials_end, time.time() + self._pretraining_seconds + seconds)
        return trials_end + self.seconds_after_trials
