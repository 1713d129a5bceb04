"""Count the ATen operations of LMPNet's GPU code paths, using fake tensors instead of a GPU.

Most of these operations launch one kernel. Views and allocations launch none, and are not counted.
Exits with status 1 if a count exceeds its limit.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import data_prep
from benchmarks.configs import create_config
from benchmarks.image_directories import generate_images
from benchmarks.implementations import create_training_workload
from benchmarks.markdown import print_table_header, print_table_row
from pipeline.data import batch_loader
from pipeline.data.images import load_entire_split
from pipeline.evaluation import evaluator
from pipeline.evaluation.embedding_cache import Embedder
from pipeline.evaluation.scores import score_split
from pipeline.models.factory import create_model
from pipeline.schemas.config import Config
from pipeline.training.trainer import Trainer

# About 5% above the counts under torch 2.16. Lower a limit when its count falls.
LIMITS: dict[str, dict[str, float]] = {
    "conv4": {"data": 17, "forward": 99, "backward": 121, "optimizer": 47, "test episode": 0.48},
    "resnet12": {
        "data": 17,
        "forward": 131,
        "backward": 135,
        "optimizer": 138,
        "test episode": 1.5,
    },
}

_CPU = torch.device("cpu")
IMAGE_SHAPES = {"train": (5, 20), "val": (5, 20), "test": (5, 20)}
_TEST_EPISODES = 600
_GPU_MEMORY_BYTES = 80_000_000_000
# Operators that launch no kernel, although their schemas do not mark them as views.
_METADATA_OPERATOR_PREFIXES = ("prim::", "aten::_unsafe_view", "aten::empty", "aten::new_empty")


class OperationCounter(TorchDispatchMode):
    """Counts operations by phase. Those outside any declared phase belong to `default_phase`."""

    def __init__(self, default_phase: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._phases = [default_phase]
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and not func.name().startswith(_METADATA_OPERATOR_PREFIXES):
            self.counts[self._phases[-1]] += 1
        return func(*args, **kwargs or {})

    def declare_phase(
        self, phase: str, owner: type, method_name: str
    ) -> AbstractContextManager[Any]:
        """Return a context in which the operations of `owner.method_name` count toward `phase`."""
        method = getattr(owner, method_name)

        def call_in_phase(*args: Any, **kwargs: Any) -> Any:
            self._phases.append(phase)
            try:
                return method(*args, **kwargs)
            finally:
                self._phases.pop()

        return patch.object(owner, method_name, call_in_phase)


def count_training_operations(config: Config, image_directory: Path) -> Counter[str]:
    """Return the operations of one training step, by phase, without host-to-device copies.

    Autograd needs a driver for fake CUDA tensors, so fake CPU tensors take the GPU's branches.
    """
    pixels = load_entire_split(data_prep.load(image_directory).split("train"), _CPU)
    workload = create_training_workload(config, image_directory, _CPU)
    # This phase also includes setting the learning rate and accumulating the loss.
    counter = OperationCounter(default_phase="optimizer")
    with (
        patch.object(Tensor, "is_cpu", False),
        patch.object(batch_loader, "get_device_copy", return_value=pixels),
        counter.declare_phase("data", Trainer, "load_batch"),
        counter.declare_phase("data", batch_loader.BatchLoader, "create_inputs"),
        counter.declare_phase("forward", Trainer, "compute_loss"),
        counter.declare_phase("backward", Tensor, "backward"),
        FakeTensorMode(allow_non_fake_inputs=True),
        counter,
    ):
        workload.run_step()
    return counter.counts


@contextmanager
def _simulate_gpu() -> Iterator[None]:
    """Enter FakeTensorMode, and replace the calls that would need a CUDA driver."""
    memory_info = (_GPU_MEMORY_BYTES, _GPU_MEMORY_BYTES)
    with (
        patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
        patch("torch.cuda.is_bf16_supported", return_value=True),
        patch("torch.cuda.mem_get_info", return_value=memory_info),
        patch.object(Tensor, "pin_memory", lambda tensor: tensor),
        patch.dict("pipeline.data.images._device_cache"),
        FakeTensorMode(),
    ):
        yield


def _convert_to_fake_cuda(model: nn.Module) -> None:
    for module in model.modules():
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, real in tensors:
            fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="cuda")
            setattr(module, name, nn.Parameter(fake) if isinstance(real, nn.Parameter) else fake)


class _EpisodesScored(Exception):
    """Ends an evaluation before it reads its results, which fake tensors do not have."""


def count_test_operations(config: Config, image_directory: Path) -> float:
    """Return the mean operations per test episode on fake CUDA tensors, excluding embedding."""
    split = data_prep.load(image_directory).split("test")
    model, counter = create_model(config, split.channels, _CPU), OperationCounter("episodes")
    with (
        _simulate_gpu(),
        patch.object(evaluator, "_check_finite", side_effect=_EpisodesScored),
        counter.declare_phase("embedding", Embedder, "embed"),
    ):
        _convert_to_fake_cuda(model)
        with suppress(_EpisodesScored), counter:
            score_split(model, split, config.eval, _TEST_EPISODES)
    return counter.counts["episodes"] / _TEST_EPISODES


def count_operations(backbone: str, image_directory: Path) -> dict[str, float]:
    """Return the count for each key of `LIMITS[backbone]`, for 5-way 5-shot episodes in bf16."""
    overrides = [f"model.backbone={backbone}", "train.precision=bf16"]
    config = create_config(image_directory, "lmpnet", overrides)
    training_counts = count_training_operations(config, image_directory)
    return {**training_counts, "test episode": count_test_operations(config, image_directory)}


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m benchmarks.operation_counts", description=__doc__
    ).parse_args()
    errors = []
    print_table_header("Operations (limit)", *LIMITS["conv4"])
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["FEWSHOT_CACHE"] = temp_directory
        image_directory = generate_images(Path(temp_directory, "generated"), IMAGE_SHAPES)
        for backbone, limits in LIMITS.items():
            counts = count_operations(backbone, image_directory)
            print_table_row(backbone, *(f"{counts[k]:.4g} ({limits[k]:g})" for k in limits))
            errors += [
                f"{backbone}, {phase}: {counts[phase]:.4g} operations exceed the limit of {limit:g}"
                for phase, limit in limits.items()
                if counts[phase] > limit
            ]
    sys.exit("\n".join(errors) or 0)


if __name__ == "__main__":
    main()
