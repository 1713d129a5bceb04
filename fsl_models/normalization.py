"""The memory-bound steps between convolutions, as operations that a GPU can fuse."""

import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models.kernels import uses_fused_kernels

MAX_IMAGE_CHANNELS = 3
"""Up to this many input channels, a convolution's output is cheaper to derive than to read."""

# The narrowest tile that a matrix instruction accepts.
_CHANNEL_MULTIPLE = 16
# The kernels compute offsets as 32-bit integers.
_MAX_ELEMENTS = 2**30


def can_fuse_norm(inputs: Tensor, norm: nn.Module) -> bool:
    """Return whether `normalize_and_activate` runs as fused kernels on `inputs` [n, c, h, w]."""
    is_training_norm = isinstance(norm, nn.BatchNorm2d) and norm.training
    return is_training_norm and _can_fuse(inputs, norm.num_features)  # type: ignore[arg-type]


def _can_fuse(inputs: Tensor, channels: int) -> bool:
    return (
        uses_fused_kernels(inputs)
        and channels % _CHANNEL_MULTIPLE == 0
        and 1 < inputs.numel() // inputs.shape[1] < _MAX_ELEMENTS // channels
    )


def normalize_and_activate(
    inputs: Tensor,
    norm: nn.Module,
    negative_slope: float = 1.0,
    *,
    conv: nn.Conv2d | None = None,
    use_pooling: bool = False,
) -> Tensor:
    """Compute `leaky_relu(max_pool(norm(conv(inputs))))`, skipping the steps that are not given.

    Args:
        inputs: [n, c, h, w].
        norm: An `nn.BatchNorm2d` with the default options, or `nn.Identity`.
        negative_slope: The leaky ReLU's slope.
        conv: A 3x3 convolution with padding 1 and no bias.
        use_pooling: Whether to apply 2x2 max-pooling.
    """
    is_fused = can_fuse_norm(inputs, norm)
    is_image = inputs.shape[1] <= MAX_IMAGE_CHANNELS and not inputs.requires_grad
    if conv is not None and not (is_fused and is_image):
        inputs, conv = conv(inputs), None
    if not is_fused:
        return _pool_and_activate(norm(inputs), negative_slope, use_pooling)
    from fsl_models.kernels.batch_norm import run_fused_block

    return run_fused_block(inputs, negative_slope, use_pooling, conv=conv, norm=norm)


def add_and_activate(
    inputs: Tensor, residual: Tensor, negative_slope: float = 1.0, *, use_pooling: bool
) -> Tensor:
    """Compute `leaky_relu(max_pool(inputs + residual))` on [n, c, h, w]. May modify `inputs`."""
    if not (use_pooling and _can_fuse(inputs, inputs.shape[1])):
        return _pool_and_activate(inputs.add_(residual), negative_slope, use_pooling)
    from fsl_models.kernels.batch_norm import run_fused_block

    return run_fused_block(inputs, negative_slope, use_pooling, residual=residual)


def _pool_and_activate(inputs: Tensor, negative_slope: float, use_pooling: bool) -> Tensor:
    outputs = F.max_pool2d(inputs, 2) if use_pooling else inputs
    return outputs if negative_slope == 1 else F.leaky_relu(outputs, negative_slope, inplace=True)
