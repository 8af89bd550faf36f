import pytest
import torch
import torch.nn.functional as F

from liger_lightning import ops
from tests.accuracy import BACKENDS, DEVICE, DTYPES, HALF_DTYPES
from tests.ops.compare import check, randn, wide

SHAPES = [(0, 80), (3, 1), (2, 5, 80), (37, 896), (3, 18432), (2, 9, 8, 16)]


def plain_rms(x, weight, form="llama"):
    unit = wide(x) / (wide(x).square().mean(-1, keepdim=True) + 1e-5).sqrt()
    if form == "llama":
        return weight * unit.to(x.dtype)
    return (unit * (wide(weight) + (form == "gemma"))).to(x.dtype)


def plain_layer(x, weight, bias=None):
    return F.layer_norm(x, weight.shape, weight, bias, 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rms_norm_shapes(shape, dtype, launches):
    # At width 1 the gradient is what eps leaves over, so keep x small enough for eps to matter.
    x, weight = randn(*shape, dtype=dtype, scale=3e-3 if shape[-1] == 1 else 1), randn(shape[-1], dtype=dtype)
    check(lambda x, w: ops.rms_norm(x, w, 1e-5, backend="triton"), plain_rms, x, weight)
    assert "norm_backward_kernel" in launches


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", ["llama", "gemma", "olmo"])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("wide_weight", [False, True])
def test_rms_norm_forms(form, dtype, wide_weight, backend):
    x, weight = randn(9, 80, dtype=dtype), randn(80, dtype=torch.float32 if wide_weight else dtype)
    check(
        lambda x, w: ops.rms_norm(x, w, 1e-5, form=form, backend=backend),
        lambda x, w: plain_rms(x, w, form),
        *(x, weight),
        autocast=dtype if wide_weight else None,
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "residual_dtype"), [(d, d) for d in DTYPES] + [(torch.float16, torch.float32)]
)
def test_rms_norm_adds_the_residual(dtype, residual_dtype, backend):
    check(
        lambda x, r, w: ops.rms_norm(x, w, 1e-5, residual=r, backend=backend),
        lambda x, r, w: (plain_rms(x + r, w), x + r),
        *(
            randn(2, 7, 96, dtype=dtype),
            randn(2, 7, 96, dtype=residual_dtype),
            randn(96, dtype=residual_dtype),
        ),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape[-1] > 1], ids=str)
def test_layer_norm_shapes(shape, with_bias, dtype, launches):
    x, weight = randn(*shape, dtype=dtype) + 3, randn(shape[-1], dtype=dtype)
    bias = randn(shape[-1], dtype=dtype) if with_bias else None
    check(lambda x, w, b: ops.layer_norm(x, w, b, 1e-5, backend="triton"), plain_layer, x, weight, bias)
    assert "norm_backward_kernel" in launches


@pytest.mark.parametrize("backend", BACKENDS)
def test_layer_norm_of_one_column_is_its_bias(backend):
    x, weight, bias = randn(3, 1).requires_grad_(), randn(1), randn(1)
    y = ops.layer_norm(x, weight, bias, backend=backend)
    torch.testing.assert_close(y, bias.expand(3, 1))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], torch.zeros_like(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_layer_norm_under_autocast(dtype, backend):
    inputs = randn(9, 80, dtype=dtype), randn(80), randn(80)
    check(lambda x, w, b: ops.layer_norm(x, w, b, backend=backend), plain_layer, *inputs, autocast=dtype)


@pytest.mark.parametrize("view", [lambda x: x[:, :24], lambda x: x[:, ::2], lambda x: x.T[:, :24]])
def test_strided_inputs(view):
    ours = lambda x, w: ops.rms_norm(view(x), w[::2], 1e-5, backend="triton").T  # noqa: E731
    check(ours, lambda x, w: plain_rms(view(x), w[::2]).T, randn(48, 48), randn(48))


def test_a_frozen_weight_costs_no_sum(launches):
    ops.rms_norm(randn(4, 8).requires_grad_(), randn(8), backend="triton").sum().backward()
    assert launches == ["norm_forward_kernel", "norm_backward_kernel"]


def test_auto_picks_the_kernel_only_on_a_gpu(launches):
    ops.rms_norm(randn(4, 8), randn(8))
    assert bool(launches) == (DEVICE == "cuda")


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="one value for each column"):
        ops.rms_norm(randn(4, 8), randn(7))
    with pytest.raises(ValueError, match="form='lama'"):
        ops.rms_norm(randn(4, 8), randn(8), form="lama")
    with pytest.raises(ValueError, match="backend='cuda'"):
        ops.rms_norm(randn(4, 8), randn(8), backend="cuda")
    with pytest.raises(TypeError, match="float64"):
        ops.rms_norm(randn(4, 8).double(), randn(8), backend="triton")
