"""Muon's orthogonalization of gradients, by Keller Jordan's quintic Newton-Schulz iteration."""

from collections.abc import Sequence

import torch
from torch import Tensor

_COEFFICIENTS = 3.4445, -4.775, 2.0315
_ITERATION_COUNT = 5


def orthogonalize_each(gradients: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Orthogonalize each tensor [rows, ...] as a matrix [rows, other dimensions], in `dtype`."""
    return [_orthogonalize_matrices(g.flatten(1).to(dtype)).reshape_as(g) for g in gradients]


def orthogonalize_in_batches(gradients: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Compute `orthogonalize_each`, with one batch for all tensors that have the same row count.

    Narrower matrices are padded with zero columns, which the iteration leaves at zero.
    """
    updates: dict[int, Tensor] = {}
    for row_count in dict.fromkeys(map(len, gradients)):
        group = {i: gradient for i, gradient in enumerate(gradients) if len(gradient) == row_count}
        tensors = list(group.values())
        column_count = max(tensor.numel() for tensor in tensors) // row_count
        batch = tensors[0].new_zeros(len(tensors), row_count, column_count, dtype=dtype)
        torch._foreach_copy_(_get_unpadded_views(batch, tensors), tensors)
        updates.update(
            zip(group, _get_unpadded_views(_orthogonalize_matrices(batch), tensors), strict=True)
        )
    return [updates[index] for index in range(len(gradients))]


def _get_unpadded_views(batch: Tensor, templates: list[Tensor]) -> list[Tensor]:
    """Return a view of each matrix in `batch` [n, rows, columns], shaped like its template."""
    return [
        matrix.narrow(1, 0, template.numel() // len(template)).unflatten(1, template.shape[1:])
        for matrix, template in zip(batch.unbind(), templates, strict=True)
    ]


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move all singular values of [rows, columns] or [n, rows, columns] close to one."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return _orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = _COEFFICIENTS
    add_product = torch.addmm if matrices.ndim == 2 else torch.baddbmm
    norms = torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True)
    matrices = matrices / norms.clamp_min(1e-7)
    for _ in range(_ITERATION_COUNT):
        gram = matrices @ matrices.mT
        polynomial = add_product(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = add_product(matrices, polynomial, matrices, beta=linear)
    return matrices
