import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.models.factory import copy_state_dict
from pipeline.schemas.options import PretrainOptions
from pipeline.training.pretrainer import get_crop_size, get_typical_crop_size, pretrain_backbone
from pipeline.training.protocols import create_trainer
from tests.support import CPU, create_job


@pytest.mark.integration
def test_trials_that_differ_in_episodic_keys_share_one_pretrained_backbone(blobs, tmp_path):
    values = {"pretrain.epochs": 5}
    first_job = create_job(blobs, tmp_path, values)
    second_job = create_job(blobs, tmp_path, values | {"train.lr": 0.1, "model.layers": 3})
    first_statuses, second_statuses = [], []
    pretrain_backbone(first_job, CPU, first_statuses.append)
    pretrain_backbone(second_job, CPU, second_statuses.append)
    assert first_statuses and not second_statuses
    assert list(first_job.pretrained_directory.iterdir()) == [first_job.pretrained_path]

    first_state, second_state, random_state = (
        copy_state_dict(create_trainer(job, CPU).model.backbone)
        for job in (first_job, second_job, create_job(blobs, tmp_path))
    )
    torch.testing.assert_close(first_state, second_state)
    name = "blocks.0.conv.weight"
    assert not torch.equal(first_state[name], random_state[name])


@given(st.integers(4, 224), st.integers(4, 224))
def test_the_crop_size_grows_monotonically_to_the_final_size(first_size, final_size):
    options = PretrainOptions(first_size=first_size, size=final_size)
    sizes = [get_crop_size(options, step / 50) for step in range(1, 51)]
    assert sizes == sorted(sizes) and sizes[-1] == final_size
    assert 0 <= sizes[0] - min(first_size, final_size) <= 2
    assert sizes[0] - 2 <= get_typical_crop_size(options) <= final_size
