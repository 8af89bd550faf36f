import dataclasses
import itertools
import math
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from liger_lightning.ops import _attention
from liger_lightning.ops._attention import Scoring, Segments, attention_backward, attention_forward
from tests.accuracy import BACKENDS, DEVICE, DTYPES, HALF_DTYPES, assert_accurate

KERNELS = [
    "_attention_forward_kernel",
    "_attention_queries_backward_kernel",
    "_attention_keys_backward_kernel",
]


def segments_of(lengths, gaps=False, steady=False):
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    columns = None
    if gaps:
        columns = torch.cat([torch.randint(1, 4, (n,)).cumsum(0) for n in lengths]).to(DEVICE, torch.int32)
    return Segments(bounds, tuple(lengths), max(lengths, default=0), columns, steady)


def inputs(tokens, heads, kv_heads, size, dtype):
    """q, k and v as views of one matrix, and the output's gradient."""
    qkv = torch.randn(tokens, heads + 2 * kv_heads, size).to(DEVICE, dtype)
    return *qkv.split([heads, kv_heads, kv_heads], 1), torch.randn(tokens, heads, size).to(DEVICE, dtype)


def alibi(heads):
    return 2 ** (-8 * torch.arange(1, heads + 1, device=DEVICE) / heads)


def dense(q, k, v, grad, segments, scale, window=None, slopes=None, softcap=None, sinks=None):
    """All tokens at once under one mask: by the formula in float64, and by PyTorch's SDPA in other dtypes."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    owner = torch.tensor([i for i, n in enumerate(segments.lengths) for _ in range(n)], device=DEVICE)
    places = torch.arange(len(q), device=DEVICE) if segments.columns is None else segments.columns
    distance = places[:, None] - places
    seen = (owner[:, None] == owner) & (distance >= 0) & (distance < (window or math.inf))
    slopes = torch.zeros(q.shape[1], device=DEVICE) if slopes is None else slopes
    bias = (-slopes.double()[:, None, None] * distance).masked_fill(~seen, -math.inf).to(q.dtype)
    queries, keys, values = (
        x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v)
    )
    if sinks is not None:
        sinks = sinks.detach().to(q.dtype).requires_grad_()
        scores = torch.cat([queries @ keys.mT * scale + bias, sinks[:, None, None].expand(-1, len(q), 1)], -1)
        out = scores.softmax(-1, torch.promote_types(q.dtype, torch.float32)).to(q.dtype)[..., :-1] @ values
    elif softcap:  # SDPA has none, so this is what transformers does.
        scores = softcap * (queries @ keys.mT * scale / softcap).tanh() + bias
        out = scores.softmax(-1, torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ values
    elif q.dtype == torch.float64:
        out = (queries @ keys.mT * scale + bias).softmax(-1) @ values
    else:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            out = scaled_dot_product_attention(
                queries[None], keys[None], values[None], bias[None], scale=scale
            )[0]
    out = out.transpose(0, 1)
    return out, *torch.autograd.grad(out, (q, k, v) if sinks is None else (q, k, v, sinks), grad)


def both_ways(q, k, v, grad, segments, backend, **options):
    with torch.no_grad():
        out, saved = attention_forward(q, k, v, segments, Scoring(**options), backend)
        assert out.is_contiguous() and all(isinstance(x, torch.Tensor) for x in saved)
        return out, *attention_backward(grad, q, k, v, out, saved, segments, Scoring(**options))


def check(segments, heads, kv_heads, size, dtype, backend, **options):
    tensors = inputs(sum(segments.lengths), heads, kv_heads, size, dtype)
    before, options["scale"] = [x.clone() for x in tensors], 0.9 / math.sqrt(size)
    ours = both_ways(*tensors, segments, backend=backend, **options)
    plain = dense(*tensors, segments, **options)
    truth = dense(*(x.double() for x in tensors), segments, **options)
    for name, *results in zip(
        ["out", "dq", "dk", "dv", "dsinks"][: len(truth)], ours, plain, truth, strict=True
    ):
        assert_accurate(*results, name)
    assert all(map(torch.equal, tensors, before))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "size", "window", "gaps"),
    [
        ((140, 1, 0, 64), 2, 2, 16, None, False),
        ((9, 66), 4, 2, 80, None, True),
        ((270,), 1, 1, 24, 37, False),
        ((135, 9), 1, 1, 128, 70, True),
        ((70,), 1, 1, 256, None, False),
    ],
)
def test_alibi(backend, dtype, lengths, heads, kv_heads, size, window, gaps, launches):
    check(
        segments_of(lengths, gaps), heads, kv_heads, size, dtype, backend, window=window, slopes=alibi(heads)
    )
    assert launches == (KERNELS if backend == "triton" else [])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "window", "softcap"), [(64, None, 1.5), (256, 40, 50.0)])
def test_a_soft_cap(backend, dtype, size, window, softcap, launches):
    check(segments_of((75, 9)), 2, 1, size, dtype, backend, window=window, softcap=softcap)
    assert launches == (KERNELS if backend == "triton" else [])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("lengths", "size", "window", "gaps"),
    [
        ((128, 128), 64, None, False),
        ((100,), 80, None, False),
        ((64, 64), 32, 7, False),
        ((290, 0, 1, 33), 64, None, True),
        ((290, 33), 128, 100, False),
        ((40, 30), 16, 45, True),
        ((20, 9), 6, None, False),
        ((70, 21), 256, None, False),
        ((70, 21), 512, 30, False),
    ],
)
def test_without_alibi(backend, dtype, lengths, size, window, gaps):
    check(segments_of(lengths, gaps, len(set(lengths)) == 1), 4, 2, size, dtype, backend, window=window)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 12])
def test_sinks_and_their_gradient(backend, dtype, window, launches):
    sinks = torch.linspace(-2, 3, 8, device=DEVICE).to(dtype)
    check(segments_of((70, 1, 9)), 8, 2, 16, dtype, backend, window=window, sinks=sinks)
    assert launches == (KERNELS if backend == "triton" else [])


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 50])
def test_a_card_without_flash_attention_runs_all_segments_in_half_precision(window, monkeypatch):
    ways, choose = [], _attention.backend_for
    monkeypatch.setattr(_attention._backend, "capability", lambda device: (7, 5))
    monkeypatch.setattr(_attention._backend, "triton_multiplies", lambda device: False)
    monkeypatch.setattr(_attention, "backend_for", lambda *args: ways.append(choose(*args)) or ways[-1])
    check(segments_of((150, 1, 70)), 4, 2, 64, torch.float16, "auto", window=window)
    assert list(map(type, ways)) == [_attention.EfficientAttention]


@pytest.mark.parametrize("seed", range(6))
def test_our_kernel_on_random_packings(seed, monkeypatch, launches):
    monkeypatch.setattr(_attention, "backend_for", lambda *_: _attention.BACKENDS[2])
    pick = random.Random(seed)
    lengths = [pick.choice([0, 1, 63, 64, 65, 128, 129, pick.randrange(260)]) for _ in range(3)]
    options = {"window": pick.choice([None, 2, 64, 65]), "slopes": alibi(2) if seed % 2 else None}
    check(segments_of([*lengths, 5], seed % 3 == 0), 2, 1, 64, HALF_DTYPES[-1], "triton", **options)
    assert launches == KERNELS


@pytest.mark.parametrize(("size", "window"), [(512, None), (320, 20)])
def test_a_replay_takes_the_widest_heads_to_our_kernel(size, window, launches):
    segments = dataclasses.replace(segments_of((37, 0, 9)), replayed=True)
    check(segments, 2, 1, size, HALF_DTYPES[-1], "triton", window=window)
    assert launches == KERNELS


def test_more_segments_than_one_search_step():
    check(segments_of([2] + [0] * 130 + [3, 9]), 1, 1, 16, torch.float16, "triton", slopes=alibi(1))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("lengths", [(), (0,), (1, 1, 1)])
def test_a_lone_token_gets_its_own_value(backend, lengths):
    q, k, v, grad = inputs(sum(lengths), 2, 1, 16, torch.float16)
    for slopes in (None, alibi(2)):
        out, dq, _, dv = both_ways(
            q, k, v, grad, segments_of(lengths), scale=0.25, slopes=slopes, backend=backend
        )
        torch.testing.assert_close(out, v.expand_as(q))
        torch.testing.assert_close(dv, grad.sum(1, keepdim=True))
        torch.testing.assert_close(dq, torch.zeros_like(q))


@pytest.mark.parametrize("backend", BACKENDS)
def test_segments_are_sealed_even_against_nans(backend):
    q, k, v, grad = inputs(90, 2, 1, 16, torch.float16)
    options = {"scale": 0.25, "slopes": alibi(2), "backend": backend}
    alone = both_ways(q[20:70], k[20:70], v[20:70], grad[20:70], segments_of([50]), **options)
    for x in (q, k, v, grad):
        x[:20] = x[70:] = math.nan
    q = q.transpose(0, 1).contiguous().transpose(0, 1)
    for packed, expected in zip(
        both_ways(q, k, v, grad, segments_of([20, 50, 20]), **options), alone, strict=True
    ):
        torch.testing.assert_close(packed[20:70], expected)


def test_float64_keeps_its_precision():
    tensors, segments = inputs(300, 2, 1, 8, torch.float64), segments_of([280, 20])
    for options in ({}, {"slopes": alibi(2), "window": 30}):
        ours = both_ways(*tensors, segments, scale=0.3, backend="auto", **options)
        torch.testing.assert_close(ours, dense(*tensors, segments, 0.3, **options), atol=1e-12, rtol=0)


def test_inputs_that_disagree_are_refused():
    q, k, v, _ = inputs(5, 2, 1, 16, torch.float32)
    with pytest.raises(ValueError, match="segments of 6"):
        attention_forward(q, k, v, segments_of([6]), Scoring(1.0), "triton")
    with pytest.raises(ValueError, match="slopes must be 2"):
        attention_forward(q, k, v, segments_of([5]), Scoring(1.0, slopes=alibi(1)), "triton")
    with pytest.raises(TypeError, match="Cast"):
        attention_forward(q, k, v.half(), segments_of([5]), Scoring(1.0), "triton")


@pytest.mark.gpu
def test_each_kind_of_batch_takes_its_fast_way(monkeypatch):
    monkeypatch.setattr(_attention, "_OURS_BEATS_CUDNN_UP_TO", {})
    q, k, v, _ = inputs(256, 4, 2, 64, torch.bfloat16)

    def way(segments, **options):
        mark = attention_forward(q, k, v, segments, Scoring(0.1, **options), "auto")[1][0]
        return type(_attention.BACKENDS[len(mark)])

    steady = segments_of([128, 128], steady=True)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert way(steady, window=128) == _attention.CudnnAttention
    assert way(steady, window=127) == way(segments_of([128, 128])) == _attention.FlashAttention
    assert (
        way(steady, slopes=alibi(4))
        == way(segments_of([256], gaps=True), window=9)
        == _attention.TritonAttention
    )


@pytest.mark.gpu
def test_our_backward_is_deterministic():
    tensors, segments = inputs(3000, 8, 2, 128, torch.bfloat16), segments_of([2000, 1000])
    first, second = (
        both_ways(*tensors, segments, scale=0.1, slopes=alibi(8), backend="auto") for _ in range(2)
    )
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_more_than_2_to_the_31_elements():
    count, length = 2**11 + 1, 256
    q = torch.randn(count * length, 32, 128, device=DEVICE, dtype=torch.bfloat16)
    k, v, options = q[:, :2], q[:, 2:4], {"scale": 0.01, "slopes": alibi(32), "backend": "auto"}
    whole = both_ways(q, k, v, q, segments_of([length] * count), **options)
    alone = both_ways(*(x[-length:] for x in (q, k, v, q)), segments_of([length]), **options)
    assert all(torch.equal(x[-length:], y) for x, y in zip(whole, alone, strict=True))
    del q, k, v, whole
    torch.cuda.empty_cache()
