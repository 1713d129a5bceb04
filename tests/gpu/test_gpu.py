"""Tests that need a CUDA GPU. `make gpu` runs them without conftest.py, Ray or MLflow."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

import data_prep
from fsl_models import BACKBONES, HEADS
from pipeline import load_model
from pipeline.core.cuda_graph import WARMUP_CALLS
from pipeline.core.devices import check_cuda_works, configure_training_process, disable_tf32
from pipeline.data import images
from pipeline.data.episodes import EpisodeSampler, RngStream
from pipeline.distributed.executor import TaskContext
from pipeline.evaluation.evaluator import evaluate_episodes
from pipeline.explanation.explainer import Explainer
from pipeline.models.factory import copy_state_dict, create_model
from pipeline.models.serialization import save_model
from pipeline.planning.gpu_benchmark import run_gpu_benchmark
from pipeline.planning.gpu_checks import check_fused_kernels
from pipeline.schemas.model_metadata import ModelMetadata
from pipeline.schemas.options import EpisodeShape
from pipeline.training.pretrainer import Pretrainer
from pipeline.training.protocols import create_trainer
from tests.support import CPU, create_job, write_image_collection
from tests.timm_networks import save_network

GPU = torch.device("cuda")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
FP32 = {"train.precision": "fp32"}
CAPTURED = {"train.capture": True}
FUSED = CAPTURED | {"train.fused_kernels": True, "model.width": 64}
STEP_COUNT = 8
METHODS = {
    **{name: (name, {"model.frozen": False}) for name in [*HEADS, "layerwise", "layerwise_lmpnet"]},
    "matching with context": ("matching", {"model.context": True, "model.projection": 128}),
    "adamw": ("lmpnet", {"train.optimizer": "adamw", "model.diversity": 1, "model.mirror": True}),
}
for_every_method = pytest.mark.parametrize(("space", "values"), METHODS.values(), ids=METHODS)


@pytest.fixture(scope="module")
def glyphs():
    configure_training_process()
    return data_prep.load("glyphs")


@pytest.fixture(autouse=True)
def private_cache(glyphs, tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path / "cache"))


def flatten_tensors(tensors):
    return parameters_to_vector(tensor.detach().float().cpu().contiguous() for tensor in tensors)


def compare_captured_with_eager(job, create_loop=create_trainer, step_count=STEP_COUNT):
    """Assert that both give the same loss and weights, and return the number of replays."""
    captured, eager = (
        create_loop(replace(job, config=job.config.with_values({"train.capture": capture})), GPU)
        for capture in (True, False)
    )
    initial = flatten_tensors(eager.module.parameters())
    assert captured.train_until(step_count) == pytest.approx(
        eager.train_until(step_count), rel=0.01
    )
    actual, expected = (flatten_tensors(loop.module.parameters()) for loop in (captured, eager))
    assert (actual - expected).norm() < 0.05 * (expected - initial).norm()
    assert not eager.graph_runner.replay_count
    return captured.graph_runner.replay_count


def test_cuda_check_passes():
    check_cuda_works()
    assert torch.cuda.is_initialized()


def test_fp32_convolution_is_not_tf32():
    generator = torch.Generator().manual_seed(0)
    inputs, weight = (torch.randn(64, 64, size, size, generator=generator) for size in (32, 3))
    expected = torch.conv2d(inputs.double(), weight.double())
    with disable_tf32():
        actual = torch.conv2d(inputs.to(GPU), weight.to(GPU)).cpu()
    # TF32 gives about 3e-4.
    assert (actual - expected).norm() < 2e-5 * expected.norm()


@pytest.mark.parametrize("fraction", [0, 0.2], ids=["streamed", "resident"])
def test_batches_equal_those_on_the_cpu(glyphs, tmp_path, monkeypatch, fraction):
    monkeypatch.setattr(images, "_MAX_DEVICE_COPY_FRACTION", fraction)
    monkeypatch.setattr(images, "_device_cache", {})
    split, rows = glyphs.split("val"), np.array([7, 0, 300, 7])
    expected = images.load_images(split, rows, CPU)
    torch.testing.assert_close(images.load_images(split, rows, GPU).cpu(), expected)
    assert (images.get_device_copy(split, GPU) is None) == (fraction == 0)
    assert compare_captured_with_eager(create_job(glyphs, tmp_path)) > 0


@for_every_method
def test_loss_and_gradients_equal_those_on_the_cpu(glyphs, tmp_path, space, values):
    job, outputs = create_job(glyphs, tmp_path, values | FP32, space), []
    for device in (CPU, GPU):
        trainer = create_trainer(job, device)
        loss = trainer.compute_loss(trainer.load_batch(0))
        loss.backward()
        gradients = flatten_tensors(
            p.grad for p in trainer.model.parameters() if p.grad is not None
        )
        outputs.append((loss.item(), gradients))
    (expected_loss, expected), (actual_loss, actual) = outputs
    assert actual_loss == pytest.approx(expected_loss, rel=0.01)
    assert (actual - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("backbone", ["conv4", "resnet12"])
def test_batched_muon_gives_the_cpu_update(glyphs, tmp_path, backbone):
    job, updates = create_job(glyphs, tmp_path, FP32 | {"model.backbone": backbone}), []
    for device in (CPU, GPU):
        trainer = create_trainer(job, device)
        matrices = [p for p in trainer.model.backbone.parameters() if p.ndim > 1]
        initial = flatten_tensors(matrices)
        trainer.train_until(1)
        updates.append(flatten_tensors(matrices) - initial)
    assert (updates[1] - updates[0]).norm() < 0.05 * updates[0].norm()


@for_every_method
def test_every_method_is_captured(glyphs, tmp_path, space, values):
    job = create_job(glyphs, tmp_path, values, space)
    assert compare_captured_with_eager(job) == STEP_COUNT - WARMUP_CALLS


@for_every_method
def test_every_method_can_use_fused_kernels(glyphs, tmp_path, space, values):
    check_fused_kernels(create_job(glyphs, tmp_path, values | FUSED, space), GPU)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_backbone_can_use_fused_kernels(glyphs, tmp_path, backbone):
    values = FUSED | {"model.backbone": backbone, "pretrain.epochs": 1}
    check_fused_kernels(create_job(glyphs, tmp_path, values), GPU)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_pretraining_is_captured_at_each_crop_size(glyphs, tmp_path, backbone):
    def create_pretrainer(job, device):
        return Pretrainer(job.config, job.train_split, device, job.checkpoint_path)

    epochs = 30 * 64 / len(glyphs.split("train"))
    values = {"model.backbone": backbone, "pretrain.epochs": epochs, "pretrain.batch": 64}
    job = create_job(glyphs, tmp_path, values | {"pretrain.first_size": 20, "pretrain.size": 28})
    assert compare_captured_with_eager(job, create_pretrainer, 28) == 28 - 3 * WARMUP_CALLS


@pytest.mark.parametrize("class_sizes", [[8] * 4, [8] * 6 + [12]], ids=["even", "uneven"])
def test_closed_set_folds_are_captured_together(tmp_path, class_sizes):
    dataset = data_prep.load(write_image_collection(tmp_path / "photos", class_sizes))
    job = create_job(dataset, tmp_path, {"train.way": 3, "train.episodes": 40})
    assert compare_captured_with_eager(job, step_count=40) > 0


@pytest.mark.parametrize("frozen", [True, False])
def test_timm_model_is_captured_only_with_cached_features(tmp_path, frozen):
    pytest.importorskip("timm")
    dataset = data_prep.load(write_image_collection(tmp_path / "photos", [8] * 4))
    name, _ = save_network(tmp_path / "weights", "test_vit")
    values = {"model.backbone": name, "model.frozen": frozen, "model.head": "lmpnet"}
    job = create_job(dataset, tmp_path, values, "pretrained")
    assert compare_captured_with_eager(job) == frozen * (STEP_COUNT - WARMUP_CALLS)


@pytest.mark.parametrize("capture", [False, True])
def test_step_does_not_synchronize(glyphs, tmp_path, capture):
    trainer = create_trainer(create_job(glyphs, tmp_path, {"train.capture": capture}), GPU)
    trainer.train_until(STEP_COUNT)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.train_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.step == STEP_COUNT + 1


@pytest.mark.parametrize("space", ["lmpnet", "layerwise"])
def test_resumed_trial_stays_close_to_the_uninterrupted_one(glyphs, tmp_path, space):
    """Some CUDA backward kernels use atomic additions, so the weights need not be identical."""
    uninterrupted_job, resumed_job = (
        create_job(glyphs, tmp_path / name, CAPTURED | FP32, space) for name in ("a", "b")
    )
    uninterrupted = create_trainer(uninterrupted_job, GPU)
    initial = flatten_tensors(uninterrupted.model.parameters())
    list(uninterrupted.iter_validations())
    validations = create_trainer(resumed_job, GPU).iter_validations()
    next(validations), next(validations)
    resumed = create_trainer(resumed_job, GPU)
    list(resumed.iter_validations())
    actual, expected = (flatten_tensors(t.model.parameters()) for t in (resumed, uninterrupted))
    assert (actual - expected).norm() < 0.02 * (expected - initial).norm()


def test_finished_trials_release_their_memory(glyphs, tmp_path):
    reserved_bytes = []
    for trial_number in range(4):
        job = create_job(glyphs, tmp_path / str(trial_number), CAPTURED)
        list(create_trainer(job, GPU).iter_validations())
        gc.collect()
        torch.cuda.empty_cache()
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert reserved_bytes[-1] <= reserved_bytes[1]


@for_every_method
def test_batched_evaluation_gives_the_cpu_predictions(glyphs, tmp_path, space, values):
    job = create_job(glyphs, tmp_path, values | FP32 | CAPTURED, space)
    trainer, split = create_trainer(job, GPU), job.val_split
    trainer.train_until(STEP_COUNT)
    sampler = EpisodeSampler(split.counts, EpisodeShape(3, 2, 4), seed=0)
    episodes = sampler.sample_episodes(RngStream.SCORING, range(30))
    cpu_model = create_model(job.config, split.channels, CPU, copy_state_dict(trainer.model))
    expected, actual = (evaluate_episodes(m, split, episodes) for m in (cpu_model, trainer.model))
    assert (actual.predictions == expected.predictions).mean() > 0.98
    assert actual.diagnostics == pytest.approx(expected.diagnostics, rel=0.02, abs=0.001)


def test_benchmark_verifies_capture_and_measures_sharing(glyphs, tmp_path):
    job = create_job(glyphs, tmp_path, {"pretrain.epochs": 1, "model.width": 64})
    benchmark = run_gpu_benchmark([job.config], 2, TaskContext(job, None, GPU, print))
    assert benchmark.capture_error is None and benchmark.captured_rate > 0
    assert benchmark.fusion_error is None and benchmark.fused_rate > 0
    assert list(benchmark.total_rates) == [1, 2]


@pytest.mark.parametrize("space", ["lmpnet", "layerwise", "maml"])
def test_saved_model_predicts_as_on_the_cpu(tmp_path, space):
    photos = write_image_collection(tmp_path / "photos", [8] * 4, contrast=10)
    dataset = data_prep.load(photos)
    config = create_job(dataset, tmp_path, space=space).config
    identity = {"name": dataset.name, "fingerprint": dataset.fingerprint}
    metadata = ModelMetadata(config, 3, dataset.preprocessing, identity, [])
    save_model(tmp_path / "model", copy_state_dict(create_model(config, 3, GPU)), metadata)
    on_cpu, on_gpu = (
        load_model(tmp_path / "model", device=device.type, precision="fp32").with_support(photos)
        for device in (CPU, GPU)
    )
    assert on_gpu.probabilities(photos) == pytest.approx(on_cpu.probabilities(photos), abs=0.01)
    expected, actual = (
        Explainer(c).explain_image(c.support.pixels[0], "a") for c in (on_cpu, on_gpu)
    )
    assert (actual.class_name, actual.omissions) == (expected.class_name, expected.omissions)
