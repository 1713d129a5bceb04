"""The timing of a search, reconstructed from the timestamps of its validation records."""

from collections.abc import Sequence

from pipeline.schemas.result import RunResult
from pipeline.schemas.trial import TrialRecord


def compute_trial_end_times(trials: Sequence[TrialRecord]) -> dict[int, float]:
    """Map each validated trial's number to the active seconds up to its last validation.

    Active time is wall time during which some trial ran, so it excludes pauses between runs.
    """
    intervals = sorted(
        (record.timestamp, record.timestamp - record.seconds, trial.number)
        for trial in trials
        for record in trial.validations
    )
    # Iterate from the latest end, so that a long interval covers the gaps between earlier ones.
    active_seconds_after: dict[int, float] = {}
    active_seconds, covered_start = 0.0, intervals[-1][0] if intervals else 0.0
    for end, start, number in reversed(intervals):
        covered_start = min(covered_start, end)
        active_seconds_after.setdefault(number, active_seconds - (end - covered_start))
        active_seconds += max(0.0, covered_start - start)
        covered_start = min(covered_start, start)
    return {number: active_seconds - seconds for number, seconds in active_seconds_after.items()}


def compute_stage_durations(result: RunResult, trials: Sequence[TrialRecord]) -> dict[str, float]:
    """Map each stage of the command to its wall time in seconds.

    The mapping is empty for a resumed search, whose first trial started before the command.
    """
    records = [record for trial in trials for record in trial.validations]
    command_start = result["finished"] - result["seconds"]
    trials_start = min((record.timestamp - record.seconds for record in records), default=0)
    if trials_start < command_start:
        return {}
    trials_end = max(record.timestamp for record in records)
    is_nested = result["best"]["config"].get("eval.selection") == "nested"
    first_stage = "Data and features" if is_nested else "Data, pre-training and starting workers"
    return {
        first_stage: trials_start - command_start,
        "Trials": trials_end - trials_start,
        "Finalists and the test": result["finished"] - trials_end,
    }
