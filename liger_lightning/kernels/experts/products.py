"""These are grouped matrix products.

Rows are sorted by expert: e has those from offsets[e] to offsets[e + 1].

Where `tokens` is given, an operand still has a row for each token, and is gathered as it is loaded.
"""

import triton
import triton.language as tl

from ..activation import value_and_slope
from ..attention_tiles import find_block
from ..launch import program_index
from .gate import gated


@triton.jit
def _inside(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns a mask that folds away where whole blocks fill the size."""
    if SIZE % BLOCK == 0:
        return tl.full(index.shape, True, tl.int1)
    else:
        return index < SIZE


@triton.jit
def _accumulate(
    total: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    columns_live: tl.tensor,
    STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """`rows` and `columns` point at the first of DEPTH values each. A column's lie STRIDE apart."""
    depth = tl.arange(0, STEP)
    left, right = rows[:, None] + depth[None, :], columns[None, :] + depth[:, None] * STRIDE
    for start in range(0, DEPTH, STEP):
        live = _inside(start + depth, DEPTH, STEP)
        a = tl.load(left, live[None, :], 0.0)
        b = tl.load(right, live[:, None] & columns_live[None, :], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        left += STEP
        right += STEP * STRIDE
    return total


@triton.jit
def experts_product_kernel(
    x: tl.tensor,
    tokens: tl.tensor,
    offsets: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    inner: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    activation: tl.tensor,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    WEIGHT_EXPERT: tl.constexpr,
    WEIGHT_OUTPUT: tl.constexpr,
    WEIGHT_INPUT: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Computes `out = x @ weight.T + inner @ b.T + bias`, and its activation if that is asked for."""
    HALF: tl.constexpr = COLUMNS // 2
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    expert, start, length, first = find_block(
        offsets, tl.cast(EXPERTS, tl.int32), program_index(0) // ACROSS, ROWS
    )
    if (first >= length) | (expert < 0):
        return
    across, expert = tl.program_id(0) % ACROSS, expert.to(tl.int64)
    rows_live = first + tl.arange(0, ROWS) < length
    # Rows past the end repeat the last, so that the loop's loads need no mask.
    row = start + tl.minimum(first + tl.arange(0, ROWS), length - 1)
    lane = tl.arange(0, COLUMNS)
    if GATED and not INTERLEAVED:  # A tile holds the gate and the up columns of the same activations.
        column = across * HALF + lane % HALF
        live = _inside(column, OUTPUTS // 2, HALF)
        column += lane // HALF * (OUTPUTS // 2)
    else:
        column = across * COLUMNS + lane
        live = _inside(column, OUTPUTS, COLUMNS)
    source = row if tokens is None else tl.load(tokens + row).to(tl.int64)
    columns = weight + expert * WEIGHT_EXPERT + column * WEIGHT_OUTPUT
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = _accumulate(total, x + source * INPUTS, columns, live, WEIGHT_INPUT, INPUTS, STEP)
    if inner is not None:
        total = _accumulate(
            total, inner + row * RANK, b + (expert * OUTPUTS + column) * RANK, live, 1, RANK, 16
        )
    if bias is not None:
        total += tl.load(bias + expert * OUTPUTS + column, live, 0.0).to(tl.float32)[None, :]
    rounded = total.to(out.dtype.element_ty)
    tl.store(out + row[:, None] * OUTPUTS + column[None, :], rounded, rows_live[:, None] & live[None, :])
    if activation is not None:
        if GATED:
            if INTERLEAVED:
                gate, up = tl.split(rounded.reshape(ROWS, HALF, 2))
            else:
                gate, up = tl.split(rounded.reshape(ROWS, 2, HALF).permute(0, 2, 1))
            value, _gate, _up = gated(
                gate.to(tl.float32), up.to(tl.float32), KIND, ALPHA, LIMIT, SHIFT, GATE_CAP, UP_CAP
            )
            own = across * HALF + tl.arange(0, HALF)
            own_live = rows_live[:, None] & _inside(own, OUTPUTS // 2, HALF)[None, :]
            tl.store(activation + row[:, None] * (OUTPUTS // 2) + own[None, :], value, own_live)
        else:
            value, _slope = value_and_slope(rounded.to(tl.float32), KIND)
            tl.store(
                activation + row[:, None] * OUTPUTS + column[None, :],
                value,
                rows_live[:, None] & live[None, :],
            )


@triton.jit
def experts_outer_kernel(
    left: tl.tensor,
    left_tokens: tl.tensor,
    right: tl.tensor,
    right_tokens: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_EXPERT: tl.constexpr,
    OUT_ROW: tl.constexpr,
    OUT_COLUMN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Computes `out[e] = left.T @ right` over expert e's rows, and zero where it has none."""
    DOWN: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    expert = program_index(0) // (DOWN * ACROSS)
    down = tl.program_id(0) // ACROSS % DOWN * ROWS + tl.arange(0, ROWS)
    across = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    down_live, across_live = _inside(down, HEIGHT, ROWS), _inside(across, WIDTH, COLUMNS)
    end = tl.load(offsets + expert + 1)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(tl.load(offsets + expert), end, STEP):
        row = start + tl.arange(0, STEP)
        live = row < end
        left_row = (row if left_tokens is None else tl.load(left_tokens + row, live, 0)).to(tl.int64)
        right_row = (row if right_tokens is None else tl.load(right_tokens + row, live, 0)).to(tl.int64)
        a = tl.load(
            left + left_row[:, None] * HEIGHT + down[None, :], live[:, None] & down_live[None, :], 0.0
        )
        b = tl.load(
            right + right_row[:, None] * WIDTH + across[None, :], live[:, None] & across_live[None, :], 0.0
        )
        total = tl.dot(tl.trans(a), b, total, input_precision="ieee")
    at = out + expert * OUT_EXPERT + down[:, None] * OUT_ROW + across[None, :] * OUT_COLUMN
    tl.store(at, total, down_live[:, None] & across_live[None, :])
