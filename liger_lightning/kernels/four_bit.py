"""This kernel unpacks bitsandbytes' 4-bit weights.

A byte has two indices into a code, and a block of values a scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._compat.four_bit import QuantState
from .launch import ceil_div, launch, program_index

BYTES, WARPS = 2048, 4


@triton.jit
def four_bit_kernel(
    packed: tl.tensor,
    code: tl.tensor,
    scales: tl.tensor,
    scale_code: tl.tensor,
    scale_scales: tl.tensor,
    offset: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    STORED: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    """With a `scale_code`, the scales are 8-bit indices in their turn. STORED is the dtype before packing."""
    # A row has the 8 values that one thread stores at once.
    row = program_index(0) * (BYTES // 4) + tl.arange(0, BYTES // 4)[:, None]
    live, block = row < COUNT // 8, row // (BLOCK // 8)
    word = tl.load(packed.to(tl.pointer_type(tl.uint32)) + row, live, 0)
    scale = tl.load(scales + block, live, 0)
    if scale_code is not None:
        scale = tl.load(scale_code + scale.to(tl.int32)) * tl.load(
            scale_scales + block // SCALE_BLOCK, live, 0.0
        )
        scale += tl.load(offset)
    place = tl.arange(0, 8)[None, :]
    index = (word >> ((place ^ 1) * 4).to(tl.uint32)) & 15  # A byte's high half comes first.
    values = tl.load(code + index.to(tl.int32)) * scale
    tl.store(out + row * 8 + place, values.to(STORED).to(out.dtype.element_ty), live)


_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def unpack(packed: Tensor, state: QuantState, dtype: torch.dtype) -> Tensor:
    """`state` is the weight's `quant_state`. Its values must be a multiple of 8."""
    out, inner = packed.new_empty(state.shape, dtype=dtype), state.state2
    nested = (None,) * 3 if inner is None else (inner.code, inner.absmax, state.offset)
    launch(
        four_bit_kernel,
        (ceil_div(out.numel(), 2 * BYTES),),
        *(packed, state.code, state.absmax, *nested, out, out.numel(), state.blocksize),
        *(1 if inner is None else inner.blocksize, _DTYPES[state.dtype], BYTES),
        num_warps=WARPS,
        enable_fp_fusion=False,  # bitsandbytes rounds a scale before it adds the offset.
    )
    return out
