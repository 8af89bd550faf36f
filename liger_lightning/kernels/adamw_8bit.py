"""This kernel runs AdamW on 8-bit moments, in one pass. optim/_eight_bit.py defines the format.

Codes and floats are turned into each other by integer arithmetic on bit patterns, with no table.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._compat.transfers import send
from . import adamw
from .adamw import (
    CHUNK,
    COLUMNS,
    GRAD,
    MEAN,
    PARAM,
    SEED,
    SQUARE,
    STEP,
    _find_chunk,
    _mix,
    _pointer,
    _round_randomly,
    _round_randomly_to_fp16,
)
from .launch import launch

WIDTH = tl.constexpr(64)  # This many values share their scales.
LEAST, MOST = tl.constexpr(2 << 23), tl.constexpr(254 << 23)
# Each thread then holds 8 neighbours in every tensor, and each row lies within one warp.
ROWS = 16


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _decode(mean_codes: tl.tensor, codes: tl.tensor, scales: tl.tensor) -> tl.tuple:
    unit, spacing = _as_float((scales & 0xFF) << 23), 0x10000 << ((scales >> 8) & 0xFF)
    square = _as_float(codes * spacing + (scales & -0x10000))
    multiple = _as_float(mean_codes * 0x8000 + 0x43800000) - 384.0
    return multiple * unit * tl.sqrt(square), tl.where(codes == 0, 0.0, square)


@triton.jit
def _encode(mean: tl.tensor, square: tl.tensor, noise: tl.tensor) -> tl.tuple:
    """Returns the codes of both moments, and the scales of each row."""
    given = square.to(tl.uint32, bitcast=True)
    mean, bits = tl.where(given > MOST, 0.0, mean), tl.minimum(given, MOST).to(tl.int32)
    high = tl.maximum(tl.max(bits, 1, keep_dims=True), LEAST)
    # Zero wraps round to the largest number, and so is left out.
    low = tl.minimum(tl.min((bits - 1).to(tl.uint32), 1, keep_dims=True), (high - 1).to(tl.uint32))
    low = tl.maximum(low.to(tl.int32) + 1, tl.maximum((((high - 1) >> 21) - 253) << 21, LEAST))
    shift = tl.maximum((_as_bits((high - low).to(tl.float32)) >> 23) - 134, 16)
    shift += (((high - 1) >> shift) - (low >> shift) > 253).to(tl.int32)
    base = ((low >> shift) - 1) << shift
    fraction = (noise & 0xFFFF).to(tl.int32) * (1 << (shift - 16))
    codes = tl.maximum((bits + fraction - base) >> shift, tl.minimum(bits, 1))

    ratio = mean * tl.rsqrt(_as_float(codes * (1 << shift) + base))
    most = tl.max(tl.abs(ratio), 1, keep_dims=True) * (128 / 126.9)
    exponent = tl.maximum(((_as_bits(most) >> 23) & 0xFF) - 6, 1)
    fixed = _as_bits(ratio * _as_float((254 - exponent) << 23) + 384.0)
    mean_codes = (fixed + ((noise * 0x2C1B3C6D) >> 17).to(tl.int32)) >> 15
    return mean_codes.to(tl.uint8), codes.to(tl.uint8), base | ((shift - 16) << 8) | exponent


@triton.jit
def _update_chunk(
    addresses: tl.tuple,
    start: tl.tensor,
    length: tl.tensor,
    key: tl.tensor,
    factors: tl.tuple,
    unscale: tl.tensor,
    TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    scale, unbias_mean, unbias_square, lr, shrink, rate1, beta2, rate2, eps = factors
    params = _pointer(addresses[0], TYPE, ALIGNED) + start
    grads = _pointer(addresses[1], GRAD_TYPE, ALIGNED) + start
    means = _pointer(addresses[2], tl.uint8, ALIGNED) + start
    squares = _pointer(addresses[3], tl.uint8, ALIGNED) + start
    scales = _pointer(addresses[4], tl.int32, False) + start // WIDTH
    if ALIGNED:
        length = length // 16 * 16  # Changes nothing, but shows that no mask splits a load.
    for first in range(0, length, ROWS * WIDTH):
        rows = first // WIDTH + tl.arange(0, ROWS)[:, None]
        at = rows * WIDTH + tl.arange(0, WIDTH)[None, :]
        live, has_values = at < length, rows * WIDTH < length
        given = tl.load(grads + at, live, 0.0).to(tl.float32)
        param = tl.load(params + at, live, 0.0).to(tl.float32)
        mean_codes = tl.load(means + at, live, 128).to(tl.int32)
        codes = tl.load(squares + at, live, 0).to(tl.int32)
        mean, square = _decode(mean_codes, codes, tl.load(scales + rows, has_values, 0))
        grad = given * scale
        mean += (grad - mean) * rate1
        square = square * beta2 + grad * rate2 * grad
        root = tl.rsqrt(tl.sqrt(square * unbias_square) + eps)  # A division takes more instructions.
        param -= shrink * param + lr * unbias_mean * mean * root * root
        noise = _mix(key + at.to(tl.uint32))
        if tl.bfloat16 == TYPE:
            param = _round_randomly(param, noise >> 16)
        if tl.float16 == TYPE:
            param = _round_randomly_to_fp16(param, noise >> 20)
        if unscale is not None:
            tl.store(grads + at, (given * tl.load(unscale)).to(GRAD_TYPE), live)
        tl.store(params + at, param.to(TYPE), live)
        new_means, new_squares, new_scales = _encode(mean, square, noise)
        tl.store(means + at, new_means, live)
        tl.store(squares + at, new_squares, live)
        tl.store(scales + rows, new_scales, has_values)


@triton.jit(do_not_specialize=["count"])
def _adamw_8bit_kernel(
    table: tl.tensor,
    corrections: tl.tensor,
    scales: tl.tensor,
    unscale: tl.tensor,
    skip: tl.tensor,
    count: tl.tensor,
    lr: tl.tensor,
    shrink: tl.tensor,
    rate1: tl.tensor,
    beta2: tl.tensor,
    rate2: tl.tensor,
    eps: tl.tensor,
    block_scales: tl.tensor,
    TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    index, start, length = _find_chunk(table, count, CHUNK)
    if skip is not None:
        length = tl.where(tl.load(skip) == 0, length, 0)
    row = table + index * COLUMNS
    param, grad = tl.load(row + PARAM), tl.load(row + GRAD)
    mean, square = tl.load(row + MEAN), tl.load(row + SQUARE)
    addresses = (param, grad, mean, square, tl.load(block_scales + index))
    step = tl.load(_pointer(tl.load(row + STEP), tl.float32, False)).to(tl.uint32)
    key = _mix(_mix(step) + tl.load(row + SEED).to(tl.uint32)) + start.to(tl.uint32)
    scale = 1.0 if scales is None else tl.load(scales)
    unbias_mean, unbias_square = tl.load(corrections + 2 * index), tl.load(corrections + 2 * index + 1)
    factors = (scale, unbias_mean, unbias_square, lr, shrink, rate1, beta2, rate2, eps)
    if ((param | grad | mean | square) % 16 == 0) & (length % 16 == 0):
        _update_chunk(addresses, start, length, key, factors, unscale, TYPE, GRAD_TYPE, ROWS, True)
    else:
        _update_chunk(addresses, start, length, key, factors, unscale, TYPE, GRAD_TYPE, ROWS // 4, False)


class Table(adamw.Table):
    """Lists tensors whose moments are codes. `scales` has each one's scales."""

    def __init__(
        self, slots: Sequence[tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int]], scales: Sequence[Tensor]
    ) -> None:
        super().__init__(slots)
        self._scales = send(torch.tensor([x.data_ptr() for x in scales], device="cpu"), scales[0].device)

    def _launch(self, *arguments: Tensor | float | None) -> None:
        constants = (self.type, self.grad_type, CHUNK, ROWS)
        launch(_adamw_8bit_kernel, (self.chunks,), *arguments, self._scales, *constants)
