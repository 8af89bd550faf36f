"""The choice between our Triton kernels and the plain PyTorch definitions."""

import os
import warnings
from functools import cache
from typing import Literal

import torch

Backend = Literal["auto", "triton", "torch"]
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@cache
def has_triton() -> bool:
    try:
        import triton  # noqa: F401
    except ImportError:
        return False
    return True


def resolve(backend: str, device: torch.device) -> Literal["triton", "torch"]:
    """The back end that serves tensors on `device`."""
    if backend == "auto":
        return "triton" if device.type == "cuda" and has_triton() else "torch"
    if backend == "torch":
        return "torch"
    if backend != "triton":
        raise ValueError(f"backend={backend!r} is unknown. Use 'auto', 'triton' or 'torch'.")
    if not has_triton():
        raise RuntimeError(
            "backend='triton' needs Triton, which is missing. Install it, or use backend='auto'."
        )
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError(
            f"backend='triton' got tensors on {device}. Move them to a GPU, use backend='auto', "
            "or set TRITON_INTERPRET=1 before Python starts to run the kernels on a CPU."
        )
    return "triton"


def use_triton(backend: str, x: torch.Tensor) -> bool:
    """Whether a kernel serves `x`. Kernels compute in fp32, so float64 is left to PyTorch."""
    if resolve(backend, x.device) == "torch":
        return False
    if x.dtype not in KERNEL_DTYPES and backend == "triton":
        raise TypeError(
            f"backend='triton' takes float32, bfloat16 or float16, not {x.dtype}. Use backend='auto'."
        )
    return x.dtype in KERNEL_DTYPES


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """NVIDIA's, or zeros."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)


@cache
def triton_multiplies(device: torch.device) -> bool:
    """Whether kernels with matrix products may run. Before the A100, Triton uses no tensor cores."""
    import triton

    if capability(device) >= (11, 0) and triton.__version__.startswith("3.3.0"):  # It would abort.
        warnings.warn(
            "liger_lightning: Triton 3.3.0 cannot compile matrix products for this card, so PyTorch runs "
            "attention, experts and adapters. Install triton==3.3.1, or a newer torch.",
            stacklevel=1,
        )
        return False
    return not (0, 0) < capability(device) < (8, 0)


def launch_directly(backend: str, x: torch.Tensor) -> bool:
    """As `use_triton`, but torch.compile is given the definition, which it fuses with its neighbours."""
    return not torch.compiler.is_compiling() and use_triton(backend, x)
