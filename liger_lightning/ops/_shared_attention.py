"""This module runs attention where each rank of a group holds a share of the tokens, as in Ulysses.

An all-to-all gives each rank all tokens of some heads, and another takes the result back. What is saved stays
as the share's tokens, so a layer keeps no more than it would for a batch of that size.
"""

import math
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from ._attention import Scoring, Shares, attention_backward, attention_forward


def _swapped(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Sends `x[r]` to rank r, and returns what each rank has sent here."""
    sent = x.contiguous()
    received = sent.new_empty(sent.shape)
    dist.all_to_all_single(received, sent, group=group)
    return received


def _own_heads(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Turns (share, heads, size) into (tokens, own heads, size). Heads that do not divide are repeated."""
    ranks = group.size()
    if (repeats := ranks // math.gcd(x.shape[1], ranks)) > 1:
        x = x.repeat_interleave(repeats, 1)
    return _swapped(x.unflatten(1, (ranks, -1)).transpose(0, 1), group).flatten(0, 1)


def _own_tokens(x: Tensor, group: dist.ProcessGroup, heads: int) -> Tensor:
    """Undoes `_own_heads`, and sums over the copies of a head."""
    x = _swapped(x.unflatten(0, (group.size(), -1)), group).transpose(0, 1).flatten(1, 2).contiguous()
    return x if x.shape[1] == heads else x.unflatten(1, (heads, -1)).sum(2)


def _own_part(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return x.chunk(group.size())[group.rank()]


def _own_scoring(scoring: Scoring, group: dist.ProcessGroup) -> Scoring:
    slopes, sinks = (x if x is None else _own_part(x, group).clone() for x in (scoring.slopes, scoring.sinks))
    return scoring._replace(slopes=slopes, sinks=sinks)


def shared_forward(
    q: Tensor, k: Tensor, v: Tensor, shares: Shares, scoring: Scoring, backend: str
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Does what `attention_forward` does, for this rank's share. Every rank of the group calls it."""
    (group, whole), heads = shares, q.shape[1]
    if heads % group.size():
        raise ValueError(f"{group.size()} ranks cannot share {heads} attention heads. Use a divisor of that.")
    q, k, v = (_own_heads(x, group) for x in (q, k, v))
    y, saved = attention_forward(q, k, v, whole, _own_scoring(scoring, group), backend)
    del q, k, v
    return _own_tokens(y, group, heads), saved


def shared_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    saved: Sequence[Tensor],
    shares: Shares,
    scoring: Scoring,
) -> list[Tensor]:
    """Does what `attention_backward` does. The sinks' gradient is zero for the other ranks' heads."""
    (group, whole), counts = shares, [x.shape[1] for x in (q, k, v)]
    dy, q, k, v, y = (_own_heads(x, group) for x in (dy, q, k, v, y))
    own = attention_backward(dy, q, k, v, y, saved, whole, _own_scoring(scoring, group))
    del dy, q, k, v, y
    grads = [_own_tokens(grad, group, heads) for grad, heads in zip(own, counts, strict=False)]
    if scoring.sinks is not None:
        grads.append(own[3].new_zeros(counts[0]))
        _own_part(grads[3], group).copy_(own[3])
    return grads
