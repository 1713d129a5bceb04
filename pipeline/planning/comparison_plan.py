"""The division of a comparison's time, and the check that a command may resume a comparison."""

import math
import uuid
from dataclasses import replace

from pipeline.core.errors import UserError
from pipeline.core.progress import format_duration
from pipeline.planning.comparison_inputs import ComparisonInputs
from pipeline.schemas.comparison import ComparisonPlan
from pipeline.schemas.result import DatasetIdentity
from pipeline.schemas.run_directory import PLAN_FILE, RunDirectory

# Pre-training, training and testing a winner take at most about this fraction of its search.
_RETRAINING_FRACTION = 0.8


def get_retraining_ratio(seed_count: int, worker_count: int) -> float:
    """Estimate the time to retrain and test a winner's seeds, relative to that of its search."""
    return _RETRAINING_FRACTION * math.ceil(seed_count / worker_count)


def open_comparison_plan(inputs: ComparisonInputs, worker_count: int) -> ComparisonPlan:
    """Return the plan in the comparison's locked directory, or create it.

    Args:
        inputs: The command's inputs. They may have other spaces, shots and seeds than before.
        worker_count: How many seeds can be retrained concurrently.

    Raises:
        UserError: If the directory has other files, or a comparison with other data or budget.
    """
    directory, request, dataset = inputs.directory, inputs.request, inputs.dataset
    plan_id = uuid.uuid4().hex
    if directory.plan_file.exists():
        stored_plan = ComparisonPlan.read(directory.plan_file)
        plan_files = directory.path.glob(f"*/*/search/{PLAN_FILE}")
        searches = [RunDirectory(path.parent) for path in plan_files]
        if any(search.has_training_output() for search in searches):
            _check_resumable(stored_plan, inputs)
            return stored_plan
        # Nothing has been trained, so the searches are planned again for this command.
        plan_id = stored_plan.id
        for search in searches:
            search.delete_plan()
    else:
        for path in (*directory.output_files, directory.path / PLAN_FILE):
            if path.exists():
                raise UserError(f"{path} is not from a comparison. Pass a different --out.")
    identity: DatasetIdentity = {"name": dataset.name, "fingerprint": dataset.fingerprint}
    plan = ComparisonPlan(plan_id, identity, request.time_limit, None, request.trials)
    if request.time_limit:
        time_ratio = len(inputs.cells) * (
            1 + get_retraining_ratio(request.seed_count, worker_count)
        )
        plan = replace(plan, search_seconds=max(1, int(request.time_limit / time_ratio)))
    plan.write(directory.plan_file)
    return plan


def _check_resumable(plan: ComparisonPlan, inputs: ComparisonInputs) -> None:
    request, differences = inputs.request, []
    if plan.dataset["name"] != inputs.dataset.name:
        differences.append(f"the data was {plan.dataset['name']}, now {inputs.dataset.name}")
    if request.time_limit not in (None, plan.time_limit):
        before = format_duration(plan.time_limit) if plan.time_limit else "not set"
        differences.append(f"--time was {before}, now {format_duration(request.time_limit or 0)}")
    if request.trials not in (None, plan.trial_count):
        differences.append(f"--trials was {plan.trial_count or 'not set'}, now {request.trials}")
    if differences:
        raise UserError(
            f"{inputs.directory.path} contains a different comparison: {'; '.join(differences)}. "
            "All of its searches must have the same data and budget. Repeat the earlier options, "
            "or pass a different --out."
        )
