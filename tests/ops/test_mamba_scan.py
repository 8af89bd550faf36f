import math
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from liger_lightning import kernels
from liger_lightning.ops._mamba_scan import MambaHeads, ScanSettings, scan
from tests.accuracy import BACKENDS, DEVICE, DTYPES, HALF_DTYPES, assert_accurate, distance
from tests.ops.compare import outputs_and_grads, wide
from tests.ops.test_delta_rule import boundaries, randn

RESULTS = ["output", "dx", "db", "dc", "ddt", "da_log", "ddt_bias", "dskip"]
KERNELS = {
    f"mamba_{name}_kernel" for name in ("steps", "states", "output", "heads_backward", "shared_backward")
}
SMALL = ScanSettings(MambaHeads(8 if DEVICE == "cuda" else 2, 16, 1, 16))  # The interpreter is slow.
MODELS = {
    "granite": ScanSettings(MambaHeads(64, 64, 1, 128)),
    "nemotron": ScanSettings(MambaHeads(32, 80, 2, 128), (0.001, math.inf)),
    "falcon": ScanSettings(MambaHeads(24, 128, 1, 256)),
}
# The log of the rate, and the centre and spread of dt.
DECAYS = {"usual": (0, -3, 1), "near 1": (-3, -9, 1), "near 0": (2, 1.5, 0.2), "underflows": (4, -6, 6)}


def inputs(settings, tokens, dtype, decay="usual"):
    (rate, centre, spread), heads = DECAYS[decay], settings.heads.heads
    xbc = F.silu(randn(tokens, sum(settings.heads.widths))).to(dtype)
    dt = (randn(tokens, heads, scale=spread) + centre).to(dtype)
    # The skip is small, or it would hide the state's part of the output.
    return xbc, dt, randn(heads, scale=0.2) + rate, randn(heads, scale=0.2), randn(heads, scale=0.01)


def recurrence(settings, lengths, xbc, dt, a_log, dt_bias, skip):
    """The scan a token at a time, and apart from the package."""
    heads, size, groups, state_size = settings.heads
    x, b, c = wide(xbc).split([heads * size, groups * state_size, groups * state_size], 1)
    x = x.unflatten(1, (heads, size))
    b, c = (part.unflatten(1, (groups, -1)).repeat_interleave(heads // groups, 1) for part in (b, c))
    steps = F.softplus(wide(dt) + dt_bias).clamp(*settings.limits)
    tokens = list(zip(x * steps[..., None], b, c, (-a_log.exp() * steps).exp(), strict=True))
    rows = []
    for start, end in pairwise(boundaries(lengths).tolist()):
        state = x.new_zeros(heads, size, state_size)
        for value, writes, reads, decay in tokens[start:end]:
            state = state * decay[:, None, None] + value[:, :, None] * writes[:, None]
            rows.append((state @ reads[:, :, None])[..., 0])
    return (torch.stack(rows) + skip[:, None] * x).flatten(1).to(xbc.dtype)


def results(settings, function, tensors, dtype=None):
    y, dxbc, *rest = outputs_and_grads(function, tensors, dtype)
    return [y, *dxbc.split(settings.heads.widths, 1), *rest]


def fused(settings, lengths, backend="triton"):
    return partial(scan, settings, boundaries(lengths), backend)


def check(settings, lengths, tensors, backend="triton", reference=None):
    reference, dtype = reference or partial(recurrence, settings, lengths), tensors[0].dtype
    ours, usual = (results(settings, x, tensors) for x in (fused(settings, lengths, backend), reference))
    truths = results(settings, reference, tensors, torch.float64)
    if dtype != torch.float32:
        # The weights' gradients are sums over all tokens, which cancel. One rounding of the total is no
        # measure for them, so they are held to PyTorch with its products in the same dtype.
        usual[-3:] = results(settings, torch.autocast(DEVICE, dtype)(reference), tensors)[-3:]
    for name, got, theirs, truth in zip(RESULTS, ours, usual, truths, strict=True):
        assert_accurate(got, theirs, truth, name, dtype)


@pytest.mark.parametrize("decay", DECAYS)
def test_the_definition_is_the_recurrence(decay):
    settings, lengths = ScanSettings(MambaHeads(6, 5, 3, 7), (1e-4, 5.0)), (1, 0, 130, 64, 63, 65, 0)
    tensors = inputs(settings, sum(lengths), torch.float32, decay)
    ours = results(settings, fused(settings, lengths, "torch"), tensors, torch.float64)
    truths = results(settings, partial(recurrence, settings, lengths), tensors, torch.float64)
    for name, got, truth in zip(RESULTS, ours, truths, strict=True):
        assert distance(got, truth) < 1e-12, name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_lengths_on_both_sides_of_a_chunks_edge(launches, backend, dtype):
    chunk = kernels.mamba.tiles(dtype.itemsize).size
    lengths = (0, 1, chunk - 1, 0, chunk, chunk + 1, 0)
    check(SMALL, lengths, inputs(SMALL, sum(lengths), dtype), backend)
    assert set(launches) == (KERNELS if backend == "triton" else set())


@pytest.mark.parametrize("decay", ["near 1", "near 0", "underflows"])
def test_decays_over_three_chunks(decay):
    check(SMALL, (70,), inputs(SMALL, 70, torch.float32, decay))


def test_steps_that_meet_both_limits():
    settings = SMALL._replace(limits=(0.03, 0.1))
    check(settings, (40,), inputs(settings, 40, torch.float32))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_groups_whose_sizes_fill_no_tile(dtype):
    settings = ScanSettings(MambaHeads(2, 80, 2, 72))
    check(settings, (67,), inputs(settings, 67, dtype))


def test_groups_with_more_heads_than_a_program_sums(monkeypatch):
    monkeypatch.setattr(kernels.mamba, "_MOST_HEADS", 2)
    settings = ScanSettings(MambaHeads(8, 4, 2, 8))
    check(settings, (9,), inputs(settings, 9, torch.float32))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_segment_owes_nothing_to_an_earlier_one_that_overflowed(backend):
    tensors, function = inputs(SMALL, 12, torch.float32), fused(SMALL, (5, 7), backend)
    alone = results(SMALL, function, tensors)
    tensors[0][:5] = torch.inf
    for got, expected in zip(results(SMALL, function, tensors)[:5], alone, strict=False):
        assert torch.equal(got[5:], expected[5:])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("decay", ["usual", "underflows"])
@pytest.mark.parametrize("model", MODELS)
def test_a_models_heads(launches, model, decay, dtype):
    lengths = (1, 63, 64, 0, 65, 300)
    check(MODELS[model], lengths, inputs(MODELS[model], sum(lengths), dtype, decay))
    assert set(launches) == KERNELS


@pytest.mark.gpu
def test_32k_tokens_and_the_same_bits_on_every_run():
    settings, lengths = ScanSettings(MambaHeads(16, 64, 1, 128)), (32768,)
    tensors, function = inputs(settings, 32768, torch.bfloat16, "near 1"), fused(settings, lengths)
    first = results(settings, function, tensors)
    truths = results(settings, fused(settings, lengths, "torch"), tensors, torch.float64)
    for name, got, truth in zip(RESULTS, first, truths, strict=True):
        assert distance(got, truth) < 2 * torch.finfo(torch.bfloat16).eps, name
    for _ in range(5):
        assert all(map(torch.equal, results(settings, function, tensors), first))


@pytest.mark.gpu
def test_the_last_rows_of_over_2_to_the_31_values():
    if torch.cuda.mem_get_info()[0] < 60 * 2**30:
        pytest.skip("needs 60 GiB")
    settings = MODELS["granite"]
    tensors, tokens = inputs(settings, 100, torch.bfloat16), 2**31 // settings.heads.widths[0] + 100

    def last_rows(*lengths):
        leaves = [F.pad(x, (0, 0, sum(lengths) - 100, 0)).requires_grad_() for x in tensors[:2]]
        y = fused(settings, lengths)(*leaves, *tensors[2:])
        return [x[-100:].float() for x in (y, *torch.autograd.grad(y, leaves, y))]

    for got, expected in zip(last_rows(tokens - 100, 100), last_rows(100), strict=True):
        assert distance(got, expected) < 1e-3


@pytest.mark.gpu
def test_a_graph_replays_other_boundaries():
    settings, cu_seqlens = MODELS["granite"], boundaries((100, 100, 100))
    tensors, dy = inputs(settings, 300, torch.bfloat16), randn(300, 4096, dtype=torch.bfloat16)

    def run():
        launcher = kernels.mamba.Scan(tensors, cu_seqlens, *settings)
        return [launcher.forward(), *launcher.backward(dy)]

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run()
    cu_seqlens.copy_(boundaries((1, 299, 0)))
    graph.replay()
    assert all(map(torch.equal, replayed, run()))


def test_large_gradients_with_small_steps_stay_finite_in_fp16():
    """A loss scaler makes them large."""
    settings, half = ScanSettings(MambaHeads(1, 64, 1, 128)), torch.float16
    xbc, dt = F.silu(randn(128, 320, scale=2)).to(half), torch.zeros(128, 1, device=DEVICE, dtype=half)
    weights = [torch.tensor([x], device=DEVICE) for x in (0.0, -6.9, 1.0)]
    dy, found = randn(128, 64, scale=64).to(half), []
    for backend in ("triton", "torch"):
        leaves = [x.clone().requires_grad_() for x in (dt, *weights)]
        y = scan(settings, boundaries([128]), backend, xbc, *leaves)
        found.append(torch.autograd.grad(y, leaves, dy.view_as(y)))
    assert all(distance(ours, theirs) < 1e-2 for ours, theirs in zip(*found, strict=True))
