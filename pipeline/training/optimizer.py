"""AdamW and Muon. torch's optimizer classes import the compiler, which takes two seconds."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from fsl_models.backbones.base import Backbone
from pipeline.schemas.options import TrainOptions
from pipeline.training.newton_schulz import orthogonalize_each, orthogonalize_in_batches

_MUON_MOMENTUM = 0.9
# The RMS of AdamW's updates, so that one learning rate suits both (Liu et al., 2025).
_MUON_UPDATE_RMS = 0.2


class ParameterGroup(NamedTuple):
    parameters: list[nn.Parameter]
    base_lr: float


class Optimizer:
    """Updates `muon_parameters` with Muon, and all other trainable parameters with AdamW.

    Args:
        param_groups: The parameters, with their peak learning rates.
        weight_decay: Applied to matrices and kernels, but not to norms, biases or scales.
        muon_parameters: The subset that uses Muon.
        bf16: Whether Muon orthogonalizes in bf16.
    """

    def __init__(
        self,
        param_groups: Sequence[ParameterGroup],
        weight_decay: float,
        muon_parameters: Collection[nn.Parameter] = (),
        *,
        bf16: bool = False,
    ) -> None:
        self._muon_parameters = set(muon_parameters)
        self._muon_dtype = torch.bfloat16 if bf16 else torch.float32
        self._groups = [
            (
                [p for p in parameters if p.requires_grad and (p.ndim > 1) == is_decayed],
                base_lr,
                weight_decay if is_decayed else 0.0,
            )
            for parameters, base_lr in param_groups
            for is_decayed in (True, False)
        ]
        self._state = {p: self._create_state(p) for group, _, _ in self._groups for p in group}

    def _create_state(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        state = {"exp_avg": torch.zeros_like(parameter)}
        if parameter not in self._muon_parameters:
            state["exp_avg_sq"] = torch.zeros_like(parameter)
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
        return state

    def get_state(self, module: nn.Module) -> dict[str, Tensor]:
        """Return the live state tensors, keyed by `module`'s parameter names.

        Version 1 checkpoints stored the tensors as a list in this order.
        """
        names = {parameter: name for name, parameter in module.named_parameters()}
        return {
            f"{names[parameter]}:{state_name}": tensor
            for parameter, state in self._state.items()
            for state_name, tensor in state.items()
        }

    @torch.no_grad()
    def step(self, lr_multiplier: float | Tensor) -> None:
        """Update each group with `lr_multiplier * base_lr`, then set its gradients to None."""
        for group, base_lr, weight_decay in self._groups:
            parameters = [parameter for parameter in group if parameter.grad is not None]
            if not parameters:
                continue
            learning_rate = base_lr * torch.as_tensor(lr_multiplier)
            if adamw_parameters := [p for p in parameters if p not in self._muon_parameters]:
                self._step_adamw(adamw_parameters, learning_rate, weight_decay)
            if muon_parameters := [p for p in parameters if p in self._muon_parameters]:
                self._step_muon(muon_parameters, learning_rate, weight_decay)
            for parameter in parameters:
                parameter.grad = None

    def _step_adamw(
        self, parameters: list[nn.Parameter], learning_rate: Tensor, weight_decay: float
    ) -> None:
        states = [self._state[parameter] for parameter in parameters]
        adamw(
            list(parameters),
            [parameter.grad for parameter in parameters],  # type: ignore[misc]
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _step_muon(
        self, parameters: list[nn.Parameter], learning_rate: Tensor, weight_decay: float
    ) -> None:
        """torch's Muon rejects convolutions, and always uses bf16, which older CPUs emulate."""
        gradients = cast("list[Tensor]", [parameter.grad for parameter in parameters])
        momenta = [self._state[parameter]["exp_avg"] for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - _MUON_MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MUON_MOMENTUM)
        # Padding would waste a CPU's time, while a GPU is limited by the number of kernels.
        orthogonalize = orthogonalize_each if gradients[0].is_cpu else orthogonalize_in_batches
        updates = orthogonalize(gradients, self._muon_dtype)
        for parameter, update in zip(parameters, updates, strict=True):
            longer_side = max(len(parameter), parameter.numel() // len(parameter))
            parameter.addcmul_(parameter, learning_rate, value=-weight_decay)
            parameter.addcmul_(
                update, learning_rate, value=-_MUON_UPDATE_RMS * math.sqrt(longer_side)
            )


def create_optimizer(
    options: TrainOptions,
    backbones: Sequence[Backbone],
    param_groups: Sequence[ParameterGroup],
    weight_decay: float,
) -> Optimizer:
    """Build the optimizer. With `train.optimizer=muon`, the backbones' matrices use Muon."""
    matrices = [p for backbone in backbones for p in backbone.parameters() if p.ndim > 1]
    muon_parameters = matrices if options.optimizer == "muon" else []
    return Optimizer(param_groups, weight_decay, muon_parameters, bf16=backbones[0].bf16)
