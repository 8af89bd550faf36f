"""The trace that shows foreign code to be the same for every batch."""

import math

import pytest
import torch
import torch.nn.functional as F

from liger_lightning.rewrite.core.declined import Declined
from liger_lightning.rewrite.probing.branches import require_no_branch


def by_a_default(x, limit=300):
    return x / 2 if x.shape[1] > limit else x


def by_a_closure(limit):
    return lambda x: x / 2 if x.numel() > limit else x


def in_pieces(x):
    return torch.cat([part.sin() for part in x.split(512, 1)], 1)


def with_a_check_of_its_shape(x):
    rows, length, width = x.size()
    y = x.view(rows * length, width).sin().reshape(rows, length, -1)
    assert y.shape == (rows, length, width)
    return y


def trace(function):
    require_no_branch(function, (torch.randn(2, 5, 8),), {}, (2, 5))


@pytest.mark.parametrize(
    "function",
    [
        by_a_default,
        by_a_closure(10**6),
        in_pieces,
        lambda x: x * min(1, 300 / x.size(1)),
        lambda x: x if len(x) < 9 else -x,
        lambda x: x if x.abs().max() < 1e9 else x * 0,
        lambda x: x.masked_fill((torch.arange(x.shape[1]) > 300)[:, None], 0),
        lambda x: x * (torch.ones_like(x).cumsum(1) < 300),
        lambda x: x - 0 * x.mean(),
        lambda x: torch.cat([x[:, :300], -x[:, 300:]], 1),
        lambda x: x if x.stride(0) < 10**6 else -x,
        lambda x: x + len(x[x > 1e9]),
    ],
)
def test_code_that_may_act_otherwise_on_another_batch_is_declined(function):
    with pytest.raises(Declined):
        trace(function)


@pytest.mark.parametrize(
    "function",
    [
        with_a_check_of_its_shape,
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x: F.silu(x[..., : x.shape[-1] // 2]) * x.chunk(2, -1)[1],
        lambda x: x / math.sqrt(x.size(-1)),
    ],
)
def test_code_that_learns_only_widths_passes(function):
    assert trace(function) is None
