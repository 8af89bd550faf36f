"""This module defines casts to FP8, and multiplies what they give.

A row is `values * scale`. A tight scale takes the row's greatest magnitude to e4m3's, 448, so that an
outlier, which counts most in a product, is not rounded at all. Any other scale is the next power of two, so
that the values can change scale with no second rounding. Where a value is not finite, the scale is NaN.

Scales go by row because one for a whole tensor needs a pass to measure it first, so that no kernel could
write FP8 as it goes. With fast sums the products are as fast. torch 2.7 has no scales by block for the H100.
"""

import torch
from torch import Tensor

from .._compat.fp8 import SCALES_ROWS_ON_EVERY_CARD, scaled_mm
from ._backend import capability
from ._precision import widened

E4M3 = torch.float8_e4m3fn
# cuBLAS takes FP8 matrices whose widths are multiples of this.
ALIGNMENT = 16


def require_card(device: torch.device) -> None:
    if device.type == "cpu" or capability(device) >= (8, 9):
        return
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"device {device}"
    raise RuntimeError(
        f"FP8 cannot run on the {name}: it needs an NVIDIA card of compute capability 8.9 or more, such as "
        "an L4, an RTX 4090 or an H100. Leave out fp8=True, or in a recipe use `precision: amp_bf16`."
    )


def _power_of_two(exponent: Tensor) -> Tensor:
    """Returns the power of two that has this biased exponent in fp32."""
    return (exponent << 23).view(torch.float32)


def _loosened(scale: Tensor) -> Tensor:
    return torch.where(scale.isnan(), scale, _power_of_two(scale.view(torch.int32) + 0x7FFFFF >> 23))


def _rounded(x: Tensor, scale: Tensor) -> Tensor:
    # A value that was worked out again may be a last bit above the peak that was measured.
    return (widened(x) * scale.reciprocal()).clamp_(-448, 448).to(E4M3)


def by_row(x: Tensor, tight: bool, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """Returns x's values, and a column of scales."""
    peaks = x.abs().amax(1, keepdim=True).float()
    # The floor keeps a product of two scales in fp32's range.
    scales = (peaks * (1 / 448)).clamp_min_(2.0**-63).masked_fill_(peaks.isinf(), torch.nan)
    scales = scales if tight else _loosened(scales)
    values = _rounded(x.contiguous(), scales)
    return (values, scales) if out is None else (out[0].copy_(values), out[1].copy_(scales))


def balance(dy_scales: Tensor, x_scales: Tensor, is_cast: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what to divide the rows of dy and of x by before a sum over them, and that sum's scale.

    dy is a cast whose scales are powers of two. x is a cast too if `is_cast`, or else what was cast.
    A row counts by the product of its two scales. What that lacks of the greatest is taken from both factors
    in halves, so only rows that add next to nothing to the sum leave e4m3's range.
    """
    products = dy_scales * (loose := _loosened(x_scales))
    scale = products.amax()
    lack = ((scale.view(torch.int32) >> 23) - (products.view(torch.int32) >> 23)).clamp_(0, 60)
    x_divisors = _power_of_two((lack + 1) // 2 + 127) * (loose / x_scales if is_cast else loose)
    return _power_of_two(lack // 2 + 127), x_divisors, scale


def transpose(x: Tensor, scales: Tensor, out: Tensor) -> None:
    """Rounds (x / scales).T into `out`, whose further columns become zeros."""
    out[:, : len(x)] = _rounded(x, scales).T
    out[:, len(x) :].view(torch.uint8).zero_()


def product_by_row(
    a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Returns `a @ b.T + bias`, over a layer's width, where fast sums lose far less than the casts did.

    Each row has a scale, or b's rows share one.
    """
    b_scales = b_scales.view(1, -1).expand(1, len(b)).contiguous()
    if a.is_cuda and dtype == torch.bfloat16 and (SCALES_ROWS_ON_EVERY_CARD or capability(a.device) < (11,)):
        return scaled_mm(a, b.t(), (a_scales, b_scales), bias, dtype, True)
    y = product(a, b, a_scales.new_ones(()), torch.promote_types(dtype, torch.float32))
    y.mul_(b_scales).mul_(a_scales)
    return (y if bias is None else y.add_(bias)).to(dtype)


def product(a: Tensor, b: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `a @ b.T * scale`, with sums in fp32, since tokens have no limit.

    A CPU multiplies the same values.
    """
    if a.is_cuda:
        return scaled_mm(a, b.t(), (scale, torch.ones_like(scale)), None, dtype, False)
    wide = torch.promote_types(dtype, torch.float32)
    return torch.mm(a.to(wide), b.to(wide).t()).mul_(scale).to(dtype)
