"""The ops that decode, a token at a time, against their definitions on whole sequences in float64."""

from dataclasses import replace

import pytest
import torch

from liger_lightning.ops import _convolution, _delta_rule, _mamba_scan
from liger_lightning.ops._attention import Scoring, Segments
from liger_lightning.ops._attention_plain import PlainAttention
from liger_lightning.ops._cache import Cache
from liger_lightning.ops._cached_attention import cached_attention
from liger_lightning.ops._cached_recurrences import cached_convolution, cached_delta_rule, cached_scan
from tests.accuracy import BACKENDS, DEVICE, DTYPES, assert_accurate
from tests.ops.compare import randn

LENGTHS, GROUP, STEPS = (70, 1), 2, 3
KEPT = [0, 1, 3]  # These replies run the last step.


def segments_of(lengths):
    bounds = torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()
    return Segments(bounds, tuple(lengths), max(lengths), None, False)


def compare(cached, whole, shapes, dtype):
    """`cached(inputs, segments)` gets the prompts and then each step. `whole(inputs)` gets one sequence."""
    cache = Cache(LENGTHS, GROUP, STEPS, torch.device(DEVICE))
    prompts = [randn(sum(LENGTHS), *shape, dtype=dtype) for shape in shapes]
    new = [randn(len(cache.rows), STEPS, *shape, dtype=dtype) for shape in shapes]
    first = cached(prompts, replace(segments_of(LENGTHS), cache=cache)).split(LENGTHS)
    ours = [[first[row // GROUP]] for row in cache.rows.tolist()]
    for step in range(STEPS):
        if step == STEPS - 1:
            cache.keep(torch.tensor(KEPT, device=DEVICE))
        cache.start_step()
        y = cached(
            [x[cache.rows, step] for x in new], replace(segments_of([1] * len(cache.rows)), cache=cache)
        )
        cache.end_step()
        for row, own in zip(cache.rows.tolist(), y, strict=True):
            ours[row].append(own[None])
    for row in KEPT:
        inputs = [
            torch.cat([x.split(LENGTHS)[row // GROUP], y[row]]) for x, y in zip(prompts, new, strict=True)
        ]
        results = torch.cat(ours[row]), whole(inputs), whole([x.double() for x in inputs])
        assert_accurate(*(x[-STEPS - 1 :] for x in results), f"reply {row}")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "size", "window", "shaped"),
    [
        (DTYPES[-1], 4, 2, 24, None, False),
        (torch.float32, 18, 1, 16, 67, True),
        (torch.float16, 2, 2, 8, 2, True),
    ],
)
def test_attention(backend, dtype, heads, key_heads, size, window, shaped, launches):
    more = (randn(heads).abs() / 8, 2.0, randn(heads)) if shaped else (None, None, None)
    scoring = Scoring(0.3, window, *more)
    compare(
        lambda qkv, rows: cached_attention(
            *qkv, rows, scoring, backend if rows.cache.has_prompts else "torch"
        ),
        lambda qkv: PlainAttention([len(qkv[0])], None, *scoring).forward(*qkv),
        [(heads, size), (key_heads, size), (key_heads, size)],
        dtype,
    )
    assert launches == ["_decoding_attention_kernel"] * STEPS if backend == "triton" else not launches


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_reply_that_has_ended_reads_no_key(backend):
    cache, x = Cache([2, 2], 1, 1, torch.device(DEVICE)), randn(4, 1, 16)
    cached_attention(x, x, x, replace(segments_of([2, 2]), cache=cache), Scoring(1.0), "torch")
    cache.start_step()
    cache.lengths[1] = 0
    x = torch.stack([x[0], x[1] * torch.nan])
    y = cached_attention(x, x, x, replace(segments_of([1, 1]), cache=cache), Scoring(1.0), backend)
    assert y[0].isfinite().all() and y[0].any() and not y[1].any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_convolution(backend):
    weight, bias = randn(6, 1, 4), randn(6)
    compare(
        lambda x, rows: cached_convolution(rows.cache, *x, weight, bias, rows.cu_seqlens, "silu", backend),
        lambda x: _convolution.definition(*x, weight, bias, segments_of([len(x[0])]).cu_seqlens, "silu"),
        [(6,)],
        torch.float32,
    )


@pytest.mark.parametrize(("backend", "dtype"), [("torch", torch.float32), ("triton", torch.float16)])
def test_delta_rule(backend, dtype):
    heads, decays = _delta_rule.DeltaHeads(1, 16, 2, 8), (randn(2) - 2, randn(2))
    compare(
        lambda x, rows: cached_delta_rule(rows.cache, (*x, *decays), heads, rows.cu_seqlens, backend),
        lambda x: _delta_rule.chunked(heads, segments_of([len(x[0])]).cu_seqlens, *x, *decays),
        [(sum(heads.widths),), (2,), (2,)],
        dtype,
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_scan(dtype):
    settings = _mamba_scan.ScanSettings(_mamba_scan.MambaHeads(4, 3, 2, 5), (0.1, 1.5))
    vectors = randn(4) - 2, randn(4), randn(4)
    compare(
        lambda x, rows: cached_scan(rows.cache, (*x, *vectors), settings, rows.cu_seqlens, "torch"),
        lambda x: _mamba_scan.definition(settings, segments_of([len(x[0])]).cu_seqlens, *x, *vectors),
        [(sum(settings.heads.widths),), (4,)],
        dtype,
    )
