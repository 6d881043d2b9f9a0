"""What it takes to run on CUDA, and what to tell a user who lacks it."""

from __future__ import annotations

import contextlib
import sys

import onnxruntime as ort

from onnx_memopt.errors import InputError

CUDA = "CUDAExecutionProvider"
_INSTALL = (
    "pip uninstall -y onnxruntime onnxruntime-gpu && "
    "pip install 'onnxruntime-gpu[cuda,cudnn]' nvidia-ml-py"
)


def unavailable(cause: str) -> InputError:
    return InputError(
        f"CUDA cannot be used: {cause}. On a machine with an NVIDIA GPU and its driver, run "
        f"`{_INSTALL}`; or optimise without running, with --no-verify --no-measure"
    )


def prepare_cuda() -> None:
    """Load the libraries that pip installed, or refuse."""
    if CUDA not in ort.get_available_providers():
        raise unavailable("this ONNX Runtime has no CUDA provider")
    if hasattr(ort, "preload_dlls"):
        with contextlib.redirect_stdout(sys.stderr):
            ort.preload_dlls()
