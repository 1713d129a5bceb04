"""Errors that end a command with a message instead of a traceback."""

import re
import socket
from typing import Self
from urllib.parse import unquote


class UserError(Exception):
    """Invalid input. The message names the cause and the remedy. Commands exit with status 2."""


class RunError(Exception):
    """A run that started, but could not finish. Commands exit with status 1."""


class DivergedError(RunError):
    """A loss or a prediction is not finite."""


class GpuUnavailableError(RunError):
    """A process was assigned a GPU on which PyTorch cannot run."""


class AccelerationError(RunError):
    """A CUDA graph or a fused kernel failed. A new process resumes the job without either."""

    @classmethod
    def from_cause(cls, operation: str, cause: BaseException) -> Self:
        """Build the error for `operation`, a noun phrase, which raised `cause`."""
        summary = str(cause).partition("\n")[0] or type(cause).__name__
        return cls(
            f"{operation} failed ({summary}). Run the same command again to resume without it."
        )


class DiskFullError(OSError):
    """A write failed for lack of space or quota."""

    @classmethod
    def from_target(cls, target: object) -> Self:
        """Build the error for a failed write of `target`, a path or a description."""
        return cls(
            f"the disk of {socket.gethostname()} is full: cannot write {target}. Previously saved "
            "files are intact. Free some space, and run the same command again."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed GPU allocation by torch, CUDA, cuBLAS or cuDNN."""
    return bool(
        re.search(r"CUDA.*out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED", str(error))
    )


def redact_password(text: str, url: str) -> str:
    """Return `text` with any password that `url` contains replaced by `***`."""
    passwords = re.findall(r"://[^:/@]*:(.+)@", url) + re.findall(r"password=([^&]+)", url)
    for password in passwords:
        text = text.replace(password, "***").replace(unquote(password), "***")
    return text
