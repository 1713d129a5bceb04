"""A plug-in head that pauses training on request, so that no test step depends on timing.

A trial pauses while /tmp/pause-PHASE exists on its worker, and writes its GPU allocation to
/tmp/paused-PHASE-PID. PHASE is `start` before its first validation, and `validated` after it.
"""

import json
import os
import time
from pathlib import Path

from torch import Tensor

from fsl_models.heads.protonet import ProtoNetHead
from pipeline.core.stop_request import is_stop_requested


class PausingHead(ProtoNetHead):
    has_validated = False

    def forward(self, state: list[Tensor], queries: Tensor) -> Tensor:
        if self.training:
            _pause_if_requested("validated" if self.has_validated else "start")
        else:
            self.has_validated = True
        return super().forward(state, queries)


def _pause_if_requested(phase: str) -> None:
    if not (request_path := Path(f"/tmp/pause-{phase}")).exists():
        return
    import ray

    # The planner's GPU benchmark trains in processes that are not Ray workers.
    if not ray.is_initialized():
        return
    context = ray.get_runtime_context()
    # Only trials pause. The profiler has no placement group.
    if context.get_placement_group_id():
        allocation = {
            "gpu_fraction": context.get_assigned_resources().get("GPU", 0),
            "gpu_ids": os.environ.get("CUDA_VISIBLE_DEVICES"),
        }
        temp_path = Path(f"/tmp/allocation-{os.getpid()}")
        temp_path.write_text(json.dumps(allocation))
        temp_path.rename(f"/tmp/paused-{phase}-{os.getpid()}")
        while request_path.exists() and not is_stop_requested():
            time.sleep(0.2)
