"""This module holds the experts' activation, and the kernels for its backward pass and the weighted sum."""

import triton
import triton.language as tl

from ..activation import value_and_slope
from ..attention_tiles import capped
from ..launch import program_index


@triton.jit
def gated(
    gate: tl.tensor,
    up: tl.tensor,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
) -> tl.tuple:
    """Returns the value, and its slopes along gate and along up."""
    if LIMIT is not None:
        gate_is_free, up_is_free = gate <= LIMIT, tl.abs(up) <= LIMIT
        # Comparisons, since `minimum` would turn a NaN into the limit.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    value, slope = value_and_slope(gate * ALPHA, KIND)
    value *= 1 / ALPHA
    along_up = value
    if GATE_CAP is not None:
        share = tl.sigmoid(gate)
        gate, gate_rise = capped(gate, GATE_CAP)
        up, up_rise = capped(up, UP_CAP)
        value, slope = gate * share, share * (gate_rise + gate * (1 - share))
        along_up = value * up_rise
    up += SHIFT
    along_gate = slope * up
    if LIMIT is not None:
        along_gate, along_up = tl.where(gate_is_free, along_gate, 0.0), tl.where(up_is_free, along_up, 0.0)
    return value * up, along_gate, along_up


@triton.jit
def _with_bias(
    row: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    values = tl.load(row + column, live, 0.0)
    if bias is not None:
        total = values.to(tl.float32) + tl.load(bias + expert * WIDTH + column, live, 0.0).to(tl.float32)
        values = total.to(values.dtype)
        tl.store(row + column, values, live)
    return values.to(tl.float32)


@triton.jit
def experts_gate_kernel(
    before: tl.tensor,
    bias: tl.tensor,
    keys: tl.tensor,
    activation: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds each row's bias in place and writes its activation, as the product kernel's epilogue does."""
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, first = program_index(0) // ACROSS, tl.program_id(0) % ACROSS * BLOCK
    column, expert = first + tl.arange(0, BLOCK), tl.minimum(tl.load(keys + row).to(tl.int64), EXPERTS - 1)
    if GATED:
        before += row * (2 * WIDTH)
        if INTERLEAVED:
            both = 2 * first + tl.arange(0, 2 * BLOCK)
            gate, up = tl.split(
                _with_bias(before, bias, expert, both, both < 2 * WIDTH, 2 * WIDTH).reshape(BLOCK, 2)
            )
        else:
            gate = _with_bias(before, bias, expert, column, column < WIDTH, 2 * WIDTH)
            up = _with_bias(before, bias, expert, column + WIDTH, column < WIDTH, 2 * WIDTH)
        value, _gate, _up = gated(gate, up, KIND, ALPHA, LIMIT, SHIFT, GATE_CAP, UP_CAP)
    else:
        value = _with_bias(before + row * WIDTH, bias, expert, column, column < WIDTH, WIDTH)
        if activation is not None:
            value, _slope = value_and_slope(value, KIND)
    if activation is not None:
        tl.store(activation + row * WIDTH + column, value, column < WIDTH)


@triton.jit(do_not_specialize=["count"])
def experts_gate_backward_kernel(
    dy: tl.tensor,
    before: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    dbefore: tl.tensor,
    dweights: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`dy` lacks the routing weights. It is replaced by the activation times those."""
    row = program_index(0) * ROWS + tl.arange(0, ROWS)
    choice = tl.load(order + row, row < count, 0)
    weight = tl.load(weights + choice, row < count, 0.0).to(tl.float32)[:, None]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        live, at = (row < count)[:, None] & (column < WIDTH), row[:, None] * WIDTH + column
        grad = tl.load(dy + at, live, 0.0).to(tl.float32)
        if not GATED:
            value, slope = value_and_slope(tl.load(before + at, live, 0.0).to(tl.float32), KIND)
            tl.store(dbefore + at, grad * weight * slope, live)
        elif INTERLEAVED:
            both = 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
            both_live, both_at = (
                (row < count)[:, None] & (both < 2 * WIDTH),
                row[:, None] * (2 * WIDTH) + both,
            )
            gate, up = tl.split(
                tl.load(before + both_at, both_live, 0.0).to(tl.float32).reshape(ROWS, BLOCK, 2)
            )
            value, along_gate, along_up = gated(gate, up, KIND, ALPHA, LIMIT, SHIFT, GATE_CAP, UP_CAP)
            slopes = tl.join(grad * weight * along_gate, grad * weight * along_up)
            tl.store(dbefore + both_at, slopes.reshape(ROWS, 2 * BLOCK), both_live)
        else:
            gate_at = row[:, None] * (2 * WIDTH) + column
            gate = tl.load(before + gate_at, live, 0.0).to(tl.float32)
            up = tl.load(before + gate_at + WIDTH, live, 0.0).to(tl.float32)
            value, along_gate, along_up = gated(gate, up, KIND, ALPHA, LIMIT, SHIFT, GATE_CAP, UP_CAP)
            tl.store(dbefore + gate_at, grad * weight * along_gate, live)
            tl.store(dbefore + gate_at + WIDTH, grad * weight * along_up, live)
        total += grad * value
        tl.store(dy + at, value * weight, live)
    tl.store(dweights + choice, tl.sum(total, 1), row < count)


@triton.jit
def experts_combine_kernel(
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each token sums its own rows in a fixed order, so there are no atomics."""
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token, column = program_index(0) // ACROSS, tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)
    total, first, last = tl.zeros((BLOCK,), tl.float32), tl.load(offsets), tl.load(offsets + EXPERTS)
    for choice in tl.static_range(CHOICES):
        place = tl.load(places + token * CHOICES + choice)
        # A choice of no expert has a row that was never written.
        live = (column < WIDTH) & (place >= first) & (place < last)
        row = tl.load(rows + place * WIDTH + column, live, 0.0).to(tl.float32)
        if weights is not None:
            row *= tl.load(weights + token * CHOICES + choice).to(tl.float32)
        total += row
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
