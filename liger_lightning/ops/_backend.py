"""This module chooses between an op's back ends: our Triton kernels, and plain PyTorch.

Each op lists its back ends in `BACKENDS`, in order of preference. The last is its definition in PyTorch,
which supports every input. A faster one overrides that one's `supports`, `forward` and `backward`.
"""

import os
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Literal, TypeVar

import torch

from .._compat.tensors import is_transformed
from ..kernels.toolchain import build_obstacle

Backend = Literal["auto", "triton", "torch"]
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_BLACKWELL_SETUP = (
    "Install torch 2.10 or newer, built for CUDA 12.8 or newer, and train with Lightning or transformers. "
    "Composer pins torch 2.7.0: with it, install that release's cu128 build, and then triton==3.3.1."
)

# These releases of Triton fail on kernels with matrix products, by a card's major compute capability.
_CANNOT_MULTIPLY = {10: ("3.4.", "3.5."), 11: ("3.3.0", "3.4.", "3.5."), 12: ("3.3.0",)}


@cache
def has_triton() -> bool:
    try:
        import triton  # noqa: F401
    except ImportError:
        return False
    return True


@cache
def _triton_runs_on(device: torch.device) -> bool:
    """Returns whether "auto" takes Triton on this GPU. It warns once of what keeps the card from working."""
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    if cuda < (12, 8) and torch.cuda.is_available() and capability(device) >= (10, 0):
        warnings.warn(
            f"liger_lightning: torch {torch.__version__} has no code for Blackwell cards. {_BLACKWELL_SETUP}",
            stacklevel=1,
        )
    if not has_triton():
        return False
    if obstacle := build_obstacle():
        warnings.warn(f"liger_lightning: PyTorch runs in place of our kernels. {obstacle}", stacklevel=1)
    return obstacle is None


def resolve(backend: str, device: torch.device) -> Literal["triton", "torch"]:
    """Returns the back end that serves tensors on `device`."""
    if backend == "auto":
        return "triton" if device.type == "cuda" and _triton_runs_on(device) else "torch"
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
    """Returns whether a kernel serves `x`. Kernels compute in fp32, so float64 is left to PyTorch."""
    if resolve(backend, x.device) == "torch":
        return False
    if x.dtype not in KERNEL_DTYPES and backend == "triton":
        raise TypeError(
            f"backend='triton' takes float32, bfloat16 or float16, not {x.dtype}. Use backend='auto'."
        )
    return x.dtype in KERNEL_DTYPES


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """Returns an NVIDIA card's compute capability, and zeros for any other device."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)


@cache
def triton_multiplies(device: torch.device) -> bool:
    """Returns whether kernels with matrix products may run. Before the A100, Triton uses no tensor cores."""
    import triton

    if triton.__version__.startswith(_CANNOT_MULTIPLY.get(capability(device)[0], ())):
        warnings.warn(
            f"liger_lightning: Triton {triton.__version__} cannot compile our matrix products for this card, "
            f"so PyTorch runs attention, experts, adapters, the delta rule and Mamba-2. {_BLACKWELL_SETUP}",
            stacklevel=1,
        )
        return False
    return not (0, 0) < capability(device) < (8, 0)


@cache
def runs_gluon(device: torch.device) -> bool:
    """Returns whether kernels in Gluon may run. They place their own barriers, and Gluon still changes.

    So they are kept to the card and the releases of Triton on which their tests have run.
    """
    import triton

    return capability(device) == (9, 0) and triton.__version__.startswith("3.6.")


class Implementation:
    """This is the base of an op's back ends. On its own it stands for the definition in PyTorch."""

    is_fused = False

    def supports(self, x: torch.Tensor, backend: str) -> bool:
        """Returns whether it serves inputs of x's device and dtype, given the user's choice `backend`."""
        return True


class OnTriton(Implementation):
    """This is the base of the back ends that launch our kernels."""

    is_fused = True

    def supports(self, x: torch.Tensor, backend: str) -> bool:
        return use_triton(backend, x)


_Op = TypeVar("_Op", bound=Implementation)


def first_supported(backends: Sequence[_Op], x: torch.Tensor, backend: str) -> _Op:
    for implementation in backends:
        if implementation.supports(x, backend):
            break
    return implementation


def is_traced() -> bool:
    """Returns whether torch.compile or torch.func is at work. Both are given an op's definition."""
    return torch.compiler.is_compiling() or is_transformed()


def fused_backend(backends: Sequence[_Op], x: torch.Tensor, backend: str) -> _Op | None:
    """Returns the first back end that supports x, or None if autograd is to differentiate the definition."""
    if is_traced():
        return None
    implementation = first_supported(backends, x, backend)
    return implementation if implementation.is_fused else None
