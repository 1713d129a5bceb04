"""Support for batching evaluation episodes with `torch.func.vmap`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def get_vmap_batch_size(values: Tensor) -> int | None:
    """Return the size of the batch that `torch.func.vmap` hides in `values`, or None if none."""
    # Computing with the unwrapped tensor would be undefined behavior; only its shape is read.
    unwrapped = torch.func.debug_unwrap(values)
    return None if unwrapped is values else unwrapped.numel() // values.numel()


def call_with_merged_batch(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Compute `function(inputs)`. Under vmap, merge its batch into the first dimension instead.

    `function` then gets an ordinary tensor, so its operators need no batching rules. Under vmap,
    the result is not differentiable.

    Args:
        function: Maps [n, ...] to [n, ...], each row independently. It must not use any other
            tensor that vmap batches.
        inputs: A tensor [n, ...].
    """
    if torch.compiler.is_exporting() or get_vmap_batch_size(inputs) is None:
        return function(inputs)
    outputs: Tensor = _MergedBatchCall.apply(function, inputs)
    return outputs


class _MergedBatchCall(torch.autograd.Function):
    """An autograd function, because that is torch's public way to define a batching rule."""

    @staticmethod
    def forward(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        return function(inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Save nothing, because there is no backward pass."""

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[None, int], function: Callable[[Tensor], Tensor], inputs: Tensor
    ) -> tuple[Tensor, int]:
        outputs = function(inputs.movedim(in_dims[1], 0).flatten(0, 1))
        return outputs.unflatten(0, (info.batch_size, -1)), 0
