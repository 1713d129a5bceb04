"""Tensor operations that several models share."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_models.vmap import get_vmap_batch_size

# The number of intermediate elements per chunk, chosen to fit a CPU cache or any GPU's memory.
_CPU_CHUNK_ELEMENTS = 2_000_000
_GPU_CHUNK_ELEMENTS = 200_000_000

LOG_ZERO = -1e4
"""A finite substitute for log(0), because an adapted state must not contain -inf."""


def upcast_to_fp32(values: Tensor) -> Tensor:
    """Convert `values` to float32, for sums that need its precision. float64 is unchanged."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def autocast_like(values: Tensor) -> torch.autocast:
    """Return a bf16 autocast context that is enabled only if `values` is bf16."""
    return torch.autocast(values.device.type, torch.bfloat16, values.dtype == torch.bfloat16)


def to_descriptors(feature_maps: Tensor) -> Tensor:
    """Reshape [n, c, h, w] to local descriptors [n, h * w, c], one per spatial position.

    The result is a view if `feature_maps` is channels-last.
    """
    return feature_maps.permute(0, 2, 3, 1).flatten(1, 2)


def flatten_channels_last(feature_maps: Tensor) -> Tensor:
    """Reshape [n, c, h, w] to [n, h * w * c], as a view if `feature_maps` is channels-last."""
    return feature_maps.permute(0, 2, 3, 1).flatten(1)


def l2_normalize(values: Tensor, dim: int = -1) -> Tensor:
    """Scale `values` to unit L2 norm along `dim`. A zero vector stays zero."""
    return values * torch.rsqrt((values * values).sum(dim, keepdim=True) + 1e-12)


def compute_class_weights(labels: Tensor, way: int, dtype: torch.dtype) -> Tensor:
    """Compute the matrix [way, n] that averages n images by class, from their `labels` [n].

    Entry (k, i) is 1 / (the shot of class k) if image i is in class k, and otherwise 0.
    """
    one_hot = F.one_hot(labels, way).T.to(dtype)
    return one_hot / one_hot.sum(1, keepdim=True)


def class_means(values: Tensor, labels: Tensor, way: int) -> Tensor:
    """Average `values` by class.

    Args:
        values: One tensor per image, [n, ...].
        labels: The images' labels [n]. Every class in [0, way) must occur.
        way: The number of classes.

    Returns:
        The class means [way, ...], in at least float32.
    """
    values = upcast_to_fp32(values)
    means = compute_class_weights(labels, way, values.dtype) @ values.flatten(1)
    return means.view(way, *values.shape[1:])


def group_by_class(
    values: Tensor, labels: Tensor, way: int, max_shot: int | None
) -> tuple[Tensor, Tensor]:
    """Group `values` by class, keeping their order within each class.

    Args:
        values: One tensor per image, [n, ...].
        labels: The images' labels [n].
        way: The number of classes.
        max_shot: The number of images in the largest class. If None, it is computed from
            `labels`, which synchronizes with the GPU.

    Returns:
        The zero-padded groups [way, max_shot, ...], and the number of images per class [way].
    """
    one_hot = F.one_hot(labels, way)
    shots, index_in_class = one_hot.sum(0), (one_hot.cumsum(0) * one_hot).sum(1) - 1
    if max_shot is None:
        max_shot = int(shots.max())
    padded = values.new_zeros(way, max_shot, *values.shape[1:])
    return padded.index_put((labels, index_in_class), values), shots


def map_in_chunks(
    function: Callable[[Tensor], Tensor], rows: Tensor, elements_per_row: int, dim: int = 0
) -> Tensor:
    """Compute `function(rows)` in chunks of rows, to limit the size of intermediate tensors.

    Under `torch.func.vmap`, the limit applies to the whole batch.

    Args:
        function: Processes each row independently of the others.
        rows: The input, which is split along its first dimension.
        elements_per_row: The number of intermediate elements that `function` creates per row.
        dim: The dimension of the output that corresponds to the rows.
    """
    if torch.compiler.is_exporting():
        return function(rows)
    max_elements = _CPU_CHUNK_ELEMENTS if rows.is_cpu else _GPU_CHUNK_ELEMENTS
    chunk_size = max(1, max_elements // (elements_per_row * (get_vmap_batch_size(rows) or 1)))
    if chunk_size >= len(rows):
        return function(rows)
    return torch.cat([function(chunk) for chunk in rows.split(chunk_size)], dim)


def fast_amax(values: Tensor, dim: int) -> Tensor:
    """Compute `values.amax(dim)`, faster for bf16 on a CPU. The result is not differentiable."""
    # torch 2.11 has no vmap batching rule for `view(dtype)`.
    if not (values.is_cpu and values.dtype == torch.bfloat16) or get_vmap_batch_size(values):
        return values.amax(dim)
    # CPUs compare integers much faster than bf16. Reinterpreted as integers, non-negative floats
    # keep their order, and negative floats are negative integers in reverse order.
    bits = values.view(torch.int16)
    max_bits = bits.amax(dim)
    return torch.where(max_bits >= 0, max_bits, bits.amin(dim)).view(torch.bfloat16)


def solve_positive_definite(matrices: Tensor, right_hand_sides: Tensor) -> Tensor:
    """Solve A X = B for symmetric positive definite A. A is [..., c, c], B [..., c, k].

    The `_ex` functions neither synchronize to check for errors nor raise on NaN, which the
    trainer detects from the loss.
    """
    if matrices.is_cpu:
        solution: Tensor = torch.linalg.solve_ex(matrices, right_hand_sides).result
        return solution
    # Batched `solve_ex` and `cholesky_solve` may call MAGMA, which a CUDA graph cannot capture.
    # These two functions call cuSOLVER and cuBLAS.
    lower, error_codes = torch.linalg.cholesky_ex(matrices)
    intermediate = torch.linalg.solve_triangular(lower, right_hand_sides, upper=False)
    solution = torch.linalg.solve_triangular(lower.mT, intermediate, upper=True)
    # A failed factorization can be finite, and must not pass for a solution.
    return solution.masked_fill(error_codes[..., None, None] != 0, math.nan)
