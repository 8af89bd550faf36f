from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F

from liger_lightning import kernels
from liger_lightning.ops import _delta_rule
from liger_lightning.ops._delta_mixer import DeltaMixer, DeltaSegments
from liger_lightning.ops._delta_rule import DeltaHeads, delta_rule
from tests.accuracy import BACKENDS, DEVICE, DTYPES, HALF_DTYPES, assert_accurate, distance
from tests.ops.compare import outputs_and_grads, wide

RESULTS = ["output", "dq", "dk", "dv", "da", "db", "da_log", "ddt_bias"]
KERNELS = {f"delta_{name}_kernel" for name in ("chunks", "scan", "scan_backward")}
KERNELS |= {"delta_queries_backward_kernel", "delta_keys_backward_kernel"}
SMALL, QWEN = DeltaHeads(1, 64, 1, 32), DeltaHeads(8, 128, 16, 128)
# The log of the rate, and the centre and spread of `a`.
DECAYS = {"usual": (-2, 0, 1), "near 1": (-3, -9, 1), "near 0": (2, 1.5, 0.2), "both": (1, -6, 6)}


def boundaries(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def randn(*shape, dtype=torch.float32, scale=1.0):
    """The same on any device: a gradient that is one number for each head has errors with long tails."""
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def inputs(heads, tokens, dtype, decay="usual"):
    rate, centre, spread = DECAYS[decay]
    gates = heads.value_heads
    # After SiLU, as in a model, keys lean one way. That makes the triangular system matter.
    qkv = F.silu(randn(tokens, sum(heads.widths))).to(dtype)
    a, b = (randn(tokens, gates, scale=spread) + centre).to(dtype), randn(tokens, gates, dtype=dtype, scale=2)
    return qkv, a, b, randn(gates, scale=0.2) + rate, randn(gates, scale=0.2)


def plain(heads, lengths, qkv, a, b, a_log, dt_bias, chunk=64):
    """The chunked rule as PyTorch models write it, with running sums, and apart from the package."""
    q, k, v = wide(qkv).split(heads.widths, 1)
    q, k = (x.unflatten(1, (-1, heads.key_size)) for x in (q, k))
    q, k = (x / (x.square().sum(-1, True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads.value_heads // heads.key_heads, 1) for x in (q, k))
    v, g = v.unflatten(1, (-1, heads.value_size)), -a_log.exp() * F.softplus(wide(a) + dt_bias)
    each = [
        x.transpose(0, 1) for x in (q / heads.key_size**0.5, k, v, g[..., None], wide(b).sigmoid()[..., None])
    ]
    rows = []
    for start, end in pairwise(boundaries([n for n in lengths if n]).tolist()):
        state = v.new_zeros(heads.value_heads, heads.key_size, heads.value_size)
        for q, k, v, g, beta in zip(*(x[:, start:end].split(chunk, 1) for x in each), strict=True):
            g = g.cumsum(1)
            decays = (g - g.mT).tril().exp().tril()
            system, errors = beta * decays * (k @ k.mT), beta * (v - g.exp() * k @ state)
            updates = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
            rows.append(g.exp() * q @ state + decays * (q @ k.mT) @ updates)
            state = g[:, -1:].exp() * state + ((g[:, -1:] - g).exp() * k).mT @ updates
    return torch.cat(rows, 1).transpose(0, 1).to(qkv.dtype)


def results(heads, function, tensors, dtype=None):
    y, dqkv, *rest = outputs_and_grads(function, tensors, dtype)
    return [y, *dqkv.split(heads.widths, 1), *rest]


def fused(heads, lengths, backend="triton"):
    return partial(delta_rule, heads=heads, cu_seqlens=boundaries(lengths), backend=backend)


def check(heads, lengths, tensors, backend="triton"):
    reference, dtype = partial(plain, heads, lengths), tensors[0].dtype
    ours, usual = (results(heads, x, tensors) for x in (fused(heads, lengths, backend), reference))
    truths = results(heads, reference, tensors, torch.float64)
    if dtype != torch.float32:
        # The last two are sums over all tokens, which cancel. One rounding of the total is no measure for
        # them, so they are held to PyTorch with its products in the same dtype, as under autocast.
        usual[-2:] = results(heads, torch.autocast(DEVICE, dtype)(reference), tensors)[-2:]
    for name, got, theirs, truth in zip(RESULTS, ours, usual, truths, strict=True):
        assert_accurate(got, theirs, truth, name, dtype)


def test_the_chunked_forms_are_the_rule_a_token_at_a_time():
    heads, lengths = DeltaHeads(2, 6, 4, 5), (1, 0, 70, 64, 3, 0)
    tensors = inputs(heads, sum(lengths), torch.float32)
    truths = results(
        heads, partial(_delta_rule.definition, heads, boundaries(lengths)), tensors, torch.float64
    )
    for function in (partial(plain, heads, lengths), fused(heads, lengths, "torch")):
        for got, truth in zip(results(heads, function, tensors, torch.float64), truths, strict=True):
            assert distance(got, truth) < 1e-12


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_lengths_on_both_sides_of_a_chunks_edge(launches, backend, dtype):
    lengths = (0, 1, 63, 0, 64, 65, 0)
    check(SMALL, lengths, inputs(SMALL, sum(lengths), dtype), backend)
    assert set(launches) == (KERNELS if backend == "triton" else set())


@pytest.mark.parametrize("decay", ["near 1", "near 0", "both"])
def test_decays_over_three_chunks(decay):
    # One head's `dt_bias` has one gradient, whose error is luck. More are too slow in the interpreter.
    heads = SMALL._replace(value_heads=8) if DEVICE == "cuda" else SMALL
    check(heads, (70,), inputs(heads, 70, torch.float32, decay))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_grouped_heads_whose_sizes_fill_no_tile(dtype):
    heads = DeltaHeads(2, 24, 4, 80)
    check(heads, (67,), inputs(heads, 67, dtype))


def test_keys_too_wide_for_the_kernels_run_in_pytorch(launches):
    heads = DeltaHeads(1, 192, 1, 8)
    check(heads, (9,), inputs(heads, 9, torch.float16))
    assert not launches


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_segment_owes_nothing_to_an_earlier_one_that_overflowed():
    tensors = inputs(SMALL, 12, torch.float32)
    alone = results(SMALL, fused(SMALL, (5, 7)), tensors)
    tensors[0][:5] = torch.inf
    for got, expected in zip(results(SMALL, fused(SMALL, (5, 7)), tensors)[:6], alone, strict=False):
        assert torch.equal(got[5:], expected[5:])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("decay", DECAYS)
def test_a_models_heads(launches, decay, dtype):
    """Triton has miscompiled such kernels for Hopper, in the gradients of k and the gates alone."""
    lengths = (1, 63, 64, 0, 65, 700, 1024)
    check(QWEN, lengths, inputs(QWEN, sum(lengths), dtype, decay))
    assert set(launches) == KERNELS


@pytest.mark.gpu
def test_32k_tokens_and_the_same_bits_on_every_run():
    heads, lengths = DeltaHeads(2, 128, 4, 128), (32768,)
    tensors = inputs(heads, 32768, torch.bfloat16, "near 1")
    check(heads, lengths, tensors)
    first = results(heads, fused(heads, lengths), tensors)
    for _ in range(5):
        again = results(heads, fused(heads, lengths), tensors)
        assert not [name for name, x, y in zip(RESULTS, again, first, strict=True) if not torch.equal(x, y)]


@pytest.mark.gpu
def test_the_last_rows_of_over_2_to_the_31_values():
    if torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("needs 48 GiB")
    mixer, tokens = DeltaMixer(QWEN, "silu", False), 2**31 // sum(QWEN.widths) + 100
    *rows, a_log, dt_bias = inputs(QWEN, 100, torch.bfloat16)
    weights = randn(sum(QWEN.widths), 1, 4), None, a_log, dt_bias

    def last_rows(*lengths):
        leaves = [F.pad(x, (0, 0, sum(lengths) - 100, 0)).requires_grad_() for x in rows]
        y = mixer.mix(DeltaSegments(boundaries(lengths)), "triton", *leaves, *weights)
        return [x[-100:].clone() for x in (y, *torch.autograd.grad(y, leaves, y))]

    assert all(map(torch.equal, last_rows(tokens - 100, 100), last_rows(100)))


@pytest.mark.gpu
def test_a_graph_replays_other_boundaries():
    tensors, cu_seqlens = inputs(QWEN, 300, torch.bfloat16), boundaries((100, 100, 100))
    dy = randn(300, QWEN.value_heads, QWEN.value_size, dtype=torch.bfloat16)

    def run():
        rule = kernels.delta_rule.DeltaRule(tensors, cu_seqlens, QWEN, _delta_rule.EPS)
        return [rule.forward(), *rule.backward(dy)]

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run()
    cu_seqlens.copy_(boundaries((1, 299, 0)))
    graph.replay()
    assert all(map(torch.equal, replayed, run()))
