"""Run a stand-in's own forward beside one of our definitions, and say whether they are the same function."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.modules import buffers_of, is_bookkeeping, without_global_hooks
from ..._compat.tensors import unobserved, without_onednn
from ..core.declined import Declined
from .code import class_of, code_of, mark
from .thresholds import threshold_in

Outcome = list[Tensor]


@contextmanager
def sandbox() -> Iterator[None]:
    """Probe on the CPU, with gradients, whatever the caller has set, and leave its random state alone."""
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)  # The work is small, and threads on a busy host would wait for each other.
        with (
            unobserved(),
            without_global_hooks(),
            torch.random.fork_rng(devices=[]),
            # That mode would slow every operator down.
            nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(),
            without_onednn(),
        ):
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_num_threads(threads)


def sample(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, dtype=torch.float32) * scale).requires_grad_()


@contextmanager
def any_failure_declines() -> Iterator[None]:
    try:
        yield
    except Declined:
        raise
    except Exception as error:  # Anything at all may be raised by code that expected other inputs.
        raise Declined(f"its forward failed on a stand-in ({type(error).__name__}: {error!s:.80})") from error


def observe(function: Callable[[], Any], leaves: Sequence[Tensor] = ()) -> Outcome:
    """What `function` returns, and the gradients that it sends to `leaves`."""
    state = torch.get_rng_state()
    with any_failure_declines():
        result = function()
        outputs = [result] if isinstance(result, Tensor) else list(result)
        upstream = [
            torch.arange(y.numel(), dtype=torch.float32).cos().view(y.shape).to(y.dtype) for y in outputs
        ]
        grads = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True) if leaves else ()
    # Even a dropout too rare to show in a small sample moves the generator.
    if not torch.equal(state, torch.get_rng_state()):
        raise Declined("it draws random numbers, as dropout does")
    return [*outputs, *grads]


def is_close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    return bool((ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm())


def agrees(
    theirs: Outcome, function: Callable[[], Any], leaves: Sequence[Tensor] = (), tolerance: float = 2e-5
) -> bool:
    try:
        ours = observe(function, leaves)
    except Declined:
        return False
    return len(ours) == len(theirs) and all(
        is_close(a, b, tolerance) for a, b in zip(ours, theirs, strict=True)
    )


def _state(module: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in (vars(module) | buffers_of(module)).items() if not is_bookkeeping(name)}


def _put_back(container: Any, contents: Any) -> None:
    if isinstance(container, Tensor):
        container.detach().copy_(contents)
    else:
        container.clear()
        container.extend(contents) if type(container) is list else container.update(contents)


@contextmanager
def leaving_no_trace(twin: nn.Module, strictly: Sequence[nn.Module] | None = None) -> Iterator[None]:
    """Declines if the stand-in's modules, or those of `strictly`, keep anything from their calls.

    Lists and the like outside the stand-in are the user's, and get their contents back.
    """
    modules = list(twin.modules() if strictly is None else strictly)
    codes = {kind: code_of(kind) for kind in map(class_of, twin.modules())}
    shared = [x for code in codes.values() for x in code.containers]
    outside = [(x, mark(x), x.detach().clone() if isinstance(x, Tensor) else x.copy()) for x in shared]
    states = [_state(module) for module in modules]  # These also keep the ids from being used again.
    marks = [mark(state) for state in states]
    try:
        yield
        keepers = {kind for kind, code in codes.items() if not code.holds()}
    finally:
        for now, earlier, contents in outside:
            if mark(now) != earlier:
                _put_back(now, contents)
    for module, earlier in zip(modules, marks, strict=True):
        if class_of(module) in keepers or mark(_state(module)) != earlier:
            raise Declined(f"{class_of(module).__name__} keeps something from each call")


def in_both_modes(twin: nn.Module, function: Callable[[], Any], leaves: Sequence[Tensor] = ()) -> Outcome:
    """`observe`, for a stand-in that must do the same in train and in eval mode, and keep nothing."""
    with leaving_no_trace(twin):
        seen = observe(function, leaves)
        set_mode(twin, False)
        same = agrees(seen, function, leaves, 0.0)
        set_mode(twin, True)
    if not same:
        raise Declined("it computes something else in eval mode")
    if reason := threshold_in(twin.modules(), lambda: observe(function)):
        raise Declined(reason)
    return seen


def set_mode(twin: nn.Module, training: bool) -> None:
    """A class's own `train` may do much more."""
    for module in twin.modules():
        module.__dict__["training"] = training
