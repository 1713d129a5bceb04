"""The batch step on one node, with Slurm's signals. The cluster integration test has two nodes."""

import os
import shutil
import signal
import time
from contextlib import suppress

import psutil
import pytest

from pipeline.training.checkpoint import read_checkpoint
from tests.pipeline.tuning.search_process import (
    assert_processes_exit,
    build_search_command,
    list_descendants,
    wait_until,
)
from tests.support import ROOT, start_module

pytestmark = [pytest.mark.integration, pytest.mark.slow]

# Before the first periodic checkpoint, and long before the first validation.
TRAINING_SECONDS = 3
HEAD_SOURCE = """\
from pathlib import Path

from fsl_models.heads.protonet import ProtoNetHead
from pipeline.training.loop import TrainingLoop

train_segments = TrainingLoop.train_segments


def mark_and_train(self, *arguments):
    Path({marker_path!r}).touch()
    return train_segments(self, *arguments)


TrainingLoop.train_segments = mark_and_train


class MarkingHead(ProtoNetHead):
    pass
"""


@pytest.mark.parametrize(
    ("signal_number", "signals_descendants", "override", "checkpoint_directory"),
    [
        pytest.param(signal.SIGUSR1, False, "pretrain.epochs=0", "checkpoints", id="time limit"),
        pytest.param(signal.SIGTERM, False, "pretrain.epochs=0", "checkpoints", id="cgroup"),
        pytest.param(signal.SIGTERM, True, "pretrain.epochs=0", "checkpoints", id="linuxproc"),
        pytest.param(signal.SIGTERM, True, "pretrain.epochs=9000", "pretrained", id="in driver"),
    ],
)
def test_a_signal_saves_a_checkpoint_and_only_the_time_limit_requeues(
    blobs, tmp_path, signal_number, signals_descendants, override, checkpoint_directory
):
    marker_path, scontrol_path = tmp_path / "is-training", tmp_path / "scontrol"
    (tmp_path / "marking_head.py").write_text(HEAD_SOURCE.format(marker_path=str(marker_path)))
    scontrol_path.symlink_to(shutil.which("echo"))
    environment = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"}
    environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": f"{ROOT}:{tmp_path}"}
    command = [*build_search_command(blobs, episode_count=900_000), "--out=out", "--trials=1"]
    command += ["--set=model.head=marking_head:MarkingHead", f"--set={override}"]
    with start_module("pipeline.cluster.slurm", *command, cwd=tmp_path, env=environment) as job:
        wait_until(marker_path.exists, job)
        time.sleep(TRAINING_SECONDS)
        assert not list(tmp_path.glob("out/*/*.pt"))
        descendants = list_descendants(job)
        for process in [job, *(descendants if signals_descendants else [])]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)
        # Slurm's default KillWait.
        stdout, stderr = job.communicate(timeout=30)
    assert_processes_exit(descendants)
    assert "same command again" in stderr and "Traceback" not in stderr, stderr
    assert ("requeue 7" in stdout) == (signal_number == signal.SIGUSR1)
    (checkpoint_path,) = tmp_path.glob(f"out/{checkpoint_directory}/*.pt")
    assert read_checkpoint(checkpoint_path).step > 0
