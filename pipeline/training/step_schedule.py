"""How a training's steps are divided over its schedule, and their adjustment to a time budget.

A schedule has nine segments. With a time budget, the length of each is chosen from the measured
speed when the previous one ends. Those lengths are the only time-dependent input, so a training
that is given them repeats the weights.
"""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from pipeline.schemas.validation_record import MAX_RESOURCE

SEGMENT_COUNT = MAX_RESOURCE


def get_segment_lengths(milestones: Sequence[int]) -> list[int]:
    """Return the number of steps in each segment, as the `segment_steps` keys list them."""
    return [end - start for start, end in pairwise([0, *milestones])]


class StepSchedule:
    """Maps step numbers to the progress of a schedule.

    Args:
        total_steps: The length of the training, or the first estimate of it.
        segment_weights: `even`, or the relative length of each segment.
        time_budget: If given, the seconds from now in which the training must end.
        get_step_cost: The relative duration of a step at a progress from 0 to 1.

    Attributes:
        milestones: The number of steps at the end of each segment.
    """

    def __init__(
        self,
        total_steps: int,
        segment_weights: str | Sequence[float] = "even",
        time_budget: float | None = None,
        get_step_cost: Callable[[float], float] = lambda progress: 1.0,
    ) -> None:
        self._deadline: float | None = None
        if time_budget is not None and total_steps:
            self._deadline = time.time() + time_budget
            total_steps = max(total_steps, SEGMENT_COUNT)
        self._is_even = isinstance(segment_weights, str)
        weights = [1] * SEGMENT_COUNT if isinstance(segment_weights, str) else segment_weights
        totals = list(accumulate(weights))
        self.milestones = [math.ceil(total_steps * total / totals[-1]) for total in totals[:-1]]
        self.milestones.append(total_steps)
        self._step_costs = [get_step_cost((i + 0.5) / SEGMENT_COUNT) for i in range(SEGMENT_COUNT)]

    @property
    def is_timed(self) -> bool:
        return self._deadline is not None

    def get_progress(self, step: int) -> float:
        """Return the fraction of the schedule that is complete after `step` steps."""
        if self._is_even and not self.is_timed:
            return step / self.milestones[-1]
        index = bisect_right(self.milestones, step)
        if index == SEGMENT_COUNT:
            return 1.0
        start = self.milestones[index - 1] if index else 0
        return (index + (step - start) / (self.milestones[index] - start)) / SEGMENT_COUNT

    def fit_remaining_segments(
        self, segment_index: int, step_seconds: float, reserved_seconds: float
    ) -> None:
        """Give the segments after `segment_index` the equal length that uses up the time budget.

        Args:
            segment_index: The segment that has just ended.
            step_seconds: The mean duration of its steps.
            reserved_seconds: The part of the remaining time that is needed for other work.
        """
        remaining_costs = self._step_costs[segment_index + 1 :]
        if self._deadline is None or not remaining_costs:
            return
        seconds_per_cost = step_seconds / self._step_costs[segment_index]
        seconds = self._deadline - time.time() - reserved_seconds
        length = max(1, int(seconds / (seconds_per_cost * sum(remaining_costs))))
        for index in range(segment_index + 1, SEGMENT_COUNT):
            self.milestones[index] = self.milestones[index - 1] + length

    def get_state(self) -> dict[str, Any] | None:
        """Return what a checkpoint stores, which is None without a time budget."""
        if self._deadline is None:
            return None
        return {"milestones": list(self.milestones), "seconds_left": self._deadline - time.time()}

    def restore_state(self, state: dict[str, Any] | None) -> None:
        """Continue with the lengths and the time that a checkpoint had, instead of a new budget."""
        if state is None:
            self._deadline = None
        else:
            self.milestones = list(state["milestones"])
            self._deadline = time.time() + state["seconds_left"]
