"""Heads that simulate GPU errors on a CPU."""

import os
import secrets
import signal
import sys
from pathlib import Path

import torch

from fsl_models.heads.protonet import ProtoNetHead
from pipeline.core.errors import AccelerationError

CORRUPTS_CONTEXT, NEEDS_WHOLE_GPU, FAILS_CAPTURE = 2.0, 3.0, 4.0


class FaultyHead(ProtoNetHead):
    """`model.scale` selects the fault."""

    is_context_corrupt = False

    def __init__(self, channels, options):
        super().__init__(channels, options)
        self.fault = options.scale

    def similarity(self, state, queries):
        FaultyHead.is_context_corrupt |= self.fault == CORRUPTS_CONTEXT
        if FaultyHead.is_context_corrupt:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if self.fault == NEEDS_WHOLE_GPU:
            resources = sys.modules["ray"].get_runtime_context().get_assigned_resources()
            if resources["GPU"] < 1:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        checkpoints = Path(os.environ["CHECKPOINT_DIRECTORY"])
        if self.fault == FAILS_CAPTURE and not any(checkpoints.glob("*.eager")):
            raise AccelerationError("operation not permitted when stream is capturing")
        return super().similarity(state, queries)


class CrashingHead(ProtoNetHead):
    """Kills the process in its third model, which in the benchmark is the first captured one."""

    instance_count = 0

    def __init__(self, channels, options):
        super().__init__(channels, options)
        CrashingHead.instance_count += 1
        if CrashingHead.instance_count == 3:
            os.kill(os.getpid(), signal.SIGKILL)


class UnrepeatableHead(ProtoNetHead):
    """Gives different gradients on each run, as a wrongly captured graph would."""

    def similarity(self, state, queries):
        logits = super().similarity(state, queries)
        generator = torch.Generator().manual_seed(secrets.randbits(32))
        return logits * torch.randn(logits.shape, generator=generator)


class NanGradientHead(ProtoNetHead):
    """Gives gradients that no comparison accepts, as a wrongly compiled kernel could."""

    def similarity(self, state, queries):
        return super().similarity(state, queries) * torch.nan
