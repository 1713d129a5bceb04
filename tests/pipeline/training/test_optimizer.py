"""The optimizer, compared with torch's AdamW and Muon."""

import copy

import pytest
import torch
from torch import nn

from pipeline.training.optimizer import Optimizer, ParameterGroup


@pytest.mark.integration  # torch's optimizers import its compiler, which takes seconds.
def test_adamw_matches_torch_and_does_not_decay_biases():
    torch.manual_seed(0)
    module = nn.Conv2d(8, 16, 3).to(memory_format=torch.channels_last)
    reference_module = copy.deepcopy(module)
    optimizer = Optimizer([ParameterGroup(list(module.parameters()), 0.01)], weight_decay=0.1)
    reference_optimizer = torch.optim.AdamW(
        [
            {"params": [reference_module.weight], "weight_decay": 0.1},
            {"params": [reference_module.bias], "weight_decay": 0},
        ]
    )
    for step, images in enumerate(torch.randn(5, 2, 8, 5, 5)):
        lr_multiplier = 1 / (1 + step)
        module(images).square().mean().backward()
        optimizer.step(lr_multiplier)
        for group in reference_optimizer.param_groups:
            group["lr"] = 0.01 * lr_multiplier
        reference_optimizer.zero_grad()
        reference_module(images).square().mean().backward()
        reference_optimizer.step()
    torch.testing.assert_close(module.state_dict(), reference_module.state_dict())


@pytest.mark.integration
@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (64, 3, 3, 3), (12, 40)])
@pytest.mark.parametrize("bf16", [False, True])
def test_muon_matches_torch_on_the_flattened_kernel(shape, bf16):
    torch.manual_seed(0)
    initial_weight = torch.randn(shape)
    memory_format = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    kernel = nn.Parameter(initial_weight.clone(memory_format=memory_format))
    reference_matrix = nn.Parameter(initial_weight.flatten(1).clone())
    optimizer = Optimizer([ParameterGroup([kernel], 0.2)], 0.1, [kernel], bf16=bf16)
    reference_optimizer = torch.optim.Muon(
        [reference_matrix], lr=0.1, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )
    for gradient in torch.randn(5, *shape):
        kernel.grad = gradient.clone(memory_format=memory_format)
        reference_matrix.grad = gradient.flatten(1)
        optimizer.step(lr_multiplier=0.5)
        reference_optimizer.step()
    # torch orthogonalizes in bf16, so the tolerance is relative to the update without decay.
    reference_update = reference_matrix - initial_weight.flatten(1) * 0.99**5
    assert (kernel.flatten(1) - reference_matrix).norm() < 0.05 * reference_update.norm()


def test_state_is_keyed_by_parameter_name_and_omits_frozen_parameters():
    module = nn.ModuleDict({"trained": nn.Linear(3, 2), "frozen": nn.Linear(2, 2)})
    module.frozen.requires_grad_(False)
    param_groups = [ParameterGroup(list(module.parameters()), 0.1)]
    optimizer = Optimizer(param_groups, 0.0, muon_parameters=[module.trained.weight])
    assert {name: tensor.shape for name, tensor in optimizer.get_state(module).items()} == {
        "trained.weight:exp_avg": (2, 3),
        "trained.bias:exp_avg": (2,),
        "trained.bias:exp_avg_sq": (2,),
        "trained.bias:step": (),
    }
