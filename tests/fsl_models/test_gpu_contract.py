"""Checks without a GPU that every head can be captured in a CUDA graph and batched with vmap.

A fake tensor has a shape, a dtype and a device, but no values. Reading a value raises an error,
and so does an operation on tensors of different devices.
"""

import copy
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsl_models import BACKBONES, HEADS
from fsl_models.tensors import map_in_chunks
from tests.fsl_models.contract_cases import (
    CASES,
    HEAD_CASES,
    IMAGES,
    LABELS,
    MAX_SHOT,
    QUERY_LABELS,
    WAY,
    create_case_model,
    create_images,
    parametrize_heads,
    parametrize_precisions,
)
from tests.support import create_test_model

METRIC_CASES = [
    case
    for case, options in HEAD_CASES.items()
    if not HEADS[options.get("head", "lmpnet")].adapts_backbone
]
# Substrings of the names of operators that work on fake tensors, but may synchronize on CUDA.
# `lift_fresh` creates a tensor from Python data, as in `torch.tensor(x)` or `y[indices] = x`.
SYNCHRONIZING_OPERATORS = (
    "lift_fresh",
    "embedding",
    "linalg_check_errors",
    "linalg_solve_ex",
    "linalg_inv",
    "linalg_lu",
    "cholesky_solve",
    "cholesky_inverse",
)


class CaptureChecker(TorchDispatchMode):
    """Fails on an operator that synchronizes, or that copies between the host and the GPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not any(name in func.name() for name in SYNCHRONIZING_OPERATORS), func
        result = func(*args, **kwargs or {})
        if func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            tensors = [leaf for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)]
            assert len({tensor.device for tensor in tensors}) == 1, func
        return result


@pytest.fixture
def no_vmap_fallback():
    """Make vmap raise, instead of looping over the batch, if an operator has no batching rule."""
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


@pytest.fixture
def fake_cuda_settings(monkeypatch):
    """Keep CUDA autocast enabled without a GPU, and disable cuDNN, whose LSTM needs a driver."""
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *args, **kwargs: True)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


def use_gpu_code_paths(monkeypatch):
    """Make CPU tensors take the branches that the models have for other devices."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)


def convert_to_fake(model, device):
    """Convert `model` in place, and return the episode's tensors. Call it in a FakeTensorMode."""

    def create_fake(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            fake = torch.nn.Parameter(create_fake(parameter), parameter.requires_grad)
            setattr(module, name, fake)
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, create_fake(buffer))
    return map(create_fake, (IMAGES, LABELS, QUERY_LABELS))


def classify_episode(model, support, queries, labels=LABELS):
    return model.score(model.adapt(support, labels, WAY, MAX_SHOT), queries)


def classify_with_vmap(model, episodes, labels=LABELS):
    support, queries = (
        [torch.stack(tensors) for tensors in zip(*features, strict=True)]
        for features in zip(*episodes, strict=True)
    )
    return torch.func.vmap(partial(classify_episode, model, labels=labels))(support, queries)


def embed_episode(model, images):
    embedding = model.embed(images)
    support = [features[: len(LABELS)] for features in embedding.as_support]
    return support, [features[len(LABELS) :] for features in embedding.as_query]


@pytest.mark.integration
@pytest.mark.parametrize("case", [*METRIC_CASES, *(f"{name}-lmpnet" for name in BACKBONES)])
@parametrize_precisions
def test_forward_passes_are_capturable_on_fake_cuda_tensors(
    case, precision, fake_cuda_settings, no_vmap_fallback
):
    model = create_test_model(precision=precision, inner_steps=2, **CASES[case])
    with FakeTensorMode(), torch.no_grad():
        images, labels, query_labels = convert_to_fake(model, "cuda")
        assert (model.backbone(images)[0].dtype == torch.bfloat16) == (precision == "bf16")
        with CaptureChecker():
            loss = model.train().loss(images, labels, query_labels, WAY, MAX_SHOT)
            episode = embed_episode(model.eval(), images)
            scores = classify_episode(model, *episode, labels)
            if model.supports_vmap:
                batched_scores = classify_with_vmap(model, [episode, episode], labels)
                assert batched_scores.shape == (2, *scores.shape)
    assert loss.device.type == scores.device.type == "cuda"
    assert loss.shape == () and scores.shape == (len(QUERY_LABELS), WAY)


@pytest.mark.integration
@parametrize_heads
def test_training_step_and_evaluation_are_capturable_on_fake_cpu_tensors(case, monkeypatch):
    """Autograd cannot run on fake CUDA tensors without a GPU, and MAML always needs autograd."""
    model = create_test_model(inner_steps=2, **CASES[case])
    use_gpu_code_paths(monkeypatch)
    with FakeTensorMode():
        images, labels, query_labels = convert_to_fake(model, "cpu")
        with CaptureChecker():
            model.train().loss(images, labels, query_labels, WAY, MAX_SHOT).backward()
            with torch.no_grad():
                scores = classify_episode(model.eval(), *embed_episode(model, images), labels)
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    assert scores.shape == (len(QUERY_LABELS), WAY)


def test_hard_task_selection_is_capturable():
    model = create_test_model(head="mtl", way=2, inner_steps=2)
    with FakeTensorMode():
        images, labels, query_labels = convert_to_fake(model, "cpu")
        with CaptureChecker():
            model.loss(images, labels, query_labels, 4).backward()
    assert model.kernel_scales.grad is not None


@parametrize_heads
def test_gpu_code_paths_with_max_shot_match_cpu_code_paths(case, monkeypatch):
    def compute_outputs(model, max_shot):
        loss = model.loss(IMAGES.double(), LABELS, QUERY_LABELS, WAY, max_shot)
        loss.backward()
        with torch.no_grad():
            support, queries = embed_episode(model.eval(), IMAGES.double())
            state = model.adapt(support, LABELS, WAY, max_shot)
            scores = model.score(state, queries)
        return loss, [p.grad for p in model.parameters()], scores, model.diagnostics(state)

    model = create_case_model(case).double()
    expected = compute_outputs(copy.deepcopy(model), max_shot=None)
    use_gpu_code_paths(monkeypatch)
    torch.testing.assert_close(compute_outputs(model, MAX_SHOT), expected)


def test_frn_returns_nan_if_cholesky_factorization_fails(monkeypatch):
    head = create_test_model(head="frn").heads[0]
    head.log_ridge.data.fill_(-1000)
    use_gpu_code_paths(monkeypatch)
    # With a ridge penalty of zero, the matrices have rank 1.
    (error_matrices,) = head.adapt(torch.ones(len(LABELS), 1, 6), LABELS, WAY, MAX_SHOT)
    assert error_matrices.isnan().all()


@pytest.mark.parametrize("case", [case for case in METRIC_CASES if case != "context"])
@parametrize_precisions
@pytest.mark.parametrize("code_paths", [pytest.param("cpu", marks=pytest.mark.integration), "gpu"])
@torch.no_grad()
def test_vmap_over_episodes_matches_loop(
    case, precision, code_paths, monkeypatch, no_vmap_fallback
):
    model = create_case_model(case, precision=precision).eval()
    assert model.supports_vmap
    episodes = [embed_episode(model, images) for images in create_images(33).chunk(3)]
    expected = torch.stack([classify_episode(model, *episode) for episode in episodes])
    if code_paths == "gpu":
        use_gpu_code_paths(monkeypatch)
        monkeypatch.setattr("fsl_models.tensors._GPU_CHUNK_ELEMENTS", 20_000)
    actual = classify_with_vmap(model, episodes)
    torch.testing.assert_close(
        actual, expected, atol=1e-4 if precision == "fp32" else 0.06, rtol=1e-4
    )


def test_every_registered_head_supports_cuda_graph():
    assert [name for name, entry in HEADS.items() if not entry.supports_cuda_graph] == []


@pytest.mark.parametrize("case", ["context", "maml", "meta_sgd", "meta_lstm"])
def test_supports_vmap_is_false_for_lstm_and_inner_loop(case):
    assert not create_case_model(case).supports_vmap


def test_chunk_size_accounts_for_vmap_batch_size(monkeypatch):
    monkeypatch.setattr("fsl_models.tensors._CPU_CHUNK_ELEMENTS", 80)
    chunk_sizes = []

    def double_rows(chunk):
        chunk_sizes.append(len(chunk))
        return 2 * chunk

    batch = torch.randn(4, 5, 3)
    actual = torch.func.vmap(lambda rows: map_in_chunks(double_rows, rows, 10))(batch)
    assert torch.equal(actual, 2 * batch)
    assert chunk_sizes == [2, 2, 1]
