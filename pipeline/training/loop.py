"""The optimization loop that pre-training and episodic training share."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from fsl_models.kernels import enable_fused_kernels
from pipeline.core.atomic_io import write_atomically
from pipeline.core.cuda_graph import CudaGraphRunner
from pipeline.core.errors import AccelerationError, DivergedError, is_out_of_memory
from pipeline.core.stop_request import StopRequested, is_stop_requested
from pipeline.training.checkpoint import (
    Checkpoint,
    ValidationHistory,
    load_latest_checkpoint,
    write_checkpoint,
)
from pipeline.training.optimizer import Optimizer
from pipeline.training.step_schedule import StepSchedule

_CHECKPOINT_INTERVAL_SECONDS = 60
# Reading the loss synchronizes with the GPU, so it is not done on every step.
_LOSS_CHECK_INTERVAL_STEPS = {"cpu": 16, "cuda": 64}
_FUSED_DEVICE_TYPES = ("cuda",)


class TrainingLoop[Batch](ABC):
    """Trains `module`, resuming from `checkpoint_path` if that exists.

    A batch depends only on its step number, so a resumed run equals an uninterrupted one.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        checkpoint_path: Path,
        schedule: StepSchedule,
        *,
        use_cuda_graph: bool = False,
        use_fused_kernels: bool = False,
    ) -> None:
        self.module = module
        self.device = next(module.parameters()).device
        self.checkpoint_path = checkpoint_path
        self.schedule = schedule
        self.step = 0
        self.history = ValidationHistory()
        self.on_progress: Callable[[int], None] = lambda step: None
        """Called with the step number every few steps."""
        self._failure_marker = checkpoint_path.with_suffix(".eager")
        if self._failure_marker.exists():
            use_cuda_graph = use_fused_kernels = False
        self.graph_runner = CudaGraphRunner[Batch](self.device, enabled=use_cuda_graph)
        self._uses_fused_kernels = use_fused_kernels and self.device.type in _FUSED_DEVICE_TYPES
        self._optimizer = optimizer
        self._lr_multiplier = torch.zeros((), device=self.device)
        self._loss_totals = torch.zeros(2, device=self.device)
        checkpoint, self.used_fallback_checkpoint = load_latest_checkpoint(checkpoint_path)
        if checkpoint:
            self._restore_checkpoint(checkpoint)
        self._last_save_time = time.time()

    @property
    def total_steps(self) -> int:
        """The length of the training. With a time budget, it changes as the training goes on."""
        return self.schedule.milestones[-1]

    @abstractmethod
    def load_batch(self, step: int) -> Batch:
        """Return the input of `compute_loss`: device tensors and numbers in lists and tuples."""

    @abstractmethod
    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the scalar loss. This may be captured, so it must not use the host's data."""

    @abstractmethod
    def get_lr_multiplier(self, step: int) -> float:
        """Return the learning rate at `step`, as a fraction of its peak."""

    def train_step(self) -> None:
        """Run one optimization step. After AccelerationError, a new loop runs eagerly."""
        self._lr_multiplier.fill_(self.get_lr_multiplier(self.step))
        try:
            self.graph_runner.run(self._forward_backward_step, self.load_batch(self.step))
        except AccelerationError as error:
            write_atomically(self._failure_marker, f"{error}\n".encode())
            raise
        self.step += 1

    def compute_gradients(self, batch: Batch) -> Tensor:
        """Add the gradient of the loss to that of each parameter, and return the loss."""
        try:
            with enable_fused_kernels(self._uses_fused_kernels):
                loss = self.compute_loss(batch)
            loss.backward()
        except Exception as error:
            # The planner checked only the reference, on one node. Another cause will fail again.
            if not self._uses_fused_kernels or is_out_of_memory(error):
                raise
            raise AccelerationError.from_cause("a step with fused kernels", error) from error
        return loss.detach()

    def _forward_backward_step(self, batch: Batch) -> None:
        loss = self.compute_gradients(batch)
        self._optimizer.step(self._lr_multiplier)
        self._loss_totals[0] += loss
        self._loss_totals[1] += 1

    def train_until(self, last_step: int, deadline: float = math.inf) -> float:
        """Train until `step` equals `last_step`, and return the mean loss since the previous call.

        Raises:
            TimeoutError: After saving a checkpoint, if `time.time()` passes `deadline`.
            DivergedError: If the loss is not finite.
        """
        self._run_steps(last_step, deadline)
        return self._pop_mean_loss()

    def train_segments(
        self, segment_count: int, deadline: float = math.inf, reserved_seconds: float = 0
    ) -> float:
        """As `train_until`, to the end of the first `segment_count` segments of the schedule.

        `reserved_seconds` is the part of the time budget that is not available for later steps.
        """
        for index in range(segment_count):
            first_step, start_time = self.step, time.time()
            self._run_steps(self.schedule.milestones[index], deadline)
            if self.step > first_step:
                step_seconds = (time.time() - start_time) / (self.step - first_step)
                self.schedule.fit_remaining_segments(index, step_seconds, reserved_seconds)
        return self._pop_mean_loss()

    def _run_steps(self, last_step: int, deadline: float) -> None:
        self.module.train()
        check_interval = _LOSS_CHECK_INTERVAL_STEPS[self.device.type]
        while self.step < last_step:
            if is_stop_requested():
                self.save_checkpoint()
                raise StopRequested
            if time.time() > deadline:
                self.save_checkpoint()
                raise TimeoutError(f"the time limit was reached after {self.step:,} steps")
            self.train_step()
            if self.step % check_interval == 0 or self.step == last_step:
                if not self._loss_totals.isfinite().all():
                    raise DivergedError(f"the loss was not finite by step {self.step:,}")
                is_save_due = time.time() - self._last_save_time > _CHECKPOINT_INTERVAL_SECONDS
                if is_save_due and self.step < last_step:
                    self.save_checkpoint()
                self.on_progress(self.step)

    def _pop_mean_loss(self) -> float:
        loss_sum, loss_count = self._loss_totals.tolist()
        self._loss_totals.zero_()
        return float(loss_sum / max(loss_count, 1))

    def save_checkpoint(self) -> None:
        """Write the current state to `checkpoint_path`."""
        optimizer_state = self._optimizer.get_state(self.module)
        checkpoint = Checkpoint(
            self.step,
            self.module.state_dict(),
            optimizer_state,
            self._loss_totals,
            self.history,
            self.schedule.get_state(),
        )
        write_checkpoint(self.checkpoint_path, checkpoint)
        self._last_save_time = time.time()

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.module.load_state_dict(checkpoint.module_state)
        state, saved_state = self._optimizer.get_state(self.module), checkpoint.optimizer_state
        if isinstance(saved_state, list):
            saved_state = dict(zip(state, saved_state, strict=True))
        for name, tensor in state.items():
            tensor.copy_(saved_state[name])
        self._loss_totals.copy_(checkpoint.loss_totals)
        self.step, self.history = checkpoint.step, checkpoint.history
        self.schedule.restore_state(checkpoint.schedule_state)
