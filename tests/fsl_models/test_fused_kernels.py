"""The fused kernels against torch's operations. Without a GPU, Triton's interpreter runs them."""

import copy
import subprocess
import sys
from pkgutil import resolve_name

import pytest
import torch
from torch import nn

from fsl_models import BACKBONES
from fsl_models.kernels import enable_fused_kernels
from fsl_models.normalization import add_and_activate, normalize_and_activate
from tests.support import ROOT, create_test_model

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Block(nn.Module):
    def __init__(self, in_channels, channels, negative_slope, use_pooling):
        super().__init__()
        self.conv = (
            nn.Conv2d(in_channels, channels, 3, padding=1, bias=False) if in_channels else None
        )
        self.norm = nn.BatchNorm2d(channels)
        # With negative weights, pooling before batch norm would select other pixels.
        nn.init.normal_(self.norm.weight)
        nn.init.normal_(self.norm.bias)
        self.negative_slope, self.use_pooling = negative_slope, use_pooling

    def forward(self, inputs):
        return normalize_and_activate(
            inputs, self.norm, self.negative_slope, conv=self.conv, use_pooling=self.use_pooling
        )


class Sum(nn.Module):
    def forward(self, inputs, residual):
        return add_and_activate(inputs.clone(), residual, 0.1, use_pooling=True)


def assert_fused_equals_float64(module, *inputs, tolerance=1e-4):
    """Compare the output, all gradients and the running statistics."""
    results = []
    for dtype, is_fused in ((torch.float64, False), (torch.float32, True)):
        copied = copy.deepcopy(module).to(DEVICE, dtype, memory_format=torch.channels_last)
        arguments = [x.detach().to(DEVICE, dtype).requires_grad_(x.requires_grad) for x in inputs]
        with enable_fused_kernels(is_fused):
            output = copied(*arguments)
        output = output[0] if isinstance(output, list) else output
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        loss = (output * weights.to(output)).sum()
        assert uses_fused_block(loss.grad_fn) == is_fused
        variables = [x for x in (*arguments, *copied.parameters()) if x.requires_grad]
        statistics = [buffer for buffer in copied.buffers() if buffer.is_floating_point()]
        gradients = torch.cat([g.flatten() for g in torch.autograd.grad(loss, variables)])
        results.append([output, gradients, *statistics])
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


def uses_fused_block(node):
    children = (child for child, _ in node.next_functions if child)
    return "FusedBlock" in node.name() or any(map(uses_fused_block, children))


@pytest.fixture(autouse=True)
def seed_and_exact_convolutions(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("use_pooling", [False, True])
@pytest.mark.parametrize(
    ("in_channels", "channels", "height", "width", "negative_slope"),
    [(0, 64, 6, 6, 0.2), (0, 48, 7, 5, 0.0), (3, 64, 8, 8, 0.2), (1, 32, 5, 9, 1.0)],
)
def test_fused_norm_equals_torch(in_channels, channels, height, width, negative_slope, use_pooling):
    inputs = torch.randn(3, in_channels or channels, height, width) + 0.5
    block = Block(in_channels, channels, negative_slope, use_pooling)
    assert_fused_equals_float64(block, inputs.requires_grad_(not in_channels))


@pytest.mark.parametrize("in_channels", [0, 3])
def test_one_program_handles_several_tiles(monkeypatch, in_channels):
    monkeypatch.setattr("fsl_models.kernels.batch_norm._MAX_PROGRAMS", 2)
    inputs = torch.randn(5, in_channels or 64, 13, 13).requires_grad_(not in_channels)
    assert_fused_equals_float64(Block(in_channels, 64, 0.2, True), inputs)


def test_fused_sum_equals_torch():
    assert_fused_equals_float64(Sum(), *torch.randn(2, 3, 32, 7, 6, requires_grad=True))


@pytest.mark.parametrize("name", ["conv4", "resnet8", "resnet12"])
def test_fused_backbone_equals_torch(name):
    backbone = resolve_name(BACKBONES[name].builder)(channels=3, width=16)
    assert_fused_equals_float64(backbone, torch.randn(3, 3, 8, 8), tolerance=2e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_survives_pooling():
    inputs = torch.randn(2, 1, 16, 2, 2, device=DEVICE)
    inputs[0, 0, 3, 1, 0] = torch.nan
    with enable_fused_kernels():
        assert Sum()(*inputs).isnan().flatten().tolist() == [c == 3 for c in range(16)]


def test_evaluation_mode_uses_the_running_statistics():
    block, inputs = Block(0, 16, 0.2, True).eval(), torch.randn(2, 16, 4, 4)
    with enable_fused_kernels():
        actual = block(inputs)
    assert torch.equal(actual, block(inputs))


def test_maml_keeps_its_support_statistics_and_second_derivatives():
    model = create_test_model(head="maml", width=16, first_order=False)
    images, labels, gradients = torch.randn(6, 3, 16, 16), torch.arange(3), []
    for is_fused in (False, True):
        with enable_fused_kernels(is_fused):
            loss = model.loss(images, labels, labels, 3)
        gradients.append(torch.autograd.grad(loss, list(model.backbone.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_kernels_compile_for_a_gpu(tmp_path, monkeypatch, architecture):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-m", "tests.fsl_models.compile_kernels", architecture]
    assert len(set(subprocess.check_output(command, cwd=ROOT, text=True).split())) == 6
