"""This module runs attention for decoding: one new token of each reply, against the keys that are stored.

A prompt's keys and values are stored once for all its replies, as (heads, tokens, size). Each reply has room
for its own, in (heads, replies, slots, size). Scores are shaped as in `_attention.py`.
"""

import math

import torch
from torch import Tensor

from .. import kernels
from . import _backend
from ._attention import Scoring, Segments, attention_forward
from ._cache import Cache
from ._precision import widened

_LARGEST_HEAD_BYTES = 1024  # The kernel's tiles of a larger head would not fit a small card's shared memory.


def definition(
    q: Tensor, k: Tensor, v: Tensor, stored: list[Tensor], cache: Cache, scoring: Scoring
) -> Tensor:
    """Stores k and v, and returns the output. It is 0 for a reply that has ended."""
    prompt_keys, prompt_values, reply_keys, reply_values = stored
    reply_keys[:, cache.rows, cache.step] = k.transpose(0, 1)
    reply_values[:, cache.rows, cache.step] = v.transpose(0, 1)
    # Each row's prompt is padded on the left, so a column is equally far back in every row.
    columns = torch.arange(-cache.longest, cache.slots, device=q.device)
    distance, lengths = cache.step - columns, cache.lengths[:, None]
    places = (cache.starts[:, None] + lengths + columns[: cache.longest]).clamp_min(0).flatten()
    hidden = (columns < -lengths) | (distance < 0)
    if scoring.window is not None:
        hidden |= distance >= min(scoring.window, 2**30)

    def by_row(of_prompts: Tensor, of_replies: Tensor) -> list[Tensor]:
        prompts = of_prompts.index_select(1, places).unflatten(1, (len(q), -1))
        is_whole = len(q) == of_replies.shape[1]
        return [widened(prompts), widened(of_replies if is_whole else of_replies.index_select(1, cache.rows))]

    heads = (k.shape[1], 1, -1, 1)  # Scores are (key heads, rows, query heads of each, keys).
    queries = widened(q).unflatten(1, (k.shape[1], -1)).transpose(0, 1)
    scores = torch.cat([queries @ keys.mT for keys in by_row(prompt_keys, reply_keys)], 3) * scoring.scale
    if scoring.softcap is not None:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    if scoring.slopes is not None:
        scores = scores - scoring.slopes.to(scores.dtype).view(heads) * distance
    scores = scores.masked_fill(hidden[:, None], -math.inf)
    weights = scores.softmax(3).split_with_sizes([cache.longest, cache.slots], 3)
    values = by_row(prompt_values, reply_values)
    out = weights[0] @ values[0] + weights[1] @ values[1]
    if scoring.sinks is not None:
        out = out * torch.sigmoid(scores.logsumexp(3, True) - scoring.sinks.to(out.dtype).view(heads))
    return out.transpose(0, 1).flatten(1, 2).masked_fill(lengths[..., None] == 0, 0).to(q.dtype).contiguous()


def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scoring: Scoring, backend: str
) -> Tensor:
    """Returns attention for the prompts, or for one token of each running reply. It has no gradient."""
    cache = segments.cache
    assert cache is not None
    if not cache.has_prompts:
        prompts = [x.transpose(0, 1).clone(memory_format=torch.contiguous_format) for x in (k, v)]
        replies = [x.new_zeros((x.shape[1], len(cache.rows), cache.slots, x.shape[2])) for x in (k, v)]
        cache.add(prompts + replies, by_row=False)
        return attention_forward(q, k, v, segments, scoring, backend)[0]
    fits = q.shape[2] * q.itemsize <= _LARGEST_HEAD_BYTES and scoring.scale > 0
    if _backend.use_triton(backend, q) and fits and _backend.triton_multiplies(q.device):
        rows = cache.rows, cache.starts, cache.lengths, cache.step
        return kernels.decoding.attend(q, k, v, cache.take(), rows, *scoring)
    return definition(q, k, v, cache.take(), cache, scoring)
