"""These functions find scales, and round to e4m3."""

import os

import triton
import triton.language as tl

# Triton's interpreter loses the carry when it rounds to FP8, so that 1.99 becomes 1, and misreads subnormals.
_INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """Returns the bits of |x|.

    As integers they keep their order, and NaN is the greatest, so a maximum keeps it.
    """
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def loosened(scale: tl.tensor) -> tl.tensor:
    """Returns the next power of two."""
    bits = scale.to(tl.int32, bitcast=True)
    return tl.where(scale == scale, (bits + 0x7FFFFF) & 0x7F800000, bits).to(tl.float32, bitcast=True)


@triton.jit
def scale_for(peak: tl.tensor, TIGHT: tl.constexpr) -> tl.tensor:
    """Returns the scale for values whose greatest `magnitude` is given."""
    scale = tl.maximum(peak.to(tl.float32, bitcast=True) * (1 / 448), 2.0**-63)
    scale = tl.where(peak < 0x7F800000, scale, float("nan"))
    return scale if TIGHT else loosened(scale)


@triton.jit
def rounded(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Rounds x / scale to the nearest even.

    It saturates, and only a scale of NaN says that x was not finite.
    """
    x *= tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    if _INTERPRETED:
        signed = x.to(tl.int32, bitcast=True)
        bits = tl.minimum(signed & 0x7FFFFFFF, 0x43E00000)  # 448
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        small = (tl.abs(x) + 2.0**14).to(tl.int32, bitcast=True) & 0xFF  # That sum's last bit is 2**-9.
        code = tl.where(bits < 121 << 23, small, normal) | (signed >> 24 & 0x80)
        y = code.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    else:
        y = x.to(tl.float8e4nv)
    return y


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    if _INTERPRETED and x.dtype == tl.float8e4nv:
        code = x.to(tl.uint8, bitcast=True).to(tl.int32)
        y = ((code & 0x7F) << 20 | (code & 0x80) << 24).to(tl.float32, bitcast=True) * 2.0**120
    else:
        y = x.to(tl.float32)
    return y
