"""Checks that the faster ways to run a training step compute what the plain one does."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pipeline.core.cuda_graph import WARMUP_CALLS
from pipeline.training.job import TrainingJob
from pipeline.training.loop import TrainingLoop
from pipeline.training.pretrainer import Pretrainer
from pipeline.training.protocols import create_trainer
from search_spaces import ConfigValues

_COMPARED_STEPS = WARMUP_CALLS + 4
# Relative to the length of the update. Atomic additions make even two eager runs differ slightly.
_MAX_UPDATE_ERROR = 0.1
# The fused gradient's error may be this multiple of torch's, plus this fraction of the gradient.
_MAX_ERROR_RATIO, _MAX_EXTRA_ERROR = 2, 0.02


def create_short_job(job: TrainingJob, values: ConfigValues) -> TrainingJob:
    """Return `job` with `values`, for a few episodes that need no pre-trained backbone."""
    lengths = {"pretrain.epochs": 0, "train.episodes": 100, "train.schedule": "constant"}
    return replace(job, config=job.config.with_values(lengths | values))


def _iter_loops(
    job: TrainingJob, values: ConfigValues, device: torch.device
) -> Iterator[TrainingLoop[Any]]:
    """Yield a new loop for each training stage of `job`, with `values` set."""
    yield create_trainer(create_short_job(job, values), device)
    if job.config.pretrain.epochs != 0:
        lengths = {"pretrain.epochs": 1, "pretrain.first_size": job.config.pretrain.size}
        config = job.config.with_values(lengths | values)
        yield Pretrainer(config, job.train_split, device, job.checkpoint_path)


def check_capture(job: TrainingJob, device: torch.device) -> None:
    """Raise ValueError unless captured steps give the weights that eager steps give."""
    updates = [
        list(map(_compute_update, _iter_loops(job, {"train.capture": capture}, device)))
        for capture in (False, True)
    ]
    for expected, actual in zip(*updates, strict=True):
        if not (error := _compute_relative_error(actual, expected)) <= _MAX_UPDATE_ERROR:
            raise ValueError(f"its weight update differs from the eager one by {error:.0%}")


def check_fused_kernels(job: TrainingJob, device: torch.device) -> None:
    """Raise ValueError unless their gradient is about as close to fp32's as torch's own is."""
    variants: list[ConfigValues] = [
        {"train.fused_kernels": False, "train.precision": "fp32"},
        {"train.fused_kernels": False},
        {"train.fused_kernels": True},
    ]
    gradients = [list(map(_compute_gradient, _iter_loops(job, v, device))) for v in variants]
    for expected, unfused, fused in zip(*gradients, strict=True):
        unfused_error, error = (_compute_relative_error(g, expected) for g in (unfused, fused))
        if not error <= _MAX_ERROR_RATIO * unfused_error + _MAX_EXTRA_ERROR:
            raise ValueError(
                f"their gradient differs from the fp32 one by {error:.0%}, and torch's by "
                f"{unfused_error:.0%}"
            )
    if job.config.train.capture:
        check_capture(job, device)


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))


def _compute_update(loop: TrainingLoop[Any]) -> Tensor:
    """Return the change [parameters] that a few steps make."""

    def flatten_parameters() -> Tensor:
        return torch.cat([p.detach().flatten() for p in loop.module.parameters()])

    initial = flatten_parameters()
    for _ in range(_COMPARED_STEPS):
        loop.train_step()
    return flatten_parameters() - initial


def _compute_gradient(loop: TrainingLoop[Any]) -> Tensor:
    """Return the gradient [parameters] of the first step."""
    loop.compute_gradients(loop.load_batch(0))
    return torch.cat([p.grad.flatten() for p in loop.module.parameters() if p.grad is not None])
