"""CUDA graph capture and replay. Small networks are otherwise limited by kernel launches."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from pipeline.core.errors import AccelerationError, is_out_of_memory

WARMUP_CALLS = 2
"""Libraries select their kernels in these eager calls, which they cannot do during capture."""


class CudaGraphRunner[Argument]:
    """Calls a function, replaying it from a CUDA graph once its argument's shapes repeat.

    The function must not read tensor values on the host. Anything that varies between calls must
    be in the argument (nested lists and tuples of tensors and constants), or be written in place.
    """

    def __init__(self, device: torch.device, *, enabled: bool) -> None:
        self._enabled = enabled and device.type == "cuda"
        self._graph: torch.cuda.CUDAGraph | None = None
        self._static_inputs: list[Any] = []
        self._captured_signatures: list[list[Any]] = []
        self._last_signature: list[Any] = []
        self._repeat_count = 0
        self.replay_count = 0

    def run(self, function: Callable[[Argument], None], argument: Argument) -> None:
        """Call `function(argument)`, or replay it. `function` must always be the same.

        Raises:
            AccelerationError: If capture fails. The process must then not use CUDA again.
        """
        if not self._enabled:
            return function(argument)
        leaves = tree_leaves(argument)
        signature = [leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._repeat_count = self._repeat_count + 1 if signature == self._last_signature else 0
        self._last_signature = signature
        # Only the newest graph is kept. A signature that alternates is not captured repeatedly.
        if self._repeat_count >= WARMUP_CALLS and signature not in self._captured_signatures:
            self._capture_graph(function, tree_map_only(Tensor, Tensor.clone, argument))
            self._captured_signatures.append(signature)
        if self._graph is None or signature != self._captured_signatures[-1]:
            return function(argument)
        for static_input, leaf in zip(self._static_inputs, leaves, strict=True):
            if isinstance(leaf, Tensor):
                static_input.copy_(leaf)
        self._graph.replay()
        self.replay_count += 1
        return None

    def _capture_graph(self, function: Callable[[Argument], None], argument: Argument) -> None:
        self._graph = None
        self._static_inputs, graph = tree_leaves(argument), torch.cuda.CUDAGraph()
        # If the garbage collector freed an older graph now, it would invalidate this capture.
        was_gc_enabled = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                function(argument)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = error.__context__ or error
            raise AccelerationError.from_cause("CUDA graph capture", cause) from error
        finally:
            if was_gc_enabled:
                gc.enable()
        self._graph = graph
