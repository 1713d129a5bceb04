"""Measuring on the user's GPU whether graph capture, fused kernels and sharing it are faster.

All training happens in disposable processes, since a failed capture can leave CUDA unusable.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from pipeline.core.cuda_graph import WARMUP_CALLS
from pipeline.core.devices import configure_training_process, describe_device
from pipeline.core.disposable_process import DisposableProcess
from pipeline.core.errors import AccelerationError, is_out_of_memory
from pipeline.distributed.executor import TaskContext
from pipeline.evaluation.embedding_cache import get_cache_bytes
from pipeline.planning.gpu_checks import check_capture, check_fused_kernels, create_short_job
from pipeline.schemas.config import Config
from pipeline.schemas.gpu_benchmark import GpuBenchmark
from pipeline.training.job import TrainingJob
from pipeline.training.loop import TrainingLoop
from pipeline.training.protocols import create_trainer
from search_spaces import ConfigValues

_Check = Callable[[TrainingJob, torch.device], None]

_TRIAL_COUNTS = (1, 2, 4)
_TIMED_SECONDS = 1.0
_START_DELAY_SECONDS = 0.1
_CHECK_TIMEOUT_SECONDS = 120
# By the key that each verifies, in the order in which they are tried.
_CHECKS: dict[str, _Check] = {
    "train.capture": check_capture,
    "train.fused_kernels": check_fused_kernels,
}
# Both also save CPU time or memory, so they are used unless they are clearly slower.
_MIN_SPEEDUP = 0.9
_CUDA_CONTEXT_BYTES = 1_000_000_000
_USABLE_MEMORY_FRACTION = 0.9
# The loop of the current disposable process.
_loop: TrainingLoop[Any]


class _Outcome(NamedTuple):
    """The rate with a key enabled, or why it must not be. Both are None if it was not tried."""

    rate: float | None = None
    error: str | None = None


def run_gpu_benchmark(
    worst_case_configs: Sequence[Config], max_trials_per_gpu: int, context: TaskContext
) -> GpuBenchmark:
    """Benchmark `context.job` on `context.device`.

    Args:
        worst_case_configs: The configurations whose memory use limits the trials per GPU.
        max_trials_per_gpu: The limit from CPU cores, host memory and the number of trials.
        context: Its job's `train.capture` and `train.fused_kernels` are tried unless False.
    """
    job, device = context.job, context.device
    trial_counts = [count for count in _TRIAL_COUNTS if count <= max_trials_per_gpu]
    with ExitStack() as stack:
        # Started together, since each takes seconds to import torch.
        process_count = 1 + (trial_counts[-1] if len(trial_counts) > 1 else 0)
        probe, *trials = [
            stack.enter_context(closing(DisposableProcess())) for _ in range(process_count)
        ]
        for future in [process.submit(_configure_process) for process in (probe, *trials)]:
            future.result()
        values: ConfigValues = {"train.capture": False, "train.fused_kernels": False}
        eager_rate = _measure_total_rate([probe], create_short_job(job, values), device)
        jobs = [create_short_job(replace(job, config=c), values) for c in worst_case_configs]
        max_fitting = probe.submit(_count_fitting_trials, jobs, device).result() if trials else 1
        rate, outcomes = eager_rate, dict.fromkeys(_CHECKS, _Outcome())
        for key, check in _CHECKS.items():
            requested = job.config.to_values()[key]
            # After a failure, the probe's CUDA context may be unusable.
            if requested is False or any(outcome.error for outcome in outcomes.values()):
                continue
            candidate = replace(job, config=job.config.with_values(values | {key: True}))
            outcomes[key] = _check_and_measure(probe, check, candidate, device)
            new_rate = outcomes[key].rate
            if new_rate and (requested or new_rate >= _MIN_SPEEDUP * rate):
                rate, values[key] = new_rate, True
        probe.close()
        total_rates = {1: rate} | {
            count: _measure_total_rate(trials[:count], create_short_job(job, values), device)
            for count in trial_counts[1:]
            if count <= max_fitting
        }
    captured, fused = outcomes.values()
    return GpuBenchmark(
        device_name=describe_device(device),
        eager_rate=eager_rate,
        captured_rate=captured.rate,
        capture_error=captured.error,
        uses_capture=bool(values["train.capture"]),
        fused_rate=fused.rate,
        fusion_error=fused.error,
        uses_fused_kernels=bool(values["train.fused_kernels"]),
        total_rates=total_rates,
    )


def _measure_total_rate(
    processes: Sequence[DisposableProcess], job: TrainingJob, device: torch.device
) -> float:
    """Return the episodes per second of `processes` together, as they all train `job`."""
    for prepared in [process.submit(_prepare_loop, job, device) for process in processes]:
        prepared.result()
    start_time = time.time() + _START_DELAY_SECONDS
    rates = [process.submit(_measure_rate, start_time) for process in processes]
    return sum(rate.result() for rate in rates)


def _check_and_measure(
    process: DisposableProcess, check: _Check, job: TrainingJob, device: torch.device
) -> _Outcome:
    try:
        process.submit(check, job, device).result(_CHECK_TIMEOUT_SECONDS)
        return _Outcome(rate=_measure_total_rate([process], create_short_job(job, {}), device))
    except Exception as error:
        cause = error.__context__ if isinstance(error, AccelerationError) else None
        return _Outcome(error=str(cause or error).partition("\n")[0][:200] or type(error).__name__)


# The remaining functions run in a disposable process.


def _configure_process() -> None:
    configure_training_process()
    torch.set_num_threads(1)


def _prepare_loop(job: TrainingJob, device: torch.device) -> None:
    global _loop
    _loop = create_trainer(job, device)
    _run_steps(_loop, WARMUP_CALLS + 2)


def _measure_rate(start_time: float) -> float:
    time.sleep(max(0, start_time - time.time()))
    first_step, start_time = _loop.step, time.time()
    step_count = 1
    while time.time() - start_time < _TIMED_SECONDS:
        _run_steps(_loop, step_count)
        # Few synchronizations, so that the host runs ahead of the GPU as it does in training.
        step_count = min(2 * step_count, 64)
    return (_loop.step - first_step) / (time.time() - start_time)


def _run_steps(loop: TrainingLoop[Any], step_count: int) -> None:
    for _ in range(step_count):
        loop.train_step()
    if loop.device.type == "cuda":
        torch.cuda.synchronize()


def _count_fitting_trials(jobs: Sequence[TrainingJob], device: torch.device) -> float:
    """Return how many of the most memory-hungry of `jobs` fit on the GPU."""
    if device.type != "cuda":
        return math.inf
    try:
        for job in jobs:
            _run_steps(create_trainer(job, device), 1)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return 1
    trial_bytes = torch.cuda.max_memory_reserved() + get_cache_bytes(device) + _CUDA_CONTEXT_BYTES
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return float(_USABLE_MEMORY_FRACTION * free_bytes / trial_bytes)
