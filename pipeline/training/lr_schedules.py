"""Learning rate schedules, as multipliers of the peak learning rate."""

import math

from pipeline.schemas.options import TrainOptions
from pipeline.training.step_schedule import StepSchedule

_WARMUP_FRACTION = 0.05


def cosine_with_warmup(
    step: int, schedule: StepSchedule, warmup_fraction: float = _WARMUP_FRACTION
) -> float:
    """Return a cosine decay from 1 to 0, multiplied by a linear warmup."""
    warmup = min(1.0, schedule.get_progress(step + 1) / warmup_fraction)
    return warmup * (1 + math.cos(math.pi * schedule.get_progress(step))) / 2


def compute_lr_multiplier(options: TrainOptions, episode: int, schedule: StepSchedule) -> float:
    """Return the multiplier of `train.schedule` at `episode`."""
    periods = episode / options.decay_every
    return {
        "cosine": cosine_with_warmup(episode, schedule),
        "step": options.decay ** math.floor(periods),
        "linear": 1 - (1 - options.decay) * min(periods, 1),
        "constant": 1.0,
    }[options.schedule]
