from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_lightning import ops
from tests.accuracy import BACKENDS, DTYPES
from tests.ops.compare import check, randn

CASES = {
    "swiglu": (ops.swiglu, lambda g, u: F.silu(g) * u, 2),
    "geglu": (ops.geglu, lambda g, u: F.gelu(g) * u, 2),
    "geglu_tanh": (partial(ops.geglu, approximate="tanh"), lambda g, u: F.gelu(g, approximate="tanh") * u, 2),
    "gelu": (ops.gelu, F.gelu, 1),
    "gelu_tanh": (partial(ops.gelu, approximate="tanh"), partial(F.gelu, approximate="tanh"), 1),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, dtype, backend, launches):
    ours, plain, arity = CASES[name]
    check(
        partial(ours, backend=backend), plain, *(randn(2, 9, 80, dtype=dtype, scale=3) for _ in range(arity))
    )
    assert len(launches) == (2 if backend == "triton" else 0)


@pytest.mark.parametrize("shape", [(0, 80), (5, 1), (3, 896), (3, 18432), (1100,)], ids=str)
def test_shapes(shape):
    check(partial(ops.swiglu, backend="triton"), CASES["swiglu"][1], randn(*shape), randn(*shape))


@pytest.mark.parametrize("name", CASES)
def test_large_inputs_stay_finite(name):
    ours, plain, arity = CASES[name]
    check(partial(ours, backend="triton"), plain, *(randn(4, 64, scale=1e3) for _ in range(arity)))


def test_halves_of_one_matrix():
    check(
        lambda x: ops.swiglu(*x.chunk(2, -1), backend="triton"),
        lambda x: F.silu(x[..., :40]) * x[..., 40:],
        randn(2, 3, 80),
    )


def test_mixed_dtypes_promote():
    gate, up = randn(4, 8, dtype=torch.float16), randn(4, 8)
    torch.testing.assert_close(ops.swiglu(gate, up, backend="triton"), F.silu(gate.float()) * up)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="one shape"):
        ops.swiglu(randn(4, 8), randn(8))
    with pytest.raises(ValueError, match="approximate='fast'"):
        ops.gelu(randn(4), approximate="fast")
