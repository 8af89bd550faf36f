"""This module says which dtype work is done in, and makes products that are wider than their operands."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ._backend import capability

_CUBLAS_WIDENS = "dtype" in torch.ops.aten.mm.overloads()


def widened(x: Tensor) -> Tensor:
    """Returns `x` in fp32, or in float64 if it is that already."""
    return x if x.dtype == torch.float64 else x.float()


def matmul_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype in which `F.linear` would multiply `x` here."""
    device = "cuda" if x.is_cuda else x.device.type
    if x.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    device = "cuda" if x.is_cuda else x.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def product_buffer(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns memory for a matrix product to write into, with `out=` or `beta=0`.

    On a CPU it is zeroed. oneDNN's AMX kernels load whole tiles, and multiply what lies outside the matrix
    by zero, which lets a NaN in unwritten memory through.
    """
    return like.new_empty(shape) if like.is_cuda else like.new_zeros(shape)


def widens(a: Tensor, dtype: torch.dtype) -> bool:
    # torch refuses it on ROCm, and on NVIDIA's cards before the A100.
    return _CUBLAS_WIDENS and dtype == torch.float32 and a.itemsize == 2 and capability(a.device) >= (8, 0)


def product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `a @ b` in `dtype`, straight from cuBLAS's fp32 sums where torch offers that."""
    if a.dtype == dtype:
        return torch.mm(a, b)
    if widens(a, dtype):
        return torch.mm(a, b, out_dtype=dtype)  # type: ignore[call-arg, call-overload]
    return torch.mm(a, b).to(dtype)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if total.dtype == a.dtype:
        total.addmm_(a, b)
    elif widens(a, total.dtype):
        torch.ops.aten.addmm.dtype_out(total, a, b, total.dtype, out=total)
    else:
        total += torch.mm(a, b)
