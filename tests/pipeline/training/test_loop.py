"""Resuming a training loop, including from checkpoints that are corrupt or cannot be written."""

import logging
from dataclasses import replace

import pytest
import torch
from torch import nn

from pipeline.core import stop_request
from pipeline.core.atomic_io import PARTIAL_SUFFIX, get_previous_path
from pipeline.core.errors import DiskFullError
from pipeline.training.checkpoint import read_checkpoint, write_checkpoint
from pipeline.training.loop import TrainingLoop
from pipeline.training.optimizer import Optimizer, ParameterGroup
from pipeline.training.step_schedule import StepSchedule


class RegressionLoop(TrainingLoop):
    """Trains two convolutions to output zero. Their equal shapes would hide swapped state."""

    def __init__(self, checkpoint_path, *, reverse_parameters=False):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Conv2d(12, 12, 3), nn.Conv2d(12, 12, 3))
        module.to(memory_format=torch.channels_last)
        parameters = list(module.parameters())[:: -1 if reverse_parameters else 1]
        muon_parameters = [layer.weight for layer in module]
        optimizer = Optimizer([ParameterGroup(parameters, 0.01)], 0.1, muon_parameters)
        super().__init__(module, optimizer, checkpoint_path, StepSchedule(9))

    def get_lr_multiplier(self, step):
        return 1 / (1 + step)

    def load_batch(self, step):
        return torch.randn(2, 12, 5, 5, generator=torch.Generator().manual_seed(step))

    def compute_loss(self, batch):
        return self.module(batch).square().mean()


@pytest.fixture
def checkpoint_path(tmp_path):
    """A checkpoint from step 6, whose fallback is from step 3."""
    loop = RegressionLoop(tmp_path / "loop.pt")
    for step in (3, 6):
        loop.train_until(step)
        loop.save_checkpoint()
    return loop.checkpoint_path


def assert_continues_like_uninterrupted_loop(loop):
    uninterrupted_loop = RegressionLoop(loop.checkpoint_path.with_name("uninterrupted.pt"))
    uninterrupted_loop.train_until(9)
    loop.train_until(9)
    expected = uninterrupted_loop.module.state_dict()
    torch.testing.assert_close(loop.module.state_dict(), expected, rtol=0, atol=0)


def test_a_stop_request_saves_the_step_that_it_interrupted(checkpoint_path, monkeypatch):
    loop = RegressionLoop(checkpoint_path)
    loop.module.register_forward_hook(lambda *_: stop_request.request_stop())
    with monkeypatch.context() as patch:
        patch.setattr(stop_request, "_is_requested", False)
        with pytest.raises(stop_request.StopRequested):
            loop.train_until(9)
    resumed_loop = RegressionLoop(checkpoint_path)
    assert resumed_loop.step == 7
    assert_continues_like_uninterrupted_loop(resumed_loop)


def test_optimizer_state_is_restored_by_name_and_not_by_position(checkpoint_path):
    loop = RegressionLoop(checkpoint_path, reverse_parameters=True)
    assert loop.step == 6 and not loop.used_fallback_checkpoint
    assert_continues_like_uninterrupted_loop(loop)


def test_optimizer_state_stored_as_a_list_is_restored_by_position(checkpoint_path):
    checkpoint = read_checkpoint(checkpoint_path)
    state_list = list(checkpoint.optimizer_state.values())
    write_checkpoint(checkpoint_path, replace(checkpoint, optimizer_state=state_list))
    loop = RegressionLoop(checkpoint_path)
    assert loop.step == 6
    assert_continues_like_uninterrupted_loop(loop)


def truncate_to_half(content):
    return content[: len(content) // 2]


def truncate_to_zero(content):
    return b""


def flip_middle_bit(content):
    index = len(content) // 2
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


@pytest.mark.parametrize("corrupt_content", [truncate_to_half, truncate_to_zero, flip_middle_bit])
@pytest.mark.parametrize(("corrupt_file_count", "expected_step"), [(1, 3), (2, 0)])
def test_a_corrupt_checkpoint_falls_back_to_the_previous_one_or_to_step_zero(
    checkpoint_path, caplog, corrupt_content, corrupt_file_count, expected_step
):
    for path in [checkpoint_path, get_previous_path(checkpoint_path)][:corrupt_file_count]:
        path.write_bytes(corrupt_content(path.read_bytes()))
    loop = RegressionLoop(checkpoint_path)
    assert loop.step == expected_step and loop.used_fallback_checkpoint
    (log_record,) = caplog.records
    assert log_record.levelno == logging.WARNING and "loop.pt is corrupt" in log_record.message
    assert_continues_like_uninterrupted_loop(loop)


def test_a_crash_between_the_two_renames_resumes_from_the_renamed_checkpoint(checkpoint_path):
    checkpoint_path.replace(get_previous_path(checkpoint_path))
    assert RegressionLoop(checkpoint_path).step == 6


def test_a_full_disk_raises_and_keeps_both_checkpoints(checkpoint_path):
    loop = RegressionLoop(checkpoint_path)
    checkpoint_path.with_name(checkpoint_path.name + PARTIAL_SUFFIX).symlink_to("/dev/full")
    with pytest.raises(DiskFullError, match=r"is full: cannot write .*loop\.pt"):
        loop.save_checkpoint()
    assert sorted(read_checkpoint(path).step for path in checkpoint_path.parent.iterdir()) == [3, 6]
