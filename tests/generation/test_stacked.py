"""Stacked projections, and the heads' norms inside RoPE, against their formulas in float64."""

import pytest
import torch
import torch.nn.functional as F

from liger_lightning.block.context import BlockContext, backends_for
from liger_lightning.block.linear import Dense
from liger_lightning.block.lora import Lora
from liger_lightning.block.recompute import Recompute
from liger_lightning.generation import stacked
from liger_lightning.kernels.stacked import normed_rope
from liger_lightning.ops import _norm, _rope
from tests.accuracy import BACKENDS, DEVICE, DTYPES, assert_accurate
from tests.ops.compare import randn


def context_of(x, backend="torch"):
    return BlockContext(None, None, x.dtype, backend, backends_for(x, backend), Recompute.FULL)


@pytest.fixture
def wide_sums(monkeypatch):
    """Where torch has no product that is wider than its operands, this stands for one."""
    if not stacked.widens(randn(1, dtype=torch.float16), torch.float32):
        monkeypatch.setattr(stacked, "widens", lambda *_: True)
        monkeypatch.setattr(stacked, "product", lambda a, b, dtype: a.to(dtype) @ b.to(dtype))


@pytest.mark.usefixtures("wide_sums")
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_update_below_the_rounding_counts_on_average(backend):
    x, weight = randn(512, 16, dtype=torch.float16), randn(16, 16, dtype=torch.float16)
    context, share = context_of(x, backend), 2**-13
    before, after = (
        stacked.Stacked.of([Lora(Dense(weight, None), weight, torch.eye(16, device=DEVICE), scale)], context)
        .forward(context, x)[0][0]
        .double()
        for scale in (0.0, share)
    )
    assert (after.norm() / before.norm() - 1).item() == pytest.approx(share, rel=0.2)


@pytest.mark.usefixtures("wide_sums")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ranks", [(3, 0, 70), (16,), (0, 0)])
def test_projections(backend, dtype, ranks, launches):
    """The adapters are in fp32, and rank 0 stands for none."""
    x, parts, layers = randn(67, 24, dtype=dtype), [], []
    for width, rank in zip((72, 8, 20), ranks, strict=False):
        base = Dense(randn(width, 24, dtype=dtype), randn(width, dtype=dtype))
        a, b = randn(rank, 24), randn(width, rank)
        parts.append(Lora(base, a, b, 0.3) if rank else base)
        layers.append((x, base.weight, base.bias, a, b))

    def formula(x, weight, bias, a, b):
        return F.linear(x, weight, bias) + 0.3 * F.linear(F.linear(x, a), b)

    context = context_of(x, backend)
    outputs, _ = stacked.Stacked.of(parts, context).forward(context, x)
    for ours, layer in zip(outputs, layers, strict=True):
        assert_accurate(ours, *(formula(*(x.to(own) for x in layer)) for own in (dtype, torch.float64)))
    assert launches == (["_add_adapters_kernel"] if backend == "triton" and any(ranks) else [])


def test_what_is_not_stacked(monkeypatch):
    weight = randn(8, 8)
    base, context = Dense(weight, None), context_of(weight)
    adapted = Lora(base, weight, weight, 1.0)
    for parts in (
        [base],
        [base, Dense(weight, weight[0])],
        [adapted, Lora(base, weight, weight, 2.0)],
        [Lora(base, weight, weight, 1.0, dropout=0.5)],
        [base, Lora(adapted, weight, weight, 1.0)],
    ):
        assert stacked.Stacked.of(parts, context) is None
    monkeypatch.setattr(stacked, "widens", lambda *_: False)
    assert stacked.Stacked.of([adapted], context_of(weight.half())) is None
    monkeypatch.setattr(stacked, "_MOST_BYTES", 2 * weight.nbytes)
    assert stacked.Stacked.of([base] * 2, context) and not stacked.Stacked.of([base] * 3, context)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("form", "size", "rotary", "interleaved"),
    [("llama", 128, 128, False), ("gemma", 24, 12, False), ("olmo", 24, 20, True)],
)
def test_norms_in_rope(dtype, form, size, rotary, interleaved):
    norm, wide = _norm.Norm(form, 0.1), randn(5, 9, size, dtype=dtype)
    weights, tables = [randn(size, dtype=dtype) for _ in "qk"], randn(2, 1, 7, rotary, dtype=dtype)
    places = torch.tensor([6, 0, 9, 3, 3], device=DEVICE) if interleaved else None
    inputs = wide[:, :6:2], wide[:, 6:8]

    def formula(x, weight, dtype):
        cos, sin = (x[:, None] for x in _rope.RopeTables(*tables.to(dtype), places, interleaved).per_token(5))
        normed = _norm.definition(x.to(dtype), weight.to(dtype), None, norm)
        return _rope.definition(normed, cos, sin, interleaved)

    results = normed_rope(*inputs, weights, norm.eps, norm.offset, *tables, places, interleaved)
    for ours, x, weight in zip(results, inputs, weights, strict=True):
        assert_accurate(ours, formula(x, weight, dtype), formula(x, weight, torch.float64))
