"""The seconds that a timed stage gets when it starts."""

import time

from pipeline.planning.planner import get_overhead_seconds
from pipeline.planning.run_context import RunContext

SHUTDOWN_FRACTION = 0.6
"""The part of the plan's overhead that follows the last training."""

# A stage inherits what earlier stages did not use, but not a resumed command's whole --time.
_MAX_PLANNED_MULTIPLE = 2


def is_timed(run: RunContext, length_key: str) -> bool:
    """Return whether `--time` decides `length_key`: `pretrain.epochs` or `train.episodes`."""
    plan = run.plan
    # A closed set is trained several times, which needs one length.
    return (
        bool(plan.time_limit)
        and plan.requested_space.reference[length_key] is None
        and not plan.reference_config.eval.is_closed_set
    )


def get_pretraining_budget(run: RunContext) -> float | None:
    """Return the time budget of a run's only pre-training, or None if its length is fixed."""
    return run.plan.estimate.pretraining if is_timed(run, "pretrain.epochs") else None


def get_last_training_budget(
    run: RunContext, planned_seconds: float, scoring_seconds: float
) -> float:
    """Return the time budget of a training that starts now, and that only scoring follows."""
    request = run.inputs.request
    if not request.time_limit:
        return planned_seconds
    shutdown_seconds = SHUTDOWN_FRACTION * get_overhead_seconds(run.inputs, run.allocation)
    deadline = request.start_time + request.time_limit - scoring_seconds - shutdown_seconds
    return min(deadline - time.time(), _MAX_PLANNED_MULTIPLE * planned_seconds)
