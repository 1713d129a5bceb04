import math
from contextlib import nullcontext

import pytest
import torch

from pipeline.distributed.file_server import HeadConnectionError
from pipeline.distributed.worker import RemoteJob
from pipeline.tuning.training_task import TrainingTask
from tests.support import CPU, create_job


def test_a_lost_head_connection_is_raised_so_that_tune_restarts_the_trial(
    blobs, tmp_path, monkeypatch
):
    # The file server is unreachable, as it is for a worker whose node is shutting down.
    monkeypatch.setattr("pipeline.distributed.file_server._get_file_server", lambda: None)
    # These two need a connection to Ray.
    monkeypatch.setattr("pipeline.distributed.worker.watch_stop_request", nullcontext)
    monkeypatch.setattr("pipeline.distributed.worker.get_granted_device", lambda: CPU)
    job = RemoteJob(create_job(blobs, tmp_path), None, torch.get_num_threads(), "uncached-dataset")
    with pytest.raises(HeadConnectionError):
        next(TrainingTask(job, deadline=math.inf).iter_messages())
