"""Throughput measurement of a repeated step, in the current process."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

# Synchronizing more often would let the GPU's queue run empty.
_SYNCHRONIZATION_INTERVAL_SECONDS = 0.2
_MIN_WARMUP_STEPS = {"cpu": 1, "cuda": 5}


class Workload(NamedTuple):
    """A step that can be repeated any number of times."""

    run_step: Callable[[], object]
    items_per_step: int = 1
    """The number of episodes or images that one step processes."""
    needs_warmup: bool = True
    """False for a long step whose factory has already run a shorter version."""


def synchronize_device(device: torch.device) -> None:
    """Wait for all queued work on `device`."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def measure_step_seconds(
    run_step: Callable[[], object], device: torch.device, min_seconds: float
) -> float:
    """Call `run_step` at least once and for at least `min_seconds`. Return the mean step time."""
    synchronize_device(device)
    start_time, step_count, steps_per_interval = time.perf_counter(), 0, 1
    while True:
        for _ in range(steps_per_interval):
            run_step()
        synchronize_device(device)
        step_count += steps_per_interval
        elapsed_seconds = time.perf_counter() - start_time
        step_seconds = elapsed_seconds / step_count
        if elapsed_seconds >= min_seconds:
            return step_seconds
        steps_per_interval = max(1, int(_SYNCHRONIZATION_INTERVAL_SECONDS / step_seconds))


def warm_up_workload(workload: Workload, device: torch.device, min_seconds: float) -> None:
    """Run steps until kernels are selected, graphs captured and prefetched batches consumed."""
    if workload.needs_warmup:
        for _ in range(_MIN_WARMUP_STEPS[device.type]):
            workload.run_step()
        measure_step_seconds(workload.run_step, device, min_seconds)


def measure_throughput(workload: Workload, device: torch.device, min_seconds: float) -> float:
    """Return the items per second of a workload that has been warmed up."""
    return workload.items_per_step / measure_step_seconds(workload.run_step, device, min_seconds)
