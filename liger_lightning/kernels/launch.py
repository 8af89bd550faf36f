"""What every kernel launch shares: the device, the strides and 64-bit offsets."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def program_index(axis: tl.constexpr) -> tl.tensor:
    """The program's index in 64 bits, so that offsets made from it pass 2**31."""
    return tl.program_id(axis).to(tl.int64)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument. An empty grid runs nothing."""
    if 0 in grid:
        return
    device = args[0].get_device()
    if device >= 0 and device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            _run(kernel, grid, args, constants)
    else:
        _run(kernel, grid, args, constants)


class _Relaunch:
    """Launches a kernel's builds again without Triton's argument binding, which small models would wait for.

    Its key tells apart at least what Triton's does: dtypes, alignment, and every value that is specialised.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self.varies = [parameter.do_not_specialize for parameter in kernel.params]
        self.fixed = [parameter.is_constexpr for parameter in kernel.params]
        self.builds: dict[tuple[Any, ...], Any] = {}

    def __call__(self, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
        key: list[Any] = [*constants.items()]
        # Constants are in the build, and only hold their place.
        values: list[Any] = [None] * len(self.varies)
        for index, value in enumerate(args):
            kind = type(value)
            if value is None or self.fixed[index]:
                key.append(value)
            elif kind is int:
                values[index] = value
                key.append(abs(value) < 2**31 if self.varies[index] else value)
            elif kind is float:
                values[index] = value
                key.append(float)
            else:
                values[index] = address = value.data_ptr()
                key.append((value.dtype, value.get_device(), address % 16 == 0))
        build = self.builds.get(signature := tuple(key))
        if build is None:
            build = self.builds[signature] = self.kernel[grid](*args, **constants)
        else:
            stream = torch._C._cuda_getCurrentRawStream(args[0].get_device())
            build.run(*grid, 1, 1, stream, build.function, build.packed_metadata, None, None, None, *values)
        return build


_relaunches: dict[Any, _Relaunch] = {}
_TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
# `_Relaunch` calls Triton's NVIDIA launcher, whose arguments are the same in these versions.
_CAN_RELAUNCH = not torch.version.hip and (3, 3) <= _TRITON_VERSION <= (3, 8)


def _run(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
    if not (_CAN_RELAUNCH and len(grid) == 1 and type(kernel) is triton.JITFunction):
        return kernel[grid](*args, **constants)
    if kernel.fn not in _relaunches:
        _relaunches[kernel.fn] = _Relaunch(kernel)
    return _relaunches[kernel.fn](grid, args, constants)


def dense_last(x: Tensor) -> Tensor:
    """`x` with neighbours along its last dimension adjacent in memory; a copy only if they were not."""
    return x if x.stride(-1) == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix that a kernel can walk with one row stride."""
    x = x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def ceil_div(a: int, b: int) -> int:
    # Triton's own goes through its constexpr machinery, which costs microseconds on each launch.
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
