"""Run an op, plain PyTorch and float64 on the same inputs, and compare outputs and gradients."""

import torch

from tests.accuracy import DEVICE, assert_accurate


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)


def outputs_and_grads(function, inputs, dtype=None):
    leaves = [None if x is None else x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    outputs = function(*leaves)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    # Upstream gradients are multiples of 1/32, which every dtype holds exactly.
    draw = torch.Generator().manual_seed(1)
    upstream = [(torch.randint(1, 64, y.shape, generator=draw) * 2 - 65).div(32).to(y) for y in outputs]
    before = [x.clone() for x in (*upstream, *leaves) if x is not None]
    grads = torch.autograd.grad(outputs, [x for x in leaves if x is not None], upstream)
    after = [x for x in (*upstream, *leaves) if x is not None]
    assert all(map(torch.equal, before, after)), "an input or an incoming gradient was overwritten"
    return [*outputs, *grads]


def check(ours, plain, *inputs, autocast=None):
    """`plain` is written apart from the package, in the test."""

    def cast(function):
        def run(*args):
            with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
                return function(*args)

        return run

    truths = outputs_and_grads(plain, inputs, torch.float64)
    results = zip(
        outputs_and_grads(cast(ours), inputs), outputs_and_grads(cast(plain), inputs), truths, strict=True
    )
    for index, (got, usual, truth) in enumerate(results):
        assert_accurate(got, usual, truth, f"result {index}")


def wide(x):
    return x if x.dtype == torch.float64 else x.float()
