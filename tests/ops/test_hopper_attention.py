"""The attention kernels in Gluon, against float64. The interpreter cannot run them."""

import dataclasses
import math
import random

import pytest
import torch

from liger_lightning import kernels
from liger_lightning.ops import _attention, _backend
from tests.accuracy import DEVICE, distance
from tests.ops.test_attention import KERNELS, alibi, both_ways, check, inputs, segments_of

HOPPER_KERNELS = [f"hopper_{name}_kernel" for name in ("forward", "prepare", "backward", "finish")]
SIZES = (64, 128, 256)
REORDERED = 2**-11  # A sum in another order rounds a few values the other way.
pytestmark = pytest.mark.skipif(
    DEVICE != "cuda" or not _backend.runs_gluon(torch.device(DEVICE)), reason="needs Hopper and Triton 3.6"
)


@pytest.fixture
def at_any_length(monkeypatch):
    monkeypatch.setattr(_attention, "_HOPPER_FROM", dict.fromkeys(SIZES, 0))
    monkeypatch.setattr(_attention, "_HOPPER_LEAST_TOKENS", 0)
    monkeypatch.setattr(_attention, "_HOPPER_LEAST_KEYS", {})


@pytest.mark.parametrize(
    ("size", "heads", "kv_heads", "dtype"),
    [
        *((size, 4, 2, torch.bfloat16) for size in SIZES),
        (64, 1, 1, torch.float16),
        (128, 7, 1, torch.float16),
        (256, 3, 1, torch.float16),
    ],
)
def test_random_packings(size, heads, kv_heads, dtype, at_any_length, launches):
    for seed in range(8):
        pick, edges = random.Random(seed), [0, 1, 63, 64, 65, 127, 128, 129, 191, 192, 193, 256, 384]
        lengths = [pick.choice([*edges, pick.randrange(900)]) for _ in range(pick.choice([0, 3, 14]))]
        lengths.insert(pick.randint(0, len(lengths)), pick.randrange(2, 1500))
        check(segments_of(lengths), heads, kv_heads, size, dtype, "auto")
    assert launches == HOPPER_KERNELS * 8


@pytest.mark.parametrize("size", SIZES)
def test_segments_are_sealed_even_against_nans(size, at_any_length, launches):
    q, k, v, grad = inputs(400, 4, 2, size, torch.bfloat16)
    alone = both_ways(*(x[20:290] for x in (q, k, v, grad)), segments_of([270]), "auto", scale=0.1)
    for x in (q, k, v, grad):
        x[:20] = x[290:] = math.nan
    q = q.transpose(0, 1).contiguous().transpose(0, 1)
    k = torch.cat([k.new_zeros(1), k.flatten()])[1:].view(k.shape)  # The copy engine refuses this address.
    packed = both_ways(q, k, v, grad, segments_of([20, 270, 110]), "auto", scale=0.1)
    assert all(distance(x[20:290], y) < REORDERED for x, y in zip(packed, alone, strict=True))
    assert launches == HOPPER_KERNELS * 2


@pytest.mark.parametrize("size", SIZES)
def test_on_a_full_card_only_the_last_bits_of_dq_vary(size, launches):
    """A race between warps would show as a result that moves."""
    tensors, segments = inputs(40001, 4, 2, size, torch.bfloat16), segments_of([9000, 1, 25000, 6000])
    out, dq, dk, dv = both_ways(*tensors, segments, "auto", scale=0.1)
    for _ in range(20):
        again = both_ways(*tensors, segments, "auto", scale=0.1)
        assert (
            all(map(torch.equal, (again[0], *again[2:]), (out, dk, dv)))
            and distance(again[1], dq) < REORDERED
        )
    assert launches == HOPPER_KERNELS * 21
    theirs = both_ways(*tensors, segments, "torch", scale=0.1)
    assert all(distance(x, y) < 2**-7 for x, y in zip((out, dq, dk, dv), theirs, strict=True))


def test_the_deterministic_mode_repeats_every_bit(launches):
    tensors, segments = inputs(9000, 4, 2, 128, torch.bfloat16), segments_of([5000, 4000])
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (both_ways(*tensors, segments, "auto", scale=0.1) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second)) and launches == [HOPPER_KERNELS[0], *KERNELS[1:]] * 2


@pytest.mark.parametrize("size", [128, 256])
def test_without_memory_for_the_sums_the_other_backward_runs(size, at_any_length, launches, monkeypatch):
    monkeypatch.setattr(kernels.attention_hopper, "backward", lambda *_: torch.empty(2**42, device=DEVICE))
    check(segments_of([700, 1, 333]), 4, 2, size, torch.bfloat16, "auto")
    assert launches == [HOPPER_KERNELS[0], *KERNELS[1:]]


def test_only_long_segments_with_plain_scores_come_here():
    q, k, v, _ = inputs(9000, 4, 2, 128, torch.bfloat16)

    def comes(segments, backend="auto", **options):
        given = _attention.AttentionInputs(q, k, v, segments, _attention.Scoring(0.1, **options))
        return isinstance(_attention.backend_for(given, backend), _attention.HopperAttention)

    long = segments_of([5000, 4000])
    assert comes(long) and not comes(long, "torch") and not comes(segments_of([90] * 100))
    assert not comes(dataclasses.replace(long, replayed=True))
    for options in ({"window": 100}, {"softcap": 5.0}, {"slopes": alibi(4)}, {"sinks": alibi(4)}):
        assert not comes(long, **options)


def test_wide_heads_come_here_only_with_keys_enough_to_fill_the_card():
    for kv_heads in (1, 4):
        q, k, v, _ = inputs(4096, 4, kv_heads, 256, torch.bfloat16)
        given = _attention.AttentionInputs(q, k, v, segments_of([4096]), _attention.Scoring(0.1))
        assert isinstance(_attention.backend_for(given, "auto"), _attention.HopperAttention) == (
            kv_heads == 4
        )


@pytest.mark.xdist_group("large")
def test_more_than_2_to_the_31_elements(at_any_length, launches):
    count, length = 2**11 + 1, 256
    q = torch.randn(count * length, 32, 128, device=DEVICE, dtype=torch.bfloat16)
    k, v = q[:, :2], q[:, 2:4]
    whole = both_ways(q, k, v, q, segments_of([length] * count), "auto", scale=0.01)
    alone = both_ways(*(x[-length:] for x in (q, k, v, q)), segments_of([length]), "auto", scale=0.01)
    assert all(distance(x[-length:], y) < REORDERED for x, y in zip(whole, alone, strict=True))
    assert launches == HOPPER_KERNELS * 2
    del q, k, v, whole
    torch.cuda.empty_cache()
