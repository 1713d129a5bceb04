"""Device and precision selection, and the process-wide settings that training needs."""

import ctypes
import os
import platform
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.core.errors import GpuUnavailableError, UserError, is_out_of_memory

LOGICAL_GPUS_VARIABLE = "FEWSHOT_TEST_LOGICAL_GPUS"
# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def select_device(name: str | None = None) -> torch.device:
    """Return the device `name` or, by default, CUDA if it is available and otherwise the CPU."""
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError(
            "a GPU was requested, but PyTorch finds no CUDA GPU on this machine. Check the driver "
            "and CUDA_VISIBLE_DEVICES, or remove --device cuda and --gpus-per-trial to use the CPU."
        )
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def check_cuda_works() -> None:
    """Run a kernel on the current GPU, or raise GpuUnavailableError with the node and the cause."""
    try:
        torch.ones(1, device="cuda").add_(1).item()
    # A build without CUDA raises AssertionError.
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        raise GpuUnavailableError(
            f"{socket.gethostname()} was assigned a GPU, but PyTorch {torch.__version__} cannot "
            f"use it: {_explain_cuda_failure(error)}. Fix that node, or pass --device cpu."
        ) from error


def _explain_cuda_failure(error: Exception) -> str:
    message = str(error).strip().partition("\n")[0].rstrip(".")
    if torch.version.cuda is None and torch.version.hip is None:
        return "this build has no CUDA support"
    if not torch.cuda.is_available():
        return (
            f"it needs an NVIDIA driver for CUDA {torch.version.cuda} and a visible GPU ({message})"
        )
    if "no kernel image" in message:
        major, minor = torch.cuda.get_device_capability()
        return (
            f"the {torch.cuda.get_device_name()} has the architecture sm_{major}{minor}, and this "
            f"build supports only {', '.join(torch.cuda.get_arch_list())}"
        )
    return message


def describe_device(device: torch.device) -> str:
    """Return `CPU`, or the model name of the GPU."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def get_logical_gpu_count() -> int:
    """Return the number of GPUs that tests simulate on each node. Their work runs on the CPU."""
    return int(os.environ.get(LOGICAL_GPUS_VARIABLE) or 0)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Make fp32 convolutions use fp32. By default, cuDNN rounds their inputs to TF32."""
    was_allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = was_allowed


def configure_allocator() -> None:
    """Make glibc keep freed memory, so that large tensors do not page-fault on every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def configure_training_process() -> None:
    """Apply the process-wide settings for training. Commands and workers call this at start."""
    configure_allocator()
    torch.backends.cudnn.allow_tf32 = False
    # Otherwise cuDNN sums gradients in a different order on each run.
    torch.backends.cudnn.deterministic = True


def uses_bf16(precision: str, device: torch.device) -> bool:
    """Resolve `train.precision`. `auto` needs native bf16, since emulation is slower than fp32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # The second check fails if ONEDNN_MAX_CPU_ISA restricts convolutions to AVX2.
    return bool(
        torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
