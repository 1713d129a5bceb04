"""Heads that inject faults. A cluster's workers can import them only if the search sends them."""

import os
import signal
import time
from pathlib import Path

import torch
from fault_codes import EXCEPTION, NAN_OUTPUT, OUT_OF_MEMORY, PROCESS_KILL, TRANSIENT_EXCEPTION

from fsl_models.heads.protonet import ProtoNetHead
from pipeline.training import loop

HANG_STEP = 40


class FaultyHead(ProtoNetHead):
    """Injects the fault whose code is `model.scale`."""

    def __init__(self, channels, options):
        super().__init__(channels, options)
        self.fault_code = options.scale

    def similarity(self, state, queries):
        if self.fault_code == TRANSIENT_EXCEPTION and _is_in_tune_trial():
            marker_file = Path(os.environ["FAULT_MARKER_FILE"])
            if not marker_file.exists():
                marker_file.touch()
                raise ValueError("injected transient exception")
        if self.fault_code == EXCEPTION:
            raise ValueError("injected exception")
        if self.fault_code == OUT_OF_MEMORY:
            torch.empty(2**60, dtype=torch.uint8)
        if self.fault_code == PROCESS_KILL:
            os.kill(os.getpid(), signal.SIGKILL)
        scores = super().similarity(state, queries)
        return scores * torch.nan if self.fault_code == NAN_OUTPUT else scores


class HangingHead(ProtoNetHead):
    """If $HANG_TRIALS is set, a trial checkpoints as often as possible and hangs in `HANG_STEP`."""

    step_count = 0

    def similarity(self, state, queries):
        if self.training and "HANG_TRIALS" in os.environ and _is_in_tune_trial():
            loop._CHECKPOINT_INTERVAL_SECONDS = 0
            self.step_count += 1
            if self.step_count == HANG_STEP:
                time.sleep(3600)
        return super().similarity(state, queries)


def _is_in_tune_trial():
    """Return False in the profiler and in the final evaluation, which have no placement group."""
    import ray

    return ray.is_initialized() and ray.util.get_current_placement_group() is not None
