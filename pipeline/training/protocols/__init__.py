"""The two evaluation protocols. docs/protocol.md describes them."""

import torch

from pipeline.training.job import TrainingJob
from pipeline.training.protocols.base import TrainingProtocol
from pipeline.training.protocols.closed_set import ClosedSetProtocol
from pipeline.training.protocols.held_out_classes import HeldOutClassProtocol
from pipeline.training.trainer import Trainer


def create_protocol(job: TrainingJob) -> TrainingProtocol:
    """Return the protocol that the job's configuration selects."""
    return ClosedSetProtocol(job) if job.config.eval.is_closed_set else HeldOutClassProtocol(job)


def create_trainer(job: TrainingJob, device: torch.device) -> Trainer:
    """Return a trainer for `job` under its protocol, resumed from its checkpoint if that exists."""
    return Trainer(job, device, create_protocol(job))
