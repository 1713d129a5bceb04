"""The reported score of a search that selected its winner on all images of a closed set."""

from collections.abc import Iterable

from pipeline.distributed.executor import Task, TaskContext
from pipeline.evaluation.image_review import count_confusions
from pipeline.evaluation.nested_cross_validation import NestedCandidate, score_selection
from pipeline.evaluation.scores import compare_scores
from pipeline.planning.run_context import RunContext
from pipeline.schemas.result import SearchResultData
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialRecord, TrialState
from pipeline.training.protocols.closed_set import ClosedSetProtocol


def apply_nested_score(
    run: RunContext, result: SearchResultData, trials: Iterable[TrialRecord]
) -> SearchResultData:
    """Replace the winner's test score by that of nested cross-validation over the complete trials.

    The winner's own score is on the images that selected it, so it is biased upward. A
    result of another `eval.selection`, or of one trial, is returned unchanged.
    """
    candidates = sorted(
        (t for t in trials if t.state == TrialState.COMPLETE), key=lambda t: t.number
    )
    if not run.plan.reference_config.eval.is_nested or len(candidates) < 2:
        return result
    run.executor.stage = "test"
    tasks = [Task(_score_candidate, run.create_job(t.number, t.config)) for t in candidates]
    outcomes = run.executor.run_all(tasks)
    score, selected = score_selection(outcomes)
    best, difference = result["best"].copy(), None
    best["test"], best["test_by_seed"] = score.summarize(), [score.mean]
    best["confusions"], best["confusion_counts"] = score.find_confusions(), count_confusions(score)
    if best["number"] != REFERENCE_TRIAL and candidates[0].number == REFERENCE_TRIAL:
        difference = compare_scores([score], [outcomes[0].outer_score])
        # Nothing is trained, so there is no other seed that could undo the difference.
        if difference["verdict"] == "unconfirmed":
            difference["verdict"] = "better" if difference["mean"] > 0 else "worse"
    best["trials_by_fold"] = [candidates[index].number for index in selected]
    return {**result, "best": best, "difference": difference}


def _score_candidate(context: TaskContext) -> NestedCandidate:
    return ClosedSetProtocol(context.job).score_nested_folds(context.device)
