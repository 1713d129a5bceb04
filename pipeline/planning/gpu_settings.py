"""The planner's use of GPUs: run the benchmark, apply its result, and give every GPU work."""

from dataclasses import replace
from functools import partial

from pipeline.distributed.executor import Executor, Task, TaskContext
from pipeline.planning.gpu_benchmark import run_gpu_benchmark
from pipeline.planning.inputs import ResolvedInputs
from pipeline.planning.profiler import create_scratch_job, get_worst_case_config
from pipeline.planning.resources import get_max_trials_per_gpu, share_gpus
from pipeline.schemas.config import SCHEMA, Config
from pipeline.schemas.gpu_benchmark import GpuBenchmark
from pipeline.schemas.resources import ResourceAllocation
from pipeline.training.protocols import create_trainer
from search_spaces import ConfigValues, Space
from search_spaces.loading import parse_overrides
from search_spaces.parameters import Parameter

_PRETRAINING_LR_FACTORS = (1, 0.5, 2, 0.25, 0.7, 1.4, 0.35, 2.8)


def benchmark_gpu(inputs: ResolvedInputs, executor: Executor) -> GpuBenchmark | None:
    """Benchmark the reference on one GPU. Return None without a GPU or anything to train."""
    if not executor.allocation.gpus_per_node:
        return None
    space, reference = inputs.space, Config.from_values(inputs.space.reference)
    worst_case = get_worst_case_config(space, reference.model.head)
    worst_cases = [
        worst_case.with_values({"model.backbone": name})
        for name in space.enumerate_values("model.backbone")
    ]
    max_trials = (
        1 if inputs.request.gpus_per_trial else get_max_trials_per_gpu(inputs, executor.allocation)
    )
    with create_scratch_job(reference, inputs.dataset) as job:
        return executor.run(Task(partial(_benchmark_if_trainable, worst_cases, max_trials), job))


def _benchmark_if_trainable(
    worst_cases: list[Config], max_trials: int, context: TaskContext
) -> GpuBenchmark | None:
    config = context.job.config
    values = {"pretrain.epochs": 0, "train.episodes": 1, "train.capture": False}
    trainer = create_trainer(
        replace(context.job, config=config.with_values(values)), context.device
    )
    return run_gpu_benchmark(worst_cases, max_trials, context) if trainer.total_steps else None


def get_execution_values(benchmark: GpuBenchmark | None) -> ConfigValues:
    """Return the keys that `benchmark` decides."""
    return {
        "train.capture": benchmark is not None and benchmark.uses_capture,
        "train.fused_kernels": benchmark is not None and benchmark.uses_fused_kernels,
    }


def apply_gpu_benchmark(
    inputs: ResolvedInputs, allocation: ResourceAllocation, benchmark: GpuBenchmark | None
) -> ResourceAllocation:
    """Return `allocation` with the measured number of trials per GPU, unless the user set one."""
    if benchmark is None or not allocation.gpus_per_node or inputs.request.gpus_per_trial:
        return allocation
    count = min(benchmark.trials_per_gpu, get_max_trials_per_gpu(inputs, allocation))
    shared = share_gpus(inputs, allocation, count)
    rates = benchmark.total_rates
    return replace(shared, measured_contention=count * rates[1] / rates.get(count, rates[1]))


def add_pretraining_variants(
    inputs: ResolvedInputs, space: Space, gpu_count: int, pretraining_count: int
) -> Space:
    """Resolve `pretrain.lr_count`, and make that many values of `pretrain.lr` searched.

    One pre-training runs on one GPU, so a search uses its other GPUs for other learning rates.

    Args:
        inputs: The run's inputs.
        space: The space to extend.
        gpu_count: The number of GPUs of the run.
        pretraining_count: The number of pre-trainings per backbone that `space` already needs.
    """
    config = Config.from_values(space.reference)
    is_fixed = "pretrain.lr" in {
        *space.parameters,
        *parse_overrides(inputs.request.overrides, SCHEMA),
    }
    if is_fixed or not pretraining_count or not space.parameters or space.is_grid:
        return space.with_auto_values({"pretrain.lr_count": 1})
    spare_count = 1 if config.model.uses_timm_backbone else max(1, gpu_count // pretraining_count)
    factors = _PRETRAINING_LR_FACTORS[: config.pretrain.lr_count or spare_count]
    space = space.with_auto_values({"pretrain.lr_count": len(factors)})
    if len(factors) == 1:
        return space
    rates = [config.pretrain.lr, *(float(f"{config.pretrain.lr * f:.3g}") for f in factors[1:])]
    # First, since other parameters' conditions may refer to it.
    parameter = {"pretrain.lr": Parameter("pretrain.lr", "choice", rates)}
    return replace(space, parameters=parameter | space.parameters)
