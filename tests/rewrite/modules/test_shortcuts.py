"""A probe's shortcuts, against the same code without them."""

from contextlib import nullcontext

import pytest
import torch

from liger_lightning.rewrite.modules.recurrent.shortcuts import Shortcuts
from tests.accuracy import distance


def after_a_factor_has_changed(product, a):
    a.zero_()
    return product.sum(-1)


def after_it_has_changed(product, a):
    product.relu_()
    return product.sum(-1)


def after_a_look_without_gradients(product, a):
    with torch.no_grad():
        scale = product.std()
    return product / scale


USES = {
    "a shared axis": lambda product, a: product.sum(dim=-1),
    "an axis of one factor": lambda product, a: product.sum(1),
    "two axes": lambda product, a: product.sum((1, 2)),
    "a kept axis": lambda product, a: product.sum(2, keepdim=True),
    "everything": lambda product, a: product.abs().sum(),
    "a list": lambda product, a: torch.cat([product, product]),
    "a keyword": lambda product, a: torch.add(a, other=product),
}
USES |= {
    x.__name__: x for x in (after_a_factor_has_changed, after_it_has_changed, after_a_look_without_gradients)
}


def factors():
    return [torch.randn(shape, requires_grad=True) for shape in ((2, 32, 1, 8, 64), (2, 1, 32, 8, 64))]


@pytest.mark.parametrize("use", USES)
def test_any_use_of_a_large_product_gives_the_same(use):
    (a, b), results = factors(), []
    for mode in Shortcuts(), nullcontext():
        own = a.clone()
        with mode:
            y = USES[use](own * b, own)
        # PyTorch has no gradient for b once the other factor has changed.
        leaves = [] if use == "after_a_factor_has_changed" else [a, b]
        results.append([y, *(torch.autograd.grad(y, leaves, y) if leaves else ())])
    assert all(distance(*pair) < 1e-5 for pair in zip(*results, strict=True))


def test_a_product_that_is_summed_is_never_stored():
    a, b = factors()
    with torch.profiler.profile(profile_memory=True) as profile, Shortcuts():
        (a * b).sum(-1)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * a.numel()
