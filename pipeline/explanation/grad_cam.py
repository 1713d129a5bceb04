"""Grad-CAM and Guided Grad-CAM (Selvaraju et al., 2017), and each layer's contribution."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsl_models.backbones.base import FeatureMapTap
from fsl_models.fusion import Fusion
from fsl_models.heads.lmpnet import LMPNetHead
from fsl_models.interface import AdaptedState, FewShotModel

_RELU_ACTIVATIONS = {"relu", "leaky_relu", "relu6", "hardtanh", "prelu"}
_SMOOTH_ACTIVATIONS = {"gelu", "silu", "mish", "hardswish", "elu", "selu", "celu", "softplus"}
_ACTIVATIONS = _RELU_ACTIVATIONS | _SMOOTH_ACTIVATIONS


class ForwardCall(NamedTuple):
    """The arguments of a forward hook."""

    module: nn.Module
    inputs: tuple[Any, ...]
    output: Any


@contextmanager
def record_forward_calls(
    model: nn.Module, module_type: type[nn.Module]
) -> Iterator[list[ForwardCall]]:
    """Yield a list that receives each completed call of a `module_type` module in `model`."""
    calls: list[ForwardCall] = []
    hooks = [
        module.register_forward_hook(lambda *arguments: calls.append(ForwardCall(*arguments)))
        for module in model.modules()
        if isinstance(module, module_type)
    ]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


class _ActivationHooks(TorchFunctionMode):
    """Adds a gradient hook to each activation. Module hooks would miss functional activations."""

    def __init__(self, is_in_backbone: Callable[[], bool]) -> None:
        super().__init__()
        self._is_in_backbone = is_in_backbone
        self.activation_names: set[str] = set()
        self.clamps_gradients = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").rstrip("_")
        if name in _ACTIVATIONS and self._is_in_backbone() and result.requires_grad:
            self.activation_names.add(name)
            result.register_hook(self._clamp_gradient)
        return result

    def _clamp_gradient(self, gradient: Tensor) -> Tensor:
        return gradient.clamp_min(0) if self.clamps_gradients else gradient


class LayerContribution(NamedTuple):
    """One output layer's part in the fused probability of a class."""

    weight: float
    probability: float
    """The class's probability from this layer alone, before calibration."""
    fraction: float
    """`weight * probability`, normalized over the layers."""


class ForwardTrace:
    """The forward pass of one query, whose autograd graph is kept for several backward passes.

    Args:
        model: The model, in eval mode.
        state: Its adapted state.
        image: The query [1, channels, height, width].

    Attributes:
        block_numbers: The 1-based backbone block of each output layer.
        lmpnet_head_calls: The call of each `LMPNetHead`. Empty for other methods.
    """

    def __init__(self, model: FewShotModel, state: AdaptedState, image: Tensor) -> None:
        self._image = image.detach().requires_grad_()
        with (
            torch.enable_grad(),
            record_forward_calls(model.backbone, type(model.backbone)) as backbone_calls,
            record_forward_calls(model, FeatureMapTap) as tap_calls,
            record_forward_calls(model, Fusion) as fusion_calls,
            record_forward_calls(model, LMPNetHead) as self.lmpnet_head_calls,
            _ActivationHooks(lambda: not backbone_calls) as self._activation_hooks,
        ):
            scores = model.score(state, model.embed(self._image).as_query)
        self._feature_maps: list[Tensor] = list(backbone_calls[-1].output)
        # A concatenated backbone has one tap for each network.
        self._tapped_maps = [call.output for call in tap_calls] if len(tap_calls) > 1 else []
        if tap_calls:
            self._feature_maps[-1] = tap_calls[-1].output
        self._fusion = fusion_calls[-1].module if fusion_calls else None
        self._logits: list[Tensor] = list(fusion_calls[-1].inputs[0]) if fusion_calls else [scores]
        block_count = len(model.backbone.widths)
        self.block_numbers = list(range(block_count - len(self._feature_maps) + 1, block_count + 1))

    def _get_class_score(self, label: int, layer: int) -> Tensor:
        """Return LMPNet's logit. Other methods' logits have no natural zero, so are centered."""
        logits = self._logits[layer if len(self._logits) > 1 else 0][0]
        return logits[label] if self.lmpnet_head_calls else logits[label] - logits.mean()

    def compute_grad_cam(self, label: int, layer: int = -1) -> Tensor:
        """Return the Grad-CAM [h, w] of class `label`. `layer` indexes the output layers."""
        all_maps = [self._feature_maps[layer]]
        if self._tapped_maps and all_maps[0] is self._feature_maps[-1]:
            all_maps = self._tapped_maps
        score = self._get_class_score(label, layer)
        gradients = torch.autograd.grad(score, all_maps, retain_graph=True)
        size = max(maps.shape[2:] for maps in all_maps)
        cams = torch.zeros(())
        for gradient, maps in zip(gradients, all_maps, strict=True):
            cam = (gradient.mean((2, 3), keepdim=True) * maps.detach()).sum(1, keepdim=True)
            # Resizing keeps the sum, which is the network's contribution to the score.
            area_ratio = maps.shape[2:].numel() / size.numel()
            cams = cams + area_ratio * F.interpolate(cam, size, mode="bilinear")[:, 0]
        # With `model.mirror`, the batch's second element is the flipped image.
        return (cams[0] + cams[1:].flip(2).sum(0)).relu()

    @property
    def supports_guided_backprop(self) -> bool:
        """Whether all of the backbone's activations are ReLU variants."""
        names = self._activation_hooks.activation_names
        return bool(names) and names <= _RELU_ACTIVATIONS

    def compute_guided_grad_cam(self, label: int) -> Tensor:
        """Return the guided gradient times the upsampled Grad-CAM: [channels, height, width]."""
        cam = self.compute_grad_cam(label)
        upsampled_cam = F.interpolate(cam[None, None], self._image.shape[-1], mode="bilinear")
        self._activation_hooks.clamps_gradients = True
        try:
            score = self._get_class_score(label, -1)
            (gradient,) = torch.autograd.grad(score, self._image, retain_graph=True)
        finally:
            self._activation_hooks.clamps_gradients = False
        return (gradient * upsampled_cam)[0]

    def compute_layer_contributions(self, label: int) -> list[LayerContribution]:
        """Return one entry per output layer, or none unless layers' probabilities are fused."""
        if not isinstance(self._fusion, Fusion) or len(self._logits) < 2:
            return []
        weights = self._fusion.get_weights().detach()
        log_probabilities = torch.cat(self._logits).detach().log_softmax(1)[:, label]
        fractions = (weights.log() + log_probabilities).softmax(0)
        rows = torch.stack([weights, log_probabilities.exp(), fractions], 1).tolist()
        return [LayerContribution(*row) for row in rows]
