"""Creation of a run's plan: profile the space, then allocate the time budget."""

import logging
import math
import time
import uuid
from dataclasses import replace

from pipeline.core.errors import UserError
from pipeline.core.progress import format_duration
from pipeline.distributed.executor import Executor
from pipeline.planning.auto_config import has_nothing_to_train
from pipeline.planning.backbone_selection import select_backbones
from pipeline.planning.budget import Workload, allocate_budget
from pipeline.planning.gpu_settings import (
    add_pretraining_variants,
    apply_gpu_benchmark,
    benchmark_gpu,
    get_execution_values,
)
from pipeline.planning.inputs import ResolvedInputs
from pipeline.planning.profiler import profile_space
from pipeline.schemas.config import Config
from pipeline.schemas.plan import Plan
from pipeline.schemas.request import DEMO_DATASET
from pipeline.schemas.resources import ResourceAllocation
from pipeline.training.job import list_pretraining_keys
from search_spaces import Space, format_value

logger = logging.getLogger(__name__)

_DEFAULT_SECONDS = {
    "search": {"demo": 110, "cpu": 1800, "cuda": 3600},
    "train": {"demo": 40, "cpu": 600, "cuda": 1200},
}
_FIXED_OVERHEAD_SECONDS = {"search": 18, "train": 4}
_DRIVER_OVERHEAD_SECONDS = 6
_PRETRAINING_FRACTION, _FROZEN_PRETRAINING_FRACTION = 0.5, 0.8
# One long training of the winner gains more than the same time spent on longer trials.
_FINAL_TRAINING_FRACTION = 0.7
# Under a short --time, a few longer trials find a better model than many very short ones.
_MIN_SECONDS_PER_TRIAL = 75


def get_time_budget(inputs: ResolvedInputs, allocation: ResourceAllocation) -> float:
    """Return `--time` in seconds, or the default for the command, the data and the hardware."""
    setting = "demo" if inputs.dataset.name == DEMO_DATASET else allocation.device_type
    return inputs.request.time_limit or _DEFAULT_SECONDS[inputs.request.command][setting]


def runs_trials_in_driver(inputs: ResolvedInputs, allocation: ResourceAllocation) -> bool:
    """Return whether a search starts no Ray: its trials only fit a head to a closed set."""
    is_local_cpu = not (allocation.cluster_name or allocation.gpu_count)
    return inputs.request.is_search and is_local_cpu and _is_nested(inputs.space)


def _is_nested(space: Space) -> bool:
    return Config.from_values(space.reference).eval.is_nested


def get_overhead_seconds(inputs: ResolvedInputs, allocation: ResourceAllocation) -> float:
    """Return the time reserved for starting processes, writing results and estimation errors."""
    fixed_seconds = _FIXED_OVERHEAD_SECONDS[inputs.request.command]
    if runs_trials_in_driver(inputs, allocation):
        fixed_seconds = _DRIVER_OVERHEAD_SECONDS
    return fixed_seconds + 0.02 * get_time_budget(inputs, allocation)


def get_final_seed_count(inputs: ResolvedInputs, allocation: ResourceAllocation) -> int:
    """Return `--final-seeds`, or its default."""
    request = inputs.request
    default = 3 if allocation.gpus_per_node and request.is_search else 0
    default = 0 if default and has_nothing_to_train(inputs.space) else default
    return default if request.final_seeds is None else request.final_seeds


def create_plan(inputs: ResolvedInputs, executor: Executor) -> Plan:
    """Profile the space on `executor`, and resolve its remaining `auto` values.

    On GPUs, this also sets the number of trials per GPU in `executor.allocation`.

    Raises:
        UserError: If `--time` is too short for even the reference. With nested selection, only
            if its features alone take longer than `--time`.
    """
    executor.stage = "profiling"
    selection = select_backbones(
        inputs, executor, _get_remaining_seconds(inputs, executor.allocation)
    )
    inputs = replace(inputs, space=selection.space)
    request, space, dataset = inputs.request, inputs.space, inputs.dataset
    pretraining_count = _count_pretrainings(space, is_photo=dataset.kind == "photo")
    benchmark = benchmark_gpu(inputs, executor)
    executor.allocation = apply_gpu_benchmark(inputs, executor.allocation, benchmark)
    space = space.with_overrides(get_execution_values(benchmark))
    timings = profile_space(space, dataset, executor)
    gpu_count = executor.allocation.gpu_count
    space = add_pretraining_variants(inputs, space, gpu_count, pretraining_count)
    if pretraining_count:
        concurrent_pretrainings = max(1, gpu_count) if request.is_search else 1
        pretraining_count = math.ceil(
            _count_pretrainings(space, is_photo=True) / concurrent_pretrainings
        )
    workload = _create_workload(inputs, executor.allocation, pretraining_count)
    budget = allocate_budget(Config.from_values(space.reference), timings, workload)
    estimate, concurrency = budget.estimate, workload.concurrency
    final_seconds = estimate.get_final_seconds(workload.final_seeds, concurrency)
    trial_budget = workload.seconds - estimate.pretraining - final_seconds - estimate.final_training
    trials_seconds = estimate.get_trials_seconds(budget.trial_count, concurrency)
    if not request.time_limit:
        trial_budget = max(trial_budget, trials_seconds)
    elif _is_nested(space):
        # The features are computed, and an error would only discard the model that they give.
        if trial_budget < 0:
            logger.warning(
                f"--time {format_duration(request.time_limit)} is too short here. The command "
                f"does the least that gives a model, and ends about "
                f"{format_duration(-trial_budget)} late."
            )
        trial_budget = max(trial_budget, 0)
    elif trial_budget < (0.9 * trials_seconds if space.is_grid else estimate.reference_trial):
        fixed_seconds = request.time_limit - trial_budget - estimate.pretraining
        raise UserError(
            f"--time {format_duration(request.time_limit)} is too short here: start-up and the "
            f"final evaluation take about {format_duration(fixed_seconds)}, pre-training "
            f"{format_duration(estimate.pretraining)} and each trial at least "
            f"{format_duration(estimate.reference_trial)}. Increase --time, or reduce "
            "train.episodes, pretrain.epochs or eval.test_episodes."
        )
    has_fixed_length = space.reference["train.episodes"] is not None and not request.time_limit
    # Such trials take milliseconds, and hundreds of them would only overfit the validation data.
    has_fixed_length |= has_nothing_to_train(space)
    has_fixed_count = not space.parameters or space.is_grid or has_fixed_length
    default_trial_count = _get_default_trial_count(space, executor.allocation)
    for key, value in budget.dropped_choices:
        space = space.without_choice(key, value)
    return Plan(
        id=uuid.uuid4().hex,
        command=request.command,
        time_limit=request.time_limit,
        dataset={"name": dataset.name, "fingerprint": dataset.fingerprint},
        requested_space=inputs.requested_space,
        space=space.with_auto_values(budget.values),
        dropped_choices=selection.dropped_choices
        | {value: ratio for (_, value), ratio in budget.dropped_choices.items()},
        estimate=estimate,
        trial_count=default_trial_count if has_fixed_count else None,
        trial_budget_seconds=trial_budget,
        gpu_benchmark=benchmark,
    )


def _get_remaining_seconds(inputs: ResolvedInputs, allocation: ResourceAllocation) -> float:
    # A default budget only sizes the work. --time is a limit on the whole command.
    elapsed_seconds = time.time() - inputs.request.start_time if inputs.request.time_limit else 0
    time_budget = get_time_budget(inputs, allocation)
    return time_budget - elapsed_seconds - get_overhead_seconds(inputs, allocation)


def _get_default_trial_count(space: Space, allocation: ResourceAllocation) -> int:
    if space.is_grid:
        return len(space.enumerate_grid_points())
    return max(12, 6 * allocation.max_concurrent_trials) if space.parameters else 1


def _create_workload(
    inputs: ResolvedInputs, allocation: ResourceAllocation, pretraining_count: int
) -> Workload:
    request, space, concurrency = inputs.request, inputs.space, allocation.max_concurrent_trials
    time_budget, is_timed = get_time_budget(inputs, allocation), bool(request.time_limit)
    trial_count = min_trial_count = _get_default_trial_count(space, allocation)
    is_timed_search = is_timed and bool(space.parameters) and not space.is_grid
    if is_timed_search and request.trials:
        trial_count = min_trial_count = request.trials
    elif is_timed_search:
        affordable_count = int(time_budget // _MIN_SECONDS_PER_TRIAL)
        min_trial_count = min(trial_count, max(2, concurrency, affordable_count))
    has_explicit_work = space.reference["train.episodes"] is not None and bool(request.trials)
    is_always_frozen = all(_list_frozen_settings(space))
    return Workload(
        seconds=_get_remaining_seconds(inputs, allocation),
        trial_count=trial_count,
        min_trial_count=min_trial_count,
        concurrency=concurrency,
        parallel_speedup=allocation.parallel_speedup,
        contention_factor=allocation.contention_factor,
        final_seeds=get_final_seed_count(inputs, allocation),
        pretrainings_per_backbone=pretraining_count,
        pretraining_fraction=_FROZEN_PRETRAINING_FRACTION
        if is_always_frozen
        else _PRETRAINING_FRACTION,
        split_sizes={name: len(inputs.dataset.split(name)) for name in ("train", "val", "test")},
        allow_dropping_choices=not space.is_grid and (is_timed or not has_explicit_work),
        is_hard_limit=is_timed,
        is_grid=space.is_grid,
        allow_trial_timeout=is_timed_search and not request.trials,
        final_training_fraction=_FINAL_TRAINING_FRACTION
        if _has_final_training(inputs, allocation)
        else 0,
    )


def _has_final_training(inputs: ResolvedInputs, allocation: ResourceAllocation) -> bool:
    """Return whether the plan ends with one long training of the winner's configuration."""
    space, config = inputs.space, Config.from_values(inputs.space.reference)
    is_sampled = bool(space.parameters) and not space.is_grid
    trains_from_scratch = not (config.model.uses_timm_backbone or any(_list_frozen_settings(space)))
    # One training uses one device, and would leave any other idle.
    has_one_device = allocation.node_count == 1 and allocation.gpu_count <= 1
    return (
        is_sampled
        and trains_from_scratch
        and has_one_device
        and config.train.episodes is None
        and not config.eval.is_closed_set
        and not get_final_seed_count(inputs, allocation)
    )


def _list_frozen_settings(space: Space) -> list[bool]:
    """For each value of `model.frozen`, return whether episodes leave the backbone unchanged."""
    has_no_episodes = space.reference["train.episodes"] == 0
    return [has_no_episodes or frozen for frozen in space.enumerate_values("model.frozen")]


def _count_pretrainings(space: Space, *, is_photo: bool) -> int:
    """Return the number of pre-trainings per backbone. Under `auto`, drawings need none."""
    epochs = space.reference["pretrain.epochs"]
    is_needed = is_photo or any(_list_frozen_settings(space))
    if epochs == 0 or (epochs is None and not is_needed):
        return 0
    pretraining_keys = list_pretraining_keys(space)
    parameters = [p for name, p in space.parameters.items() if name in pretraining_keys]
    for parameter in parameters:
        if parameter.distribution != "choice":
            raise UserError(
                f"{parameter.name} ranges over {format_value(parameter.values)}, and each value "
                "needs its own pre-training. List a few with choice, or set pretrain.epochs=0."
            )
    return math.prod(len(p.values) for p in parameters if p.name != "model.backbone")
