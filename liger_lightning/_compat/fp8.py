"""This module calls torch's private FP8 matrix product."""

import torch
from torch import Tensor

# Before this, torch had no product with a scale for each row on cards after the B200.
SCALES_ROWS_ON_EVERY_CARD = torch.__version__ >= "2.8"


def scaled_mm(
    a: Tensor, b: Tensor, scales: tuple[Tensor, Tensor], bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    """Returns `a @ b`, times both scales.

    `fast` leaves the whole sum to the tensor cores' short accumulators.
    """
    return torch._scaled_mm(a, b, *scales, bias=bias, out_dtype=dtype, use_fast_accum=fast)
