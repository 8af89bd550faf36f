"""This kernel runs attention for one new token of each reply, and stores that token's key and value.

A program owns one reply, one key head and OWN of the query heads that share it. It walks the prompt's keys,
which the programs of a whole group read together, and then the reply's own.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .attention_tiles import add_product, capped, pairs, tile
from .launch import ceil_div, launch, power_of_two, program_index

_OWN = 16  # A matrix product takes no fewer rows.
# (STEP, stages) by the bytes of a head. These fit the 99 KiB of shared memory that small cards have.
_BLOCKS = {128: (64, 3), 256: (64, 3), 512: (32, 2), 1024: (16, 2)}


@triton.jit
def _walk(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    furthest: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    result: tl.tensor,
    slope: tl.tensor,
    window: tl.tensor,
    scale2: tl.tensor,
    cap: tl.tensor,
    HAS_SLOPES: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """Adds `count` keys to a running softmax. The first of them is `furthest` tokens back."""
    oldest = 0 if window is None else tl.maximum(furthest - window + 1, 0)
    for first in range(oldest, count, STEP):
        keys_at, live = tile(keys, first, count, SIZE, STEP, SIZE, WIDTH, True)
        dots, places = pairs(queries, tl.load(keys_at, live, 0.0)), first + tl.arange(0, STEP)[None, :]
        if cap is not None:
            dots, _rise = capped(dots, cap)
        if HAS_SLOPES:
            dots -= slope[:, None] * (furthest - places).to(tl.float32)
        dots = tl.where(places < count, dots, -float("inf"))
        higher = tl.maximum(peak, tl.max(dots, 1) * scale2)
        weights, fade = tl.exp2(dots * scale2 - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * fade + tl.sum(weights, 1)
        values_at, _ = tile(values, first, count, SIZE, STEP, SIZE, WIDTH, True)
        result = add_product(weights, tl.load(values_at, live, 0.0), result * fade[:, None])
    return peak, total, result


@triton.jit(do_not_specialize=["prompt_tokens", "replies", "slots", "window"])
def _decoding_attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    prompt_keys: tl.tensor,
    prompt_values: tl.tensor,
    reply_keys: tl.tensor,
    reply_values: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    step: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    prompt_tokens: tl.tensor,
    replies: tl.tensor,
    slots: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    scale2: tl.tensor,
    cap: tl.tensor,
    Q_ROW: tl.constexpr,
    K_ROW: tl.constexpr,
    V_ROW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    program = program_index(0)
    part, key_head, row = program % PARTS, program // PARTS % KEY_HEADS, program // (PARTS * KEY_HEADS)
    members, dims = part * OWN + tl.arange(0, OWN), tl.arange(0, WIDTH)
    heads = key_head * GROUP + members
    at, live = heads[:, None] * SIZE + dims[None, :], (members < GROUP)[:, None] & (dims < SIZE)[None, :]
    out += row * (KEY_HEADS * GROUP * SIZE)
    length, stored = tl.load(lengths + row).to(tl.int32), tl.load(step).to(tl.int32)
    if length == 0:
        tl.store(out + at, tl.zeros((OWN, WIDTH), out.dtype.element_ty), live)
        return
    queries = tl.load(q + row * Q_ROW + at, live, 0.0)
    key = tl.load(k + row * K_ROW + key_head * SIZE + dims, dims < SIZE, 0.0)
    value = tl.load(v + row * V_ROW + key_head * SIZE + dims, dims < SIZE, 0.0)
    prompt = (key_head * prompt_tokens + tl.load(starts + row)) * SIZE
    reply = (key_head * replies + tl.load(rows + row)) * slots * SIZE
    # No program reads this slot before the next launch.
    slot, stores = reply + stored.to(tl.int64) * SIZE + dims, (dims < SIZE) & (part == 0)
    tl.store(reply_keys + slot, key, stores)
    tl.store(reply_values + slot, value, stores)

    # The softmax starts with the token itself, so it is never empty.
    own = tl.sum(queries.to(tl.float32) * key.to(tl.float32)[None, :], 1)
    if cap is not None:
        own, _rise = capped(own, cap)
    peak, total = own * scale2, tl.full((OWN,), 1.0, tl.float32)
    result = tl.zeros((OWN, WIDTH), tl.float32) + value.to(tl.float32)[None, :]
    slope = tl.zeros((OWN,), tl.float32)
    if slopes is not None:
        slope = tl.load(slopes + heads, members < GROUP, 0.0) / scale
    for OF_THE_REPLY in tl.static_range(2):
        peak, total, result = _walk(
            queries,
            reply_keys + reply if OF_THE_REPLY else prompt_keys + prompt,
            reply_values + reply if OF_THE_REPLY else prompt_values + prompt,
            stored if OF_THE_REPLY else length,
            stored if OF_THE_REPLY else length + stored,
            peak,
            total,
            result,
            slope,
            window,
            scale2,
            cap,
            slopes is not None,
            SIZE,
            WIDTH,
            STEP,
        )
    if sinks is not None:
        sink = tl.load(sinks + heads, members < GROUP, 0.0).to(tl.float32)
        total += tl.exp2(sink * 1.4426950408889634 - peak)
    tl.store(out + at, (result / total[:, None]).to(out.dtype.element_ty), live)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    stored: list[Tensor],
    rows: tuple[Tensor, Tensor, Tensor, Tensor],
    scale: float,
    window: int | None,
    slopes: Tensor | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`stored` and `rows` are as `ops/_cached_attention.py` has them. q is (replies, heads, size)."""
    (count, heads, size), key_heads = q.shape, k.shape[1]
    inputs = [x if x.stride()[1:] == (size, 1) else x.contiguous() for x in (q, k, v)]
    group, width = heads // key_heads, max(power_of_two(size), 16)
    parts, (step, stages) = ceil_div(group, _OWN), _BLOCKS[max(width * q.itemsize, 128)]
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    launch(
        _decoding_attention_kernel,
        (count * key_heads * parts,),
        *(*inputs, out, *stored, *rows),
        *(None if x is None else x.contiguous() for x in (slopes, sinks)),
        *(stored[0].shape[1], *stored[2].shape[1:3], None if window is None else min(window, 2**30)),
        *(float(scale), scale * math.log2(math.e), None if softcap is None else softcap / scale),
        *(x.stride(0) for x in inputs),
        *(key_heads, group, parts, size, width, _OWN, step),
        num_warps=4,
        num_stages=stages,
    )
    return out
