"""Triton kernels that replace sequences of memory-bound operations in GPU training steps.

Only the submodules import Triton, so that nothing needs it until the kernels are enabled.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor
from torch.overrides import has_torch_function

_is_enabled = ContextVar("fused_kernels", default=False)


@contextmanager
def enable_fused_kernels(enabled: bool = True) -> Iterator[None]:
    """Let forward passes in this context use the kernels, which can be differentiated once."""
    token = _is_enabled.set(enabled)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def uses_fused_kernels(inputs: Tensor) -> bool:
    """Return whether to run a kernel on `inputs`, in place of torch's operations."""
    # A kernel would bypass a mode that intercepts torch functions, such as MAML's `SupportNorm`.
    return _is_enabled.get() and not has_torch_function((inputs,))
