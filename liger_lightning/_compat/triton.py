"""This module launches a Triton kernel's builds again without its slow argument binding."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import triton

_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
# `Relaunch` calls Triton's NVIDIA launcher, whose arguments are the same in these versions.
CAN_RELAUNCH = not torch.version.hip and (3, 3) <= _VERSION <= (3, 8)


class Build(Protocol):
    """This is a kernel that Triton has compiled for one set of dtypes and constants."""

    function: int
    packed_metadata: object
    run: Callable[..., None]


class _Parameter(Protocol):
    do_not_specialize: bool
    is_constexpr: bool


class Kernel(Protocol):
    """This is a function under `triton.jit`."""

    fn: Callable[..., None]
    params: Sequence[_Parameter]

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Build]: ...


def current_device() -> int:
    return torch._C._cuda_getDevice()


class Relaunch:
    """Its key tells apart at least what Triton's does: dtypes, alignment and every specialised value."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.varies = [parameter.do_not_specialize for parameter in kernel.params]
        # Constants are in the build, and only hold their places.
        self.passed = [index for index, parameter in enumerate(kernel.params) if not parameter.is_constexpr]
        self.builds: dict[tuple[object, ...], Build] = {}

    def __call__(self, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, object]) -> Build:
        device, varies = args[0].get_device(), self.varies
        key: list[object] = [*args, *constants.values(), *constants, device]
        values: list[object] = [None] * len(varies)
        for index in self.passed:
            value = args[index]
            if value is None:
                continue
            kind = type(value)
            if kind is int:
                values[index] = value
                if varies[index]:
                    key[index] = -(2**31) <= value < 2**31
            elif kind is float:
                values[index], key[index] = value, float
            else:
                values[index] = address = value.data_ptr()
                is_usual = address % 16 == 0 and value.is_cuda
                key[index] = value.dtype if is_usual else (value.dtype, value.is_cuda)
        build = self.builds.get(signature := tuple(key))
        if build is None:
            build = self.builds[signature] = self.kernel[grid](*args, **constants)
        else:
            stream = torch._C._cuda_getCurrentRawStream(device)
            build.run(*grid, 1, 1, stream, build.function, build.packed_metadata, None, None, None, *values)
        return build
