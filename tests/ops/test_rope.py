import random

import pytest
import torch

from liger_lightning import ops
from liger_lightning.ops import _rope
from tests.accuracy import BACKENDS, DTYPES
from tests.ops.compare import check, randn


def plain(x, cos, sin):
    half = cos.shape[-1] // 2
    cos, sin = (t[:, None].double() if x.dtype == torch.float64 else t[:, None] for t in (cos, sin))
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    turned = a * cos[..., :half] - b * sin[..., :half], b * cos[..., half:] + a * sin[..., half:]
    return torch.cat([*turned, rest], -1).to(x.dtype)


def check_rope(batch, heads, kv_heads, length, size, rotary, shared, dtype, backend, table_dtype=None):
    # Stored as the projections leave them, and with halves of cos and sin that differ.
    q, k = randn(batch, length, heads, size, dtype=dtype), randn(batch, length, kv_heads, size, dtype=dtype)
    cos, sin = (randn(1 if shared else batch, length, rotary, dtype=table_dtype or dtype) for _ in range(2))
    check(
        lambda q, k: ops.rope(q, k, cos, sin, backend=backend),
        lambda q, k: (plain(q, cos, sin), plain(k, cos, sin)),
        *(q.transpose(1, 2), k.transpose(1, 2).contiguous()),
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wide_table", [False, True])
def test_grouped_heads_in_one_launch(dtype, wide_table, backend, launches):
    check_rope(2, 6, 2, 5, 16, 16, False, dtype, backend, torch.float32 if wide_table else dtype)
    assert launches == (["rope_kernel"] * 2 if backend == "triton" else [])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_neighbouring_columns_turn_together(dtype, backend):
    angle = randn(2, 5, 10)
    cos, sin = (x.to(dtype) for x in (angle.cos(), angle.sin()))

    def turn(x):
        (a, b), c, s = x[..., :20].unflatten(-1, (10, 2)).unbind(-1), cos[:, None].to(x), sin[:, None].to(x)
        return torch.cat([torch.stack([a * c - b * s, b * c + a * s], -1).flatten(-2), x[..., 20:]], -1)

    check(
        lambda q, k: _rope.rotate(q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2), True, backend),
        lambda q, k: (turn(q), turn(k)),
        *(randn(2, heads, 5, 80, dtype=dtype) for heads in (3, 1)),
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes(seed):
    pick = random.Random(seed).choice
    size = pick([2, 16, 80, 128])
    shape = pick([1, 3]), pick([1, 7]), pick([1, 3]), pick([0, 1, 6]), size, pick([2, size])
    check_rope(*shape, pick([False, True]), torch.float32, "triton")


@pytest.mark.parametrize("backend", BACKENDS)
def test_20_of_80_rotate_and_the_rest_pass_both_ways(backend):
    check_rope(2, 3, 3, 4, 80, 20, True, torch.float32, backend)
    q, upstream = randn(1, 2, 3, 80).requires_grad_(), randn(1, 2, 3, 80)
    turned, _ = ops.rope(q, q.detach(), randn(1, 3, 20), randn(1, 3, 20), backend=backend)
    assert torch.equal(turned[..., 20:], q[..., 20:])
    assert torch.equal(torch.autograd.grad(turned, q, upstream)[0][..., 20:], upstream[..., 20:])


def test_learned_angles_get_their_gradient():
    check(
        lambda q, cos, sin: ops.rope(q, q, cos, sin, backend="triton")[0],
        plain,
        *(randn(1, 2, 3, 8), randn(1, 3, 8), randn(1, 3, 8)),
    )


def test_another_layout_is_refused():
    with pytest.raises(ValueError, match="batch, heads, length"):
        ops.rope(randn(1, 5, 2, 8), randn(1, 5, 2, 8), randn(1, 5, 8), randn(1, 5, 8))
