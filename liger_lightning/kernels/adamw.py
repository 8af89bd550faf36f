"""These kernels run AdamW on many tensors in one launch.

A program finds its chunk in a table of addresses.
"""

import math
from array import array
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._compat.transfers import send
from .launch import ceil_div, launch, program_index

CHUNK = 16384
BLOCK = 1024
_TYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.uint8: tl.uint8,
}

# The columns of the table.
PARAM, GRAD, MEAN, SQUARE, STEP, SIZE, FIRST_CHUNK, SEED, COLUMNS = map(tl.constexpr, range(9))


@triton.jit
def _find_chunk(table: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """Returns the index of this program's tensor, and the elements of it that are this program's."""
    chunk = program_index(0)
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * COLUMNS + FIRST_CHUNK) <= chunk
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    start = (chunk - tl.load(table + low * COLUMNS + FIRST_CHUNK)) * CHUNK
    length = tl.minimum(tl.load(table + low * COLUMNS + SIZE) - start, CHUNK)
    return low, start, length.to(tl.int32)


@triton.jit
def _pointer(address: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = address.to(tl.pointer_type(TYPE))
    if ALIGNED:  # The promise that allows 16-byte loads.
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit(do_not_specialize=["count"])
def _sum_squares_kernel(
    table: tl.tensor, sums: tl.tensor, count: tl.tensor, GRAD_TYPE: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    index, start, length = _find_chunk(table, count, CHUNK)
    address = tl.load(table + index * COLUMNS + GRAD)
    if (address % 16 == 0) & (length == CHUNK):
        whole = tl.load(_pointer(address, GRAD_TYPE, True) + start + tl.arange(0, CHUNK)).to(tl.float32)
        total = tl.sum(whole * whole)
    else:
        squares = tl.zeros((CHUNK // 8,), tl.float32)
        for first in range(0, length, CHUNK // 8):
            at = first + tl.arange(0, CHUNK // 8)
            part = tl.load(_pointer(address, GRAD_TYPE, False) + start + at, at < length, 0.0).to(tl.float32)
            squares += part * part
        total = tl.sum(squares)
    tl.store(sums + program_index(0), total)


@triton.jit(do_not_specialize=["count"])
def _advance_kernel(
    table: tl.tensor,
    corrections: tl.tensor,
    skip: tl.tensor,
    count: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = program_index(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < count
    steps = _pointer(tl.load(table + index * COLUMNS + STEP, live, 0), tl.float32, False)
    step = tl.load(steps, live, 0.0) + 1
    # 1 - beta**step cancels badly in fp32.
    first = 1 - tl.exp(step.to(tl.float64) * log_beta1)
    second = 1 - tl.exp(step.to(tl.float64) * log_beta2)
    tl.store(corrections + 2 * index, (1 / first).to(tl.float32), live)
    tl.store(corrections + 2 * index + 1, (1 / second).to(tl.float32), live)
    if skip is not None:
        step -= tl.where(tl.load(skip) == 0, 0.0, 1.0)
    tl.store(steps, step, live)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """Applies MurmurHash3's 32-bit finaliser. Philox would cost more than the memory traffic."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _round_randomly(x: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """Returns a bf16 neighbour of `x`, each as likely as it is near. `noise` is 16 random bits."""
    bits = x.to(tl.uint32, bitcast=True)
    bits = tl.where(x == x, bits + noise, bits)  # The carry could turn a NaN into zero.
    return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _round_randomly_to_fp16(x: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """Does the same for fp16, whose values are evenly spaced below 2**-14. `noise` is 12 random bits."""
    exponent = tl.maximum((x.to(tl.int32, bitcast=True) >> 23) & 0xFF, 113)
    spacing = ((exponent - 10) << 23).to(tl.float32, bitcast=True)
    inverse = ((264 - exponent) << 23).to(tl.float32, bitcast=True)
    return tl.floor(x * inverse + (noise.to(tl.float32) + 0.5) * (1 / 4096)) * spacing


@triton.jit
def _update_chunk(
    addresses: tl.tuple,
    start: tl.tensor,
    length: tl.tensor,
    key: tl.tensor,
    factors: tl.tuple,
    unscale: tl.tensor,
    TYPE: tl.constexpr,
    STATE_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    scale, unbias_mean, unbias_square, lr, shrink, rate1, beta2, rate2, eps = factors
    params = _pointer(addresses[0], TYPE, ALIGNED) + start
    grads = _pointer(addresses[1], GRAD_TYPE, ALIGNED) + start
    means = _pointer(addresses[2], STATE_TYPE, ALIGNED) + start
    squares = _pointer(addresses[3], STATE_TYPE, ALIGNED) + start
    if ALIGNED:
        length = length // 8 * 8  # Changes nothing, but shows that no mask splits a load.
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        live = at < length
        given = tl.load(grads + at, live, 0.0).to(tl.float32)
        grad = given * scale
        mean = tl.load(means + at, live, 0.0).to(tl.float32)
        square = tl.load(squares + at, live, 1.0).to(tl.float32)
        param = tl.load(params + at, live, 0.0).to(tl.float32)
        mean += (grad - mean) * rate1
        square = square * beta2 + grad * rate2 * grad
        param -= shrink * param + lr * unbias_mean * mean / (tl.sqrt(square * unbias_square) + eps)
        if tl.bfloat16 == TYPE:
            noise = _mix(key + at.to(tl.uint32))
            param = _round_randomly(param, noise >> 16)
            mean = _round_randomly(mean, noise & 0xFFFF)
            square = _round_randomly(square, noise & 0xFFFF)
        if tl.float16 == TYPE:
            param = _round_randomly_to_fp16(param, _mix(key + at.to(tl.uint32)) >> 20)
        if unscale is not None:
            tl.store(grads + at, (given * tl.load(unscale)).to(GRAD_TYPE), live)
        tl.store(params + at, param.to(TYPE), live)
        tl.store(means + at, mean.to(STATE_TYPE), live)
        tl.store(squares + at, square.to(STATE_TYPE), live)


@triton.jit(do_not_specialize=["count"])
def _adamw_kernel(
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
    TYPE: tl.constexpr,
    STATE_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, start, length = _find_chunk(table, count, CHUNK)
    if skip is not None:
        length = tl.where(tl.load(skip) == 0, length, 0)
    row = table + index * COLUMNS
    addresses = (tl.load(row + PARAM), tl.load(row + GRAD), tl.load(row + MEAN), tl.load(row + SQUARE))
    step = tl.load(_pointer(tl.load(row + STEP), tl.float32, False)).to(tl.uint32)
    key = _mix(_mix(step) + tl.load(row + SEED).to(tl.uint32)) + start.to(tl.uint32)
    scale = 1.0 if scales is None else tl.load(scales)
    unbias_mean, unbias_square = tl.load(corrections + 2 * index), tl.load(corrections + 2 * index + 1)
    factors = (scale, unbias_mean, unbias_square, lr, shrink, rate1, beta2, rate2, eps)
    # Views of a flat buffer, as DDP and FSDP make, can start anywhere.
    if ((addresses[0] | addresses[1] | addresses[2] | addresses[3]) % 16 == 0) & (length % 8 == 0):
        _update_chunk(
            addresses, start, length, key, factors, unscale, TYPE, STATE_TYPE, GRAD_TYPE, BLOCK, True
        )
    else:
        _update_chunk(
            addresses, start, length, key, factors, unscale, TYPE, STATE_TYPE, GRAD_TYPE, BLOCK // 2, False
        )


class Table:
    """Lists contiguous tensors of one device and dtype: (param, grad, exp_avg, exp_avg_sq, step, seed)."""

    def __init__(self, slots: Sequence[tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int]]) -> None:
        cells: list[int] = []
        chunks = 0
        for param, grad, mean, square, step, seed in slots:
            size = param.numel()
            cells += (param.data_ptr(), grad.data_ptr(), mean.data_ptr(), square.data_ptr())
            cells += (step.data_ptr(), size, chunks, seed)
            chunks += ceil_div(size, CHUNK)
        param, grad, mean = slots[0][:3]
        self.count, self.chunks, self._on_host = len(slots), chunks, array("q", cells)
        self.type, self.state_type, self.grad_type = (_TYPES[x.dtype] for x in (param, mean, grad))
        self.point_at([slot[1] for slot in slots])

    def point_at(self, grads: list[Tensor]) -> None:
        """Takes the addresses of new gradients, for a step in which all else is as before."""
        self._on_host[GRAD.value :: COLUMNS.value] = array("q", map(Tensor.data_ptr, grads))
        self._grads = grads  # Some may be copies, which nothing else keeps alive.
        self.cells = send(torch.frombuffer(self._on_host, dtype=torch.int64).clone(), grads[0].device)

    def _squares_of_chunks(self) -> Tensor:
        sums = self.cells.new_empty(self.chunks, dtype=torch.float32)
        arguments = (self.cells, sums, self.count)
        launch(_sum_squares_kernel, (self.chunks,), *arguments, self.grad_type, CHUNK, num_warps=8)
        return sums

    def squares_of_each(self) -> list[Tensor]:
        """Returns a few numbers for each gradient, which add up to the sum of its squares."""
        firsts = self._on_host[FIRST_CHUNK.value :: COLUMNS.value]
        return list(self._squares_of_chunks().tensor_split(firsts[1:].tolist()))

    def sum_squares(self) -> Tensor:
        """Returns the sum of the squares of all gradients, in fp32."""
        return self._squares_of_chunks().sum()

    def update(
        self,
        scale: Tensor | None,
        unscale: Tensor | None,
        skip: Tensor | None,
        lr: float,
        shrink: float,
        beta1: float,
        beta2: float,
        eps: float,
    ) -> None:
        """Steps by the gradients times `scale`, and multiplies them by `unscale`, unless `skip` is set."""
        count = self.count
        corrections = self.cells.new_empty(2 * count, dtype=torch.float32)
        logs = [math.log(max(beta, 1e-30)) for beta in (beta1, beta2)]
        launch(_advance_kernel, (ceil_div(count, 128),), self.cells, corrections, skip, count, *logs, 128)
        factors = (lr, shrink, 1 - beta1, beta2, 1 - beta2, eps)
        self._launch(self.cells, corrections, scale, unscale, skip, count, *factors)
        self._grads = []

    def _launch(self, *arguments: Tensor | float | None) -> None:
        constants = (self.type, self.state_type, self.grad_type, CHUNK, BLOCK)
        launch(_adamw_kernel, (self.chunks,), *arguments, *constants)
