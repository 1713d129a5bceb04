"""The driver's reactions to trial events: MLflow, the console, and checkpoint pruning."""

from pipeline.core.progress import Progress
from pipeline.planning.run_context import RunContext
from pipeline.reporting.console import format_trial_line
from pipeline.schemas.trial import TrialRecord, TrialState
from pipeline.tracking.tracker import Tracker
from pipeline.tuning.limits import SearchSchedule
from pipeline.tuning.study import Study
from pipeline.workflows.finalists import get_top_trials


class TrialCallbacks:
    """The callbacks for `StudySearcher` and `run_trials`."""

    def __init__(
        self,
        run: RunContext,
        study: Study,
        schedule: SearchSchedule,
        tracker: Tracker,
        progress: Progress,
    ) -> None:
        self._run, self._study, self._schedule = run, study, schedule
        self._tracker, self._progress = tracker, progress
        self._attempt_counts = {
            trial.number: len(trial.attempts) for trial in study.trials.values()
        }
        self._prune_checkpoints()

    def on_trial_change(self, trial: TrialRecord) -> None:
        """Handle a new trial, attempt, validation or final state."""
        self._tracker.log_trial(trial)
        if len(trial.attempts) > self._attempt_counts.get(trial.number, 0):
            self._attempt_counts[trial.number] = len(trial.attempts)
            self._log_restart(trial)
        if trial.state != TrialState.RUNNING:
            self._prune_checkpoints()
            self._progress.expected_end_time = self._schedule.estimate_end_time()
            plan = self._run.plan
            self._progress.log_event(format_trial_line(trial, plan.space, plan.dataset["name"]))

    def on_heartbeat(self, pending_count: int) -> None:
        """Update the status line."""
        unfinished_count = len(self._study.get_trials(TrialState.RUNNING))
        status = f"{len(self._study.trials) - unfinished_count} trials finished"
        status += f", {unfinished_count - pending_count} running"
        if pending_count:
            status += f", {pending_count} waiting for a worker"
        if top_trials := get_top_trials(self._study):
            status += f"; best {top_trials[0].score:.2f}% (trial {top_trials[0].number})"
        self._progress.set_status(status)

    def _log_restart(self, trial: TrialRecord) -> None:
        attempt = trial.attempts[-1]
        if len(trial.attempts) > 1 or attempt.used_fallback_checkpoint:
            host = f" on {attempt.host}" if self._run.allocation.cluster_name else ""
            cause = ", since its latest checkpoint is corrupt" * attempt.used_fallback_checkpoint
            self._progress.log_event(
                f"Resuming trial {trial.number}{host} from episode {attempt.start_episode:,}{cause}"
            )

    def _prune_checkpoints(self) -> None:
        kept_trials = get_top_trials(self._study) + self._study.get_resumable_trials()
        self._run.directory.prune_checkpoints({trial.number for trial in kept_trials})
