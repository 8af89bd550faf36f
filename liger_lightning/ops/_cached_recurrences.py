"""This module runs the short convolution, the gated delta rule and Mamba-2's scan for decoding.

Each gets the prompts first, and stores a state for each reply. Then it gets one token of each reply. None has
a gradient.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._cache import Cache
from ._convolution import convolve, segment_of_each
from ._delta_rule import EPS, DeltaHeads, delta_rule, unpacked
from ._mamba_scan import ScanSettings, scan
from ._precision import widened, without_autocast
from ._rows import place_rows

_SHUT = -1e4  # As `a` it leaves the state undecayed, and as `b` unwritten. Half precision holds it.


def cached_convolution(
    cache: Cache,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor,
    kind: str | None,
    backend: str,
) -> Tensor:
    """Returns what `convolve` would. The state is each reply's latest inputs."""
    taps = weight.shape[2]
    if not cache.has_prompts:
        back = cache.lengths[:, None] + torch.arange(1 - taps, 0, device=x.device)
        latest = x[cache.starts[:, None] + back.clamp_min(0)].masked_fill(back[..., None] < 0, 0)
        cache.add([latest], by_row=True)
        return convolve(x, weight, bias, cu_seqlens, kind, backend)
    (latest,) = cache.take()
    windows = torch.cat([latest, x[:, None]], 1)
    latest.copy_(windows[:, 1:])
    y = convolve(windows.flatten(0, 1), weight, bias, cu_seqlens * taps, kind, backend)
    return y[taps - 1 :: taps].contiguous()


def cached_delta_rule(
    cache: Cache, inputs: tuple[Tensor, ...], heads: DeltaHeads, cu_seqlens: Tensor, backend: str
) -> Tensor:
    """Returns what `delta_rule` would. `inputs` are qkv, a, b, `a_log` and `dt_bias`."""
    if not cache.has_prompts:
        y, states = _with_final_states(inputs, heads, cu_seqlens, backend)
        cache.add([states.repeat_interleave(cache.group, 0)], by_row=True)
        return y
    (state,) = cache.take()
    with without_autocast(state):
        q, k, v, step, beta = unpacked(heads, *inputs)
        # The state is large, so one pass over it serves both the key and the query.
        known, answer = (torch.stack([k, q], 2) @ state * step.exp()[..., None]).unbind(2)
        update = beta * (v - known)
        state.mul_(step.exp()[..., None]).addcmul_(k[..., None], update[:, :, None])
        return (answer + (q * k).sum(2, keepdim=True) * update).to(inputs[0].dtype)


def _with_final_states(
    inputs: tuple[Tensor, ...], heads: DeltaHeads, cu_seqlens: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """Returns the rule's output, and each segment's last state as (heads, key size, value size).

    The rule gives no state out. So each segment gets more tokens, which change nothing, and whose queries
    each read one row of the state.
    """
    qkv, a, b, a_log, dt_bias = inputs
    size, tokens, count, device = heads.key_size, len(qkv), len(cu_seqlens) - 1, qkv.device
    places = torch.arange(tokens, device=device) + size * segment_of_each(cu_seqlens, tokens)
    bounds = cu_seqlens + size * torch.arange(count + 1, dtype=cu_seqlens.dtype, device=device)
    readers = bounds[1:, None] + torch.arange(-size, 0, device=device)
    qkv, a, b = (place_rows(x, places, tokens + count * size) for x in (qkv, a, b))
    queries = torch.eye(size, dtype=qkv.dtype, device=device).repeat(1, heads.key_heads)
    qkv[readers, : heads.widths[0]] = queries
    a, b = (x.index_fill_(0, readers.flatten(), _SHUT) for x in (a, b))
    y = delta_rule(qkv, a, b, a_log, dt_bias, heads, bounds, backend)
    return y[places], widened(y[readers]).transpose(1, 2).contiguous() * (size * (1 + EPS)) ** 0.5


def cached_scan(
    cache: Cache, inputs: tuple[Tensor, ...], settings: ScanSettings, cu_seqlens: Tensor, backend: str
) -> Tensor:
    """Returns what `scan` would. `inputs` are xbc, dt, `a_log`, `dt_bias` and `skip`.

    A state is (groups, the channels of a group's heads, state size).
    """
    (xbc, dt, a_log, dt_bias, skip), heads = inputs, settings.heads
    x, b, c = widened(xbc).split_with_sizes(heads.widths, 1)
    x = x.unflatten(1, (heads.heads, heads.size))
    b, c = (part.unflatten(1, (heads.groups, -1)) for part in (b, c))
    steps = F.softplus(dt.to(x.dtype) + dt_bias.to(x.dtype)).clamp(*settings.limits)[..., None]
    logs, values = -a_log.to(x.dtype).exp()[:, None] * steps, x * steps
    with without_autocast(x):
        if not cache.has_prompts:
            # Each prompt's tokens are taken last first, so a running sum gives the decay since each one.
            lengths, back = cache.lengths[:: cache.group, None], torch.arange(cache.longest, device=x.device)
            places = (cu_seqlens[1:, None] - 1 - back).clamp_min(0)
            fades = F.pad(logs[places[:, :-1]].cumsum(1), (0, 0, 0, 0, 1, 0)).exp()
            written = values[places].mul_(fades).masked_fill_((back >= lengths)[..., None, None], 0)
            states = torch.einsum("ptgc,ptgs->pgcs", written.view(*places.shape, heads.groups, -1), b[places])
            cache.add([states.repeat_interleave(cache.group, 0).contiguous()], by_row=True)
            return scan(settings, cu_seqlens, backend, *inputs)
        (state,), shape = cache.take(), (len(x), heads.groups, -1, 1)
        state.mul_(logs.exp().expand_as(x).reshape(shape)).addcmul_(values.reshape(shape), b[:, :, None])
        y = (state @ c[..., None]).reshape(x.shape) + skip.to(x.dtype)[:, None] * x
        return y.flatten(1).to(xbc.dtype)
