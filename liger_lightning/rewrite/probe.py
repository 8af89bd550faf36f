"""Run a stand-in's own forward beside one of our definitions, and say whether they are the same function."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._wrappers import unwrapped

Outcome = list[Tensor]


class Declined(Exception):
    """A module is not rewritten. The message is the reason in the report."""


@contextmanager
def _exact_products() -> Iterator[None]:
    """Under `set_float32_matmul_precision("medium")`, oneDNN multiplies fp32 in bf16 on some processors."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


@contextmanager
def sandbox() -> Iterator[None]:
    """Probe on the CPU, with gradients, whatever the caller has set, and leave its random state alone."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(),
        _exact_products(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def sample(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, dtype=torch.float32) * scale).requires_grad_()


def observe(function: Callable[[], Any], leaves: Sequence[Tensor] = ()) -> Outcome:
    """What `function` returns, and the gradients that it sends to `leaves`."""
    state = torch.get_rng_state()
    try:
        result = function()
        outputs = [result] if isinstance(result, Tensor) else list(result)
        upstream = [
            torch.arange(y.numel(), dtype=torch.float32).cos().view(y.shape).to(y.dtype) for y in outputs
        ]
        grads = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True) if leaves else ()
    except Declined:
        raise
    except Exception as error:  # Anything at all may be raised by code that expected other sizes.
        raise Declined(
            f"its forward failed on a small stand-in ({type(error).__name__}: {error!s:.80})"
        ) from error
    # Even a dropout too rare to show in a small sample moves the generator.
    if not torch.equal(state, torch.get_rng_state()):
        raise Declined("it draws random numbers, as dropout does")
    return [*outputs, *grads]


def agrees(
    theirs: Outcome, function: Callable[[], Any], leaves: Sequence[Tensor] = (), tolerance: float = 2e-5
) -> bool:
    try:
        ours = observe(function, leaves)
    except Declined:
        return False
    return len(ours) == len(theirs) and all(
        a.shape == b.shape
        and a.dtype == b.dtype
        and (a.float() - b.float()).norm() <= tolerance * b.float().norm()
        for a, b in zip(ours, theirs, strict=True)
    )


def settings(module: nn.Module) -> tuple[Any, ...]:
    """Equal for modules that one probe can speak for."""
    values = tuple(
        (name, value if isinstance(value, bool | int | float | str | tuple | None) else id(value))
        for name, value in module.__dict__.items()
        if not name.startswith("_") and not isinstance(value, Tensor)
    )
    weights = tuple(
        (name, None if value is None else value.ndim) for name, value in module._parameters.items()
    )
    children = tuple((name, settings(unwrapped(child))) for name, child in module.named_children())
    return type(module), repr(values), weights, tuple(map(id, module._buffers.values())), children
