"""Batch norm that uses only the support set's statistics, for MAML with any backbone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, wrap_torch_function

from fsl_models.backbones.conv_block import ConvBlock
from fsl_models.normalization import MAX_IMAGE_CHANNELS
from fsl_models.tensors import upcast_to_fp32


class _InterceptableConvBlock(ConvBlock):
    """A `ConvBlock` whose `forward` a `SupportNorm` can intercept. It is otherwise identical."""

    @wrap_torch_function(lambda self, inputs: (inputs,))
    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs)

    def pool_and_activate_out_of_place(self, normalized: Tensor) -> Tensor:
        """Apply pooling and the activation with operations that support double backward."""
        pooled = F.max_pool2d(normalized, 2) if self.use_pooling else normalized
        return F.leaky_relu(pooled, self.negative_slope)

    def compute_patch_statistics(self, images: Tensor) -> Tensor:
        """Compute the convolution output's mean and variance [2, c] from the input patches."""
        with torch.autocast(images.device.type, enabled=False):
            patches = F.unfold(upcast_to_fp32(images), 3, padding=1).transpose(0, 1).flatten(1)
            kernels, mean = self.conv.weight.flatten(1), patches.mean(1)
            # `Tensor.cov` would synchronize with the GPU.
            centered = patches - mean[:, None]
            variance = (kernels @ (centered @ centered.T) * kernels).sum(1) / centered.shape[1]
            return torch.stack([kernels @ mean, variance.clamp_min(0)])


def patch_conv_blocks(backbone: nn.Module) -> None:
    """Make each `ConvBlock` in `backbone` work under `SupportNorm`, in place.

    `ConvBlock` can fold its batch norm into its convolution, which leaves no call of
    `F.batch_norm` to intercept.
    """
    for module in backbone.modules():
        if type(module) is ConvBlock:
            module.__class__ = _InterceptableConvBlock


def _compute_scale_and_shift(
    statistics: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Express batch norm with `statistics` [2, c] as a per-channel scale [c] and shift [c]."""
    mean, variance = statistics
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


class SupportNorm(TorchFunctionMode):
    """A context for one forward pass, in which batch norm ignores its running statistics.

    Args:
        record_statistics: For a pass over the support set: whether to append each batch norm
            layer's mean and variance [2, c] to `statistics`.
        support_statistics: For a pass over queries: the recorded `statistics` to normalize with.
            If None, the statistics of the current batch are used.
    """

    def __init__(
        self, *, record_statistics: bool = False, support_statistics: Sequence[Tensor] | None = None
    ) -> None:
        super().__init__()
        self.statistics: list[Tensor] = []
        self._record_statistics = record_statistics
        self._support_statistics = None if support_statistics is None else iter(support_statistics)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is _InterceptableConvBlock.forward:
            return self._run_conv_block(*args)
        return (self._run_batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})

    def _run_conv_block(self, block: _InterceptableConvBlock, inputs: Tensor) -> Tensor:
        if self._support_statistics is not None:
            # The query pass is differentiated at most once, so it can take the fast path.
            return block.forward_folded(inputs, *next(self._support_statistics))
        weight, bias, eps = block.norm.weight, block.norm.bias, block.norm.eps
        if inputs.shape[1] > MAX_IMAGE_CHANNELS:
            normalized = self._run_batch_norm(block.conv(inputs), weight=weight, bias=bias, eps=eps)
            return block.pool_and_activate_out_of_place(normalized)
        self.statistics.append(block.compute_patch_statistics(inputs))
        scale, shift = _compute_scale_and_shift(self.statistics[-1], weight, bias, eps)
        kernels = block.conv.weight * scale[:, None, None, None]
        return block.pool_and_activate_out_of_place(F.conv2d(inputs, kernels, shift, padding=1))

    def _run_batch_norm(
        self, inputs: Tensor, *_: Tensor, weight: Tensor | None, bias: Tensor | None, **kwargs: Any
    ) -> Tensor:
        """Replace `F.batch_norm`. The ignored positional arguments are its running statistics."""
        eps = kwargs["eps"]
        if self._support_statistics is None:
            if self._record_statistics:
                samples = upcast_to_fp32(inputs).movedim(1, -1).flatten(0, -2)
                mean = samples.mean(0)
                self.statistics.append(torch.stack([mean, (samples - mean).square().mean(0)]))
            return F.batch_norm(inputs, None, None, weight, bias, training=True, eps=eps)
        statistics = next(self._support_statistics)
        if not statistics.requires_grad:
            return F.batch_norm(inputs, statistics[0], statistics[1], weight, bias, eps=eps)
        # `F.batch_norm` is not differentiable with respect to its mean and variance.
        scale, shift = (
            tensor.to(inputs.dtype)
            for tensor in _compute_scale_and_shift(statistics, weight, bias, eps)
        )
        return torch.addcmul(shift, inputs.movedim(1, -1), scale).movedim(-1, 1)
