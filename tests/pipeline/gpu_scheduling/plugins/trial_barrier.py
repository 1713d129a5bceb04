"""Holds each trial until four have started, since a short one could free its GPU before that."""

import os
import time
import traceback
from pathlib import Path

from fsl_models.heads.lmpnet import LMPNetHead

_TIMEOUT_SECONDS = 180


class BarrierHead(LMPNetHead):
    def __init__(self, channels, options):
        super().__init__(channels, options)
        if not any(frame.name == "iter_messages" for frame in traceback.extract_stack()):
            return
        directory = Path(os.environ["CHECKPOINT_DIRECTORY"]).parents[1] / "started"
        directory.mkdir(exist_ok=True)
        (directory / str(os.getpid())).touch()
        deadline = time.time() + _TIMEOUT_SECONDS
        while len(list(directory.iterdir())) < 4 and time.time() < deadline:
            time.sleep(0.1)
