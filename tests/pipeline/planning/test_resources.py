from dataclasses import replace

import pytest

from pipeline.core.errors import UserError
from pipeline.planning.inputs import resolve_inputs
from pipeline.planning.resources import allocate_local_resources


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gpus_per_trial": 0.5}, r"no CUDA GPU.*--gpus-per-trial"),
        ({"gpus_per_trial": 0.5, "device": "cpu"}, "--gpus-per-trial contradicts --device cpu"),
        ({"cpus_per_trial": 9999}, r"--cpus-per-trial is 9999.*Use at most"),
    ],
)
def test_a_request_for_unavailable_hardware_is_rejected(run_request, monkeypatch, fields, message):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match=message):
        allocate_local_resources(resolve_inputs(replace(run_request, **fields)))
