"""A trial's training on a worker, and the classification of its errors."""

import errno
import socket
from collections.abc import Generator
from dataclasses import dataclass

import ray

from data_prep import DataError
from pipeline.core.errors import DiskFullError, DivergedError, GpuUnavailableError, is_out_of_memory
from pipeline.distributed.actor_pool import RESTARTABLE_ERRORS
from pipeline.distributed.worker import RemoteJob, describe_granted_device
from pipeline.schemas.trial import TrialAttempt, TrialState
from pipeline.training.protocols import create_trainer
from pipeline.training.trainer import Trainer
from pipeline.tuning.trainable import (
    Message,
    make_abort_message,
    make_end_message,
    make_failure_message,
    make_start_message,
    make_validation_message,
)

_MAX_REASON_LENGTH = 1000


@dataclass(frozen=True)
class TrainingTask:
    """The `TrialTask` that trains a job until it ends or `deadline` passes."""

    remote_job: RemoteJob
    deadline: float

    def iter_messages(self) -> Generator[Message, None, None]:
        try:
            with self.remote_job.open_context() as context:
                trainer = create_trainer(context.job, context.device)
                yield make_start_message(_describe_attempt(trainer))
                for record in trainer.iter_validations(self.deadline):
                    # The study must never be ahead of the checkpoint in the run directory.
                    context.upload_outputs()
                    yield make_validation_message(record)
        except RESTARTABLE_ERRORS:
            # Tune then restarts the trial, as if its process had died.
            raise
        except Exception as error:
            yield make_error_message(error)
            # Reached only after a failure message.
            raise


def make_error_message(error: Exception) -> Message:
    """Return the message that ends the trial, or aborts the search, after `error`."""
    if isinstance(error, TimeoutError):
        return make_end_message(TrialState.TIMED_OUT, str(error))
    if isinstance(error, DivergedError):
        return make_end_message(TrialState.DIVERGED, str(error))
    if isinstance(error, DiskFullError | DataError | GpuUnavailableError):
        return make_abort_message(str(error))
    if getattr(error, "errno", None) == errno.ENOSPC:
        return make_abort_message(str(DiskFullError.from_target("a trial's files")))
    reason = f"{type(error).__name__}: {error}"[:_MAX_REASON_LENGTH]
    return make_failure_message(reason, is_out_of_memory=is_out_of_memory(error))


def _describe_attempt(trainer: Trainer) -> TrialAttempt:
    return TrialAttempt(
        host=socket.gethostname(),
        node_id=ray.get_runtime_context().get_node_id()[:8],
        start_episode=trainer.step,
        used_fallback_checkpoint=trainer.used_fallback_checkpoint,
        device=describe_granted_device(),
    )
