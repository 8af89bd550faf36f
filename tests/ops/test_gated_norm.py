from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_lightning.ops._gated_norm import gated_norm
from tests.accuracy import BACKENDS, DTYPES
from tests.ops.compare import check, randn, wide


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("kind", "normed"), [("silu", True), ("sigmoid", False)])
def test_a_gate_that_lies_between_other_columns(launches, kind, normed, backend, dtype):
    def ours(x, both, weight):
        return gated_norm(x, both[..., 80:], weight, 0.01, kind, backend)

    def plain(x, both, weight):
        y = F.rms_norm(wide(x), (80,), wide(weight), 0.01) if normed else wide(x)
        return (y * getattr(F, kind)(wide(both[..., 80:]))).to(x.dtype)

    x, both = randn(50, 3, 80, dtype=dtype, scale=0.2), randn(50, 3, 160, dtype=dtype, scale=3)
    check(ours, plain, x, both, randn(80, dtype=dtype) if normed else None)
    assert launches == ["gated_norm_forward_kernel", "gated_norm_backward_kernel"] * (backend == "triton")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("kind", "heads"), [("silu_first", 1), ("silu_first", 3), ("silu", 3)])
def test_a_weight_for_each_head_and_a_gate_before_the_norm(kind, heads, backend, dtype):
    def plain(x, gate, weight):
        before, after = (F.silu(wide(gate)), 1) if kind == "silu_first" else (1, F.silu(wide(gate)))
        y = F.rms_norm(wide(x) * before, (400,), None, 0.01) * wide(weight).view(heads, 400)
        return (y * after).to(x.dtype)

    # There are more tiles than programs.
    x, gate = randn(19, heads, 400, dtype=dtype, scale=0.2), randn(19, heads, 400, dtype=dtype, scale=3)
    check(
        partial(gated_norm, eps=0.01, kind=kind, backend=backend),
        plain,
        x,
        gate,
        randn(heads * 400, dtype=dtype),
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_rows_give_a_weight_gradient_of_zero(backend):
    x, weight = randn(0, 2, 8), randn(8).requires_grad_()
    gated_norm(x, x, weight, 1e-6, "silu", backend).sum().backward()
    assert torch.equal(weight.grad, torch.zeros_like(weight))
