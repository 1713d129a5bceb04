"""The ranking of a search's trials."""

from collections.abc import Iterable

from pipeline.schemas.result import SearchResultData
from pipeline.schemas.trial import TrialRecord, TrialState


def get_rank_key(trial: TrialRecord) -> tuple[bool, float]:
    """Return a key that is larger for a better trial.

    Complete trials rank above the others, whose scores are from fewer training episodes. Trials
    without a score rank last.
    """
    return trial.state == TrialState.COMPLETE, -1 if trial.score is None else trial.score


def rank_trials(trials: Iterable[TrialRecord]) -> list[TrialRecord]:
    """Sort `trials` by `get_rank_key`, best first. The lower trial number wins a tie."""
    return sorted(trials, key=lambda trial: (*get_rank_key(trial), -trial.number), reverse=True)


def build_leaderboard(trials: Iterable[TrialRecord], result: SearchResultData) -> list[TrialRecord]:
    """Return the finalists in final validation order, followed by the other trials by rank."""
    ranks = {finalist["number"]: rank for rank, finalist in enumerate(result["finalists"])}
    return sorted(rank_trials(trials), key=lambda trial: ranks.get(trial.number, len(ranks)))
