"""Attention with two-way spans, against float64 attention under a mask that is written out."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from liger_lightning.ops._self_attention import Heads, attend
from liger_lightning.ops._two_way_spans import TwoWaySpans
from tests.accuracy import BACKENDS, DEVICE, DTYPES, assert_accurate
from tests.ops.test_attention import segments_of


def by_a_mask(q, k, v, sinks, heads, lengths, spans):
    places = torch.arange(len(q), device=DEVICE)
    distance = places[:, None] - places
    owners = torch.repeat_interleave(torch.tensor(lengths, device=DEVICE))
    seen = (owners[:, None] == owners) & (distance >= 0)
    for start, end in spans:
        seen[start:end, start:end] = True
    seen &= distance < (heads.window or len(q))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if q.dtype != torch.float64 and heads.softcap is sinks is None:  # The model's own code would call SDPA.
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return scaled_dot_product_attention(q, k, v, seen, scale=heads.scale)[0].transpose(0, 1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * heads.scale
    scores = scores if heads.softcap is None else heads.softcap * torch.tanh(scores / heads.softcap)
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(q)], v)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("lengths", "spans", "size", "options"),
    [
        ((90, 3, 7), [(4, 72), (72, 74), (93, 100)], 16, {}),
        ((30, 2), [(0, 11), (30, 32)], 256, {"window": 6, "softcap": 1.5}),
        ((12,), [(3, 9)], 24, {"sinks": True}),
    ],
)
def test_a_span_sees_all_of_itself(backend, dtype, lengths, spans, size, options, launches):
    tokens, sees_next = sum(lengths), np.zeros(sum(lengths), bool)
    for start, end in spans:
        sees_next[start : end - 1] = True
    heads = Heads(size, 0, size**-0.5, window=options.get("window"), softcap=options.get("softcap"))
    heads = heads._replace(spans=TwoWaySpans.of(sees_next, torch.device(DEVICE)))
    shapes = [
        (tokens, 2, size),
        (tokens, 1, size),
        (tokens, 1, size),
        *([(2,)] if "sinks" in options else []),
    ]
    given, dy = (
        [torch.randn(x, device=DEVICE).to(dtype) for x in shapes],
        torch.randn(shapes[0], device=DEVICE),
    )

    def results(function, precision):
        leaves = [x.to(precision, copy=True).requires_grad_() for x in given]
        y = function(*[*leaves, None][:4])
        return y, *torch.autograd.grad(y, leaves, dy.to(dtype).to(precision))

    ours = results(lambda q, k, v, sinks: attend(q, k, v, heads, segments_of(lengths), backend, sinks), dtype)
    plain, truth = (
        results(lambda *x: by_a_mask(*x, heads, lengths, spans), x) for x in (dtype, torch.float64)
    )
    for number, found in enumerate(zip(ours, plain, truth, strict=True)):
        assert_accurate(*found, f"result {number}")
    assert launches.count("_attention_forward_kernel") == (2 if backend == "triton" else 0)
