"""This module holds what every kernel launch shares: the device, the strides and 64-bit offsets."""

from functools import cache
from subprocess import CalledProcessError
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._compat.triton import CAN_RELAUNCH, Build, Kernel, Relaunch, current_device
from .toolchain import missing_tools


@triton.jit
def program_index(axis: tl.constexpr) -> tl.tensor:
    """Returns the program's index in 64 bits, so that offsets made from it pass 2**31."""
    return tl.program_id(axis).to(tl.int64)


def launch(kernel: Kernel, grid: tuple[int, ...], *args: Any, **constants: object) -> None:
    """Runs `kernel` on the device of its first argument. An empty grid runs nothing."""
    if 0 in grid:
        return
    device = args[0].get_device()
    try:
        if device >= 0 and device != current_device():
            with torch.cuda.device(device):
                _run(kernel, grid, args, constants)
        else:
            _run(kernel, grid, args, constants)
    except (RuntimeError, OSError, CalledProcessError) as error:
        is_from_a_build = not isinstance(error, RuntimeError) or "C compiler" in str(error)
        if is_from_a_build and (advice := missing_tools()):
            raise RuntimeError(f"{advice} Or pass backend='torch', which needs no compiler.") from error
        raise


_relaunches: dict[object, Relaunch] = {}


def _run(
    kernel: Kernel, grid: tuple[int, ...], args: tuple[object, ...], constants: dict[str, object]
) -> Build:
    if not (CAN_RELAUNCH and len(grid) == 1 and type(kernel) is triton.JITFunction):
        return kernel[grid](*args, **constants)
    if kernel.fn not in _relaunches:
        _relaunches[kernel.fn] = Relaunch(kernel)
    return _relaunches[kernel.fn](grid, args, constants)


def dense_last(x: Tensor) -> Tensor:
    """Returns `x` with a stride of 1 along its last dimension, as a copy only if it had another."""
    return x if x.stride(-1) == 1 else x.contiguous()


def dense_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns `x.new_empty(x.shape)`, more quickly. A dimension of size 1 may have any stride."""
    return torch.empty_like(x, dtype=dtype) if x.is_contiguous() else x.new_empty(x.shape, dtype=dtype)


def as_rows(x: Tensor) -> Tensor:
    """Returns `x` as a matrix that a kernel can walk with one row stride."""
    x = x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def ceil_div(a: int, b: int) -> int:
    # Triton's own goes through its constexpr machinery, which costs microseconds on each launch.
    return -(-a // b)


def power_of_two(n: int) -> int:
    """Returns the least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


@cache
def is_hopper(device: torch.device) -> bool:
    return (
        device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9 and not torch.version.hip
    )
