"""Casts and products: the definitions against float64, and the kernels against the definitions."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from liger_lightning import kernels
from liger_lightning.block.context import BlockContext, backends_for
from liger_lightning.block.fp8.operands import ScaledRows, transposed
from liger_lightning.block.recompute import Recompute
from liger_lightning.ops import _activation, _fp8, _norm
from liger_lightning.ops._fp8 import E4M3
from tests.accuracy import DEVICE, DTYPES, distance
from tests.block.fp8.reference import needs_fp8

pytestmark = needs_fp8
ROOT = Path(__file__).parents[3]
SHAPES = [(1, 16), (131, 80)] + [(1000, 14336)] * (DEVICE == "cuda")
WIDE = (3, 18944)  # It is read twice.
HALF = DTYPES[-1]


def spread(*shape, dtype=torch.float32):
    """Magnitudes over enough powers of two to reach the subnormals."""
    x = torch.randn(shape, device=DEVICE) * 2.0 ** torch.randint(-24, 8, shape, device=DEVICE)
    return x.to(dtype)


def bits(x):
    return x.view(torch.uint8)


def blank(*shape):
    """Filled with NaN, so that what is not written shows."""
    return torch.full(shape, 0x7F, dtype=torch.uint8, device=DEVICE).view(E4M3)


def assert_rounds(values, scale, truth):
    """Each value is the nearest, but for fp32's own error. The scale wastes under a bit of range."""
    info, exact = torch.finfo(E4M3), truth / scale.double()
    step = 2 ** exact.abs().clamp_min(info.tiny).log2().floor() * info.eps
    assert ((values.double() - exact).abs() <= step / 2 + 2e-6 * info.max).all()
    peaks = exact.abs().amax(1) if scale.ndim else exact.abs().max()
    assert (peaks > info.max / 2.001).all() and (peaks <= info.max * 1.001).all()


@pytest.mark.parametrize(("dtype", "tight"), [(torch.float32, True), (HALF, False)])
@pytest.mark.parametrize("shape", [*SHAPES, WIDE])
def test_by_row(shape, dtype, tight, launches):
    x = spread(shape[0], shape[1] + 16, dtype=dtype)[:, 16:]
    (values, scales), expected = kernels.fp8.by_row(x, tight), _fp8.by_row(x, tight)
    assert_rounds(*expected, x.double())
    assert torch.equal(bits(values), bits(expected[0])) and torch.equal(scales, expected[1])
    assert ((values.float().abs().amax(1) == 448) if tight else (scales.frexp().mantissa == 0.5)).all()
    assert launches == ["fp8_rows_kernel"]


@pytest.mark.parametrize("shape", SHAPES)
def test_transposed_with_one_scale(shape, launches):
    (rows, width), x, results = shape, spread(*shape, dtype=HALF), []
    for casts in (kernels.fp8, _fp8):
        both = blank(width, 16 + rows + -rows % 16)
        casts.transpose(x, scale := _fp8.by_row(x, True)[1].amax(), columns := both[:, 16:])
        assert_rounds(columns[:, :rows].T, scale, x.double())
        assert both[:, :16].float().isnan().all() and not columns[:, rows:].float().any()
        results.append(bits(columns))
    assert torch.equal(*results) and launches == ["fp8_transpose_kernel"]


@pytest.mark.parametrize("rows", [1, 70, 4200])
def test_an_outlier_costs_a_sum_over_tokens_nothing(rows):
    """With one scale for x, the other tokens would keep a bit or two."""
    dy, x = torch.randn(2, rows, 48, device=DEVICE)
    x[-1, 0], dy[1:2] = 1e5, 0
    dy[0] *= 1e-12
    results = []
    for backend in ("triton", "torch"):
        call = BlockContext(None, None, x.dtype, backend, backends_for(x, backend), Recompute.CHEAP)
        first, second = ScaledRows(*_fp8.by_row(dy, False)), ScaledRows(*_fp8.by_row(x, False))
        truth = (first.values.double() * first.scales).T @ (second.values.double() * second.scales)
        results.append(transposed(call, first, second, None))
        assert distance(_fp8.product(*results[-1], x.dtype)[:, 1:], truth[:, 1:]) < 3e-3
    assert all(torch.equal(ours.float(), plain.float()) for ours, plain in zip(*results, strict=True))


@pytest.mark.parametrize(("form", "has_residual"), [("llama", True), ("gemma", False), ("layer", True)])
def test_the_norm_writes_fp8(form, has_residual):
    (rows, width), norm = SHAPES[-1], _norm.Norm(form, 1e-5)
    x, residual = torch.randn(2, rows, width, device=DEVICE) + 0.5
    weight, bias = torch.randn(2, width, device=DEVICE)
    residual, bias = residual if has_residual else None, bias if norm.centered else None
    settings = norm.centered, norm.offset
    (values, scales, exact), total, rstd = kernels.fp8.norm(
        x, residual, weight, bias, norm.eps, *settings, torch.float32
    )
    assert torch.equal(total, x + residual if has_residual else x)
    truth = _norm.definition(total.double(), weight.double(), bias, norm)
    assert_rounds(values, scales, truth)
    assert distance(exact, truth) < 1e-6
    again = blank(width, rows + -rows % 128)
    kernels.fp8.transpose_normed(total, weight, bias, rstd, *settings, scales, again)
    assert_rounds(again[:, :rows].T, scales, truth)
    assert not again[:, rows:].float().any()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("form", ["llama", "layer"])
def test_the_norms_backward_pass_writes_fp8(form):
    (rows, width), norm = SHAPES[-1], _norm.Norm(form, 1e-5)
    x, dy, skip = torch.randn(3, rows, width, device=DEVICE) + 0.5
    weight, settings = torch.randn(width, device=DEVICE), (norm.centered, norm.offset)
    dy *= torch.logspace(-8, 8, rows, device=DEVICE)[:, None]
    leaf = x.double().requires_grad_()
    _norm.definition(leaf, weight.double(), None, norm).backward(dy.double())
    rstd = kernels.norm.forward(x, None, weight, None, norm.eps, *settings, x.dtype)[2]
    values, scales, _ = kernels.fp8.empty_rows(x, width, None)
    arguments = x, weight, None, rstd, *settings, True, skip, values, None, scales
    assert distance(kernels.norm.backward(dy, *arguments)[0], leaf.grad + skip) < 1e-6
    assert_rounds(values, scales, leaf.grad + skip)
    dy[1, 2], dy[2, 0] = float("nan"), float("inf")
    kernels.norm.backward(dy, *arguments)
    assert scales.isnan().nonzero()[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize(("kind", "gated"), [("silu", True), ("gelu", False)])
@pytest.mark.parametrize(("rows", "width"), [SHAPES[-1], WIDE])
def test_the_activation_writes_fp8_in_both_passes(rows, width, kind, gated):
    wide, dy = (torch.randn(rows, n, device=DEVICE, dtype=HALF) for n in (width * (1 + gated), width))
    leaf = wide.double().requires_grad_()
    inputs, leaves = (x.chunk(2, 1) if gated else (x, None) for x in (wide, leaf))
    truth = _activation.definition(*leaves, kind)
    truth.backward(dy.double())
    values, scales, exact = kernels.fp8.activate(*inputs, kind, torch.float32)
    assert_rounds(values, scales, truth)
    assert distance(exact, truth) < 1e-6
    grads, again = kernels.fp8.activate_backward(dy, *inputs, kind, True)
    assert_rounds(*grads, leaf.grad)
    assert_rounds(*again, truth)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 37])
def test_products(rows, dtype):
    """On a GPU, this is also the test of torch's private product."""
    a, scales = _fp8.by_row(torch.randn(rows, 256, device=DEVICE) * 10, True)
    b, bias = torch.randn(48, 256, device=DEVICE), torch.randn(48, device=DEVICE, dtype=dtype) * 100
    b, b_scales = _fp8.by_row(b * torch.logspace(-2, 0, 48, device=DEVICE)[:, None], True)
    truth, scale = a.double() @ b.double().T, b_scales.amax()
    # The tensor cores sum FP8 products with 14 bits.
    allowed = max(torch.finfo(dtype).eps, 1e-3 if DEVICE == "cuda" else 1e-6)
    for own in (b_scales, scale):
        y = _fp8.product_by_row(a, scales, b, own, bias, dtype)
        assert y.dtype == dtype and distance(y, truth * scales * own.view(1, -1) + bias) < allowed
    assert distance(_fp8.product(a, b, scale, dtype), truth * scale) < allowed


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 3e38, 0.0])
@pytest.mark.parametrize("on_kernels", [True, False])
def test_only_what_is_not_finite_spoils_a_product(value, on_kernels):
    casts, x = kernels.fp8 if on_kernels else _fp8, torch.zeros(32, 32, device=DEVICE)
    x[3, 5] = value
    b, scale = torch.eye(32, device=DEVICE).to(E4M3), torch.ones((), device=DEVICE)
    casts.transpose(x.T, whole := casts.by_row(x, True)[1].amax(), a := blank(32, 32))
    by_row = _fp8.product_by_row(*casts.by_row(x, True), b, scale, None, torch.bfloat16)
    for y in (by_row, _fp8.product(a, b, whole, torch.bfloat16)):
        assert distance(y, x) < 0.125 if x.isfinite().all() else y[3].isnan().all()
    assert not by_row[4:].any()
    scales = casts.by_row(x, True)[1]
    assert casts.balance(scales, torch.ones_like(scales), True)[2].isfinite() == x.isfinite().all()


def test_the_hash_sees_any_change():
    def checksum(*parts):
        return kernels.fp8.checksum(parts).item()

    x, y = torch.randn(2, 48, 80, device=DEVICE)
    last_bit, two_signs = x.clone(), x.clone()
    last_bit.view(torch.int32)[47, 79] ^= 1
    two_signs[0, :2] *= -1
    others = [last_bit, two_signs, -x, x * 2, x.flip(0), x.flip(1)]
    assert checksum(x, y) == checksum(x.clone(), y)
    assert len({checksum(x, y), checksum(y, x), *(checksum(other, y) for other in others)}) == 8


@pytest.mark.gpu
def test_offsets_pass_31_bits():
    rows, width, casts = 2**17 + 128, 2**14, kernels.fp8
    x = torch.zeros(rows, width, device=DEVICE, dtype=torch.bfloat16)
    x[-128:].normal_()
    values, scales = casts.by_row(x, True)
    assert_rounds(values[-128:], scales[-128:], x[-128:].double())
    casts.transpose(x, scale := scales.amax(), columns := values.view(width, rows))
    assert_rounds(columns[:, -128:].T, scale, x[-128:].double())


def test_every_kernel_builds():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.fp8.compile_ahead", "90"]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    source = "".join(path.read_text() for path in (ROOT / "liger_lightning/kernels/fp8").glob("*.py"))
    launched = set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE))
    assert {line.split()[0] for line in run.stdout.splitlines()} == launched | {"norm_backward_kernel"}
