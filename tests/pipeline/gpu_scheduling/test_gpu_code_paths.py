"""The code that only a GPU selects, run on a CPU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from fsl_models import HEADS
from pipeline.core.errors import AccelerationError
from pipeline.data import batch_loader
from pipeline.data.episodes import EpisodeSampler, RngStream
from pipeline.data.images import load_entire_split
from pipeline.evaluation.evaluator import evaluate_episodes
from pipeline.planning.gpu_checks import check_fused_kernels
from pipeline.schemas.options import EpisodeShape
from pipeline.training import loop
from pipeline.training.newton_schulz import orthogonalize_each, orthogonalize_in_batches
from pipeline.training.pretrainer import Pretrainer
from pipeline.training.protocols import create_trainer
from tests.support import CPU, create_job, create_test_model

FP32 = {"train.precision": "fp32"}
needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu covers this")
SHAPES = st.tuples(st.sampled_from([4, 6, 40]), st.integers(1, 5), st.sampled_from([1, 3]))


@given(st.lists(SHAPES, min_size=1, max_size=6))
def test_batched_orthogonalization_equals_the_separate_one(shapes):
    generator = torch.Generator().manual_seed(0)
    gradients = [
        torch.randn(
            rows, channels, size, size, generator=generator, dtype=torch.float64
        ).contiguous(memory_format=torch.channels_last)
        for rows, channels, size in shapes
    ]
    expected = orthogonalize_each(gradients, torch.float64)
    torch.testing.assert_close(orthogonalize_in_batches(gradients, torch.float64), expected)


@pytest.mark.parametrize("cache_bytes", [10**9, 30_000], ids=["cached", "streamed"])
@pytest.mark.parametrize("head", ["lmpnet", "protonet", "frn"])
def test_batched_evaluation_equals_the_sequential_one(blobs, head, cache_bytes):
    model, split = create_test_model(head=head), blobs.split("val")
    sampler = EpisodeSampler(split.counts, EpisodeShape(3, 2, 4), seed=0)
    episodes = sampler.sample_episodes(RngStream.SCORING, range(15))
    expected = evaluate_episodes(model, split, episodes)
    actual = evaluate_episodes(model, split, episodes, cache_bytes, episode_batch_size=7)
    assert len(np.unique(expected.predictions)) == 3
    np.testing.assert_array_equal(actual.predictions, expected.predictions)


@pytest.fixture
def resident_images(monkeypatch):
    monkeypatch.setattr(batch_loader, "get_device_copy", load_entire_split)


def test_resident_split_gives_the_same_loss(blobs, tmp_path, request):
    def compute_first_loss():
        trainer = create_trainer(create_job(blobs, tmp_path), CPU)
        (episode,) = batch = trainer.load_batch(0)
        return episode.images.source.ndim, trainer.compute_loss(batch).item()

    streamed_ndim, expected = compute_first_loss()
    request.getfixturevalue("resident_images")
    assert (streamed_ndim, compute_first_loss()) == (4, (1, expected))


def assert_step_reads_no_value(loop):
    """Fake tensors have no values, so any read on the host, which a graph would skip, raises."""
    batch = loop.load_batch(0)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake_batch = tree_map_only(torch.Tensor, mode.from_tensor, batch)
        assert loop.compute_loss(fake_batch).shape == ()


# On a CPU, IMP exits its loop early. The model contract tests cover it with fake CUDA tensors.
@pytest.mark.parametrize("head", [name for name in HEADS if name != "imp"])
def test_episodic_loss_can_be_captured(blobs, tmp_path, resident_images, head):
    trainer = create_trainer(create_job(blobs, tmp_path, {"model.frozen": False}, head), CPU)
    assert_step_reads_no_value(trainer)


def test_pretraining_loss_can_be_captured(blobs, tmp_path, resident_images):
    job = create_job(blobs, tmp_path, {"pretrain.epochs": 1})
    assert_step_reads_no_value(Pretrainer(job.config, job.train_split, CPU, job.checkpoint_path))


@pytest.fixture
def fused_job(blobs, tmp_path, monkeypatch):
    """A job whose fused kernels run in Triton's interpreter."""
    monkeypatch.setattr(loop, "_FUSED_DEVICE_TYPES", ("cpu",))
    values = {"model.width": 16, "train.way": 2, "train.shot": 1, "train.query": 1}
    return create_job(blobs, tmp_path, values | {"train.fused_kernels": True} | FP32)


@needs_interpreter
def test_fused_step_passes_the_planner_check(fused_job, resident_images, monkeypatch):
    check_fused_kernels(fused_job, CPU)
    monkeypatch.setattr("pipeline.data.augmentation_kernel.augment_rows", return_noise)
    with pytest.raises(ValueError, match="gradient differs"):
        check_fused_kernels(fused_job, CPU)


def return_noise(pixels, rows, crop_size, *parameters):
    return torch.randn(len(rows), pixels.shape[3], crop_size, crop_size)


def test_job_resumes_without_a_kernel_that_failed(fused_job, monkeypatch):
    def fail_to_compile(*arguments, **options):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("fsl_models.kernels.batch_norm.run_fused_block", fail_to_compile)
    with pytest.raises(AccelerationError, match=r"fused kernels failed \(Failed to find C"):
        create_trainer(fused_job, CPU).train_step()
    assert np.isfinite(create_trainer(fused_job, CPU).train_until(1))
