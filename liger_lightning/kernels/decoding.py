"""This kernel runs attention for one new token of each reply, and stores that token's key and value.

A program owns one reply, one key head and OWN of the query heads that share it. It walks the prompt's keys,
which the programs of a whole group read together, and then the reply's own.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .attention_tiles import add_product, capped, pairs
from .launch import ceil_div, launch, power_of_two, program_index

_OWN = 16  # A matrix product takes no fewer rows.
# (STEP, stages, warps) by the bytes of a head. They are small enough for several programs to share a
# multiprocessor, so that none waits for a second wave.
_BLOCKS = {128: (64, 3, 4), 256: (32, 4, 2), 512: (32, 2, 4), 1024: (16, 2, 4)}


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
    prompt = key_head * prompt_tokens + tl.load(starts + row)
    reply = (key_head * replies + tl.load(rows + row)) * slots
    if length == 0:
        tl.store(out + at, tl.zeros((OWN, WIDTH), out.dtype.element_ty), live)
        return
    queries = tl.load(q + row * Q_ROW + at, live, 0.0)
    key = tl.load(k + row * K_ROW + key_head * SIZE + dims, dims < SIZE, 0.0)
    value = tl.load(v + row * V_ROW + key_head * SIZE + dims, dims < SIZE, 0.0)
    # No program reads this slot before the next launch.
    slot, stores = (reply + stored) * SIZE + dims, (dims < SIZE) & (part == 0)
    tl.store(reply_keys + slot, key, stores)
    tl.store(reply_values + slot, value, stores)

    # The softmax starts with the token itself, so it is never empty.
    own = tl.sum(queries.to(tl.float32) * key.to(tl.float32)[None, :], 1)
    if cap is not None:
        own, _rise = capped(own, cap)
    peak, total = own * scale2, tl.full((OWN,), 1.0, tl.float32)
    result = tl.zeros((OWN, WIDTH), tl.float32) + value.to(tl.float32)[None, :]
    if slopes is not None:
        slope = tl.load(slopes + heads, members < GROUP, 0.0) / scale
    # One loop reads both stores, so that its loads run ahead without a break.
    count = length + stored
    oldest = 0 if window is None else tl.maximum(count - window + 1, 0)
    for first in range(oldest, count, STEP):
        places = first + tl.arange(0, STEP)
        is_prompt, inside = (places < length)[:, None], (places < count)[:, None] & (dims < SIZE)[None, :]
        offsets = tl.where(is_prompt, prompt, reply - length) + places[:, None]
        keys_at = tl.where(is_prompt, prompt_keys, reply_keys) + offsets * SIZE + dims[None, :]
        dots = pairs(queries, tl.load(keys_at, inside, 0.0))
        if cap is not None:
            dots, _slope = capped(dots, cap)
        if slopes is not None:
            dots -= slope[:, None] * (count - places[None, :]).to(tl.float32)
        dots = tl.where(places[None, :] < count, dots, -float("inf"))
        higher = tl.maximum(peak, tl.max(dots, 1) * scale2)
        weights, fade = tl.exp2(dots * scale2 - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * fade + tl.sum(weights, 1)
        values_at = tl.where(is_prompt, prompt_values, reply_values) + offsets * SIZE + dims[None, :]
        result = add_product(weights, tl.load(values_at, inside, 0.0), result * fade[:, None])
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
    parts, (step, stages, warps) = ceil_div(group, _OWN), _BLOCKS[max(width * q.itemsize, 128)]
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
        num_warps=warps,
        num_stages=stages,
    )
    return out
