"""This kernel finds the scales of a weight's gradient, which sums over tokens that each have their own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from .rounding import loosened, magnitude


@triton.jit(do_not_specialize=["rows"])
def fp8_balance_kernel(
    dy_scales_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    dy_divisors_ptr: tl.tensor,
    x_divisors_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    rows: tl.tensor,
    IS_CAST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    peaks = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)
        loose = loosened(tl.load(x_scales_ptr + row, row < rows, 1.0))
        peaks = tl.maximum(peaks, magnitude(tl.load(dy_scales_ptr + row, row < rows, 0.0) * loose))
    peak = tl.max(peaks)
    tl.store(scale_ptr, peak.to(tl.float32, bitcast=True))
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)
        x_scales = tl.load(x_scales_ptr + row, row < rows, 1.0)
        loose = loosened(x_scales)
        products = tl.load(dy_scales_ptr + row, row < rows, 0.0) * loose
        lack = tl.minimum((peak >> 23) - (magnitude(products) >> 23), 60)
        tl.store(dy_divisors_ptr + row, ((lack // 2 + 127) << 23).to(tl.float32, bitcast=True), row < rows)
        half = (((lack + 1) // 2 + 127) << 23).to(tl.float32, bitcast=True)
        tl.store(x_divisors_ptr + row, half * (tl.div_rn(loose, x_scales) if IS_CAST else loose), row < rows)


def balance(dy_scales: Tensor, x_scales: Tensor, is_cast: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what to divide the rows of dy and of x by before a sum over them, and that sum's scale."""
    outputs = torch.empty_like(dy_scales), torch.empty_like(x_scales), dy_scales.new_empty(())
    arguments = dy_scales, x_scales, *outputs, len(dy_scales)
    launch(fp8_balance_kernel, (1,), *arguments, IS_CAST=is_cast, BLOCK=4096, num_warps=16)
    return outputs
