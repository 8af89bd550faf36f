"""This module runs a stand-in's forward beside one of our definitions, and says whether they agree."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from ..._compat.modules import buffers_of, is_bookkeeping, without_global_hooks
from ..._compat.tensors import unobserved, version_of, without_onednn
from ..core.auditing import auditing
from ..core.declined import Declined
from .branches import require_no_branch
from .code import class_of, first_foreign, require_one_mode, require_stateless
from .origin import is_config

# An outcome has a call's outputs, and then the gradients that it sends back.
Outcome = list[Tensor]
Function = Callable[[], object]


@contextmanager
def sandbox() -> Iterator[None]:
    """Probes run on the CPU and with gradients, whatever the caller has set. Its random state stays."""
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)  # The work is small, and threads on a busy host would wait for each other.
        with (
            unobserved(),
            without_global_hooks(),
            auditing(None),  # `verify` may be running, and must not check the stand-in.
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


def observe(function: Function, leaves: Sequence[Tensor] = ()) -> Outcome:
    """Returns what `function` does, and the gradients that it sends to `leaves`."""
    state = torch.get_rng_state()
    with any_failure_declines():
        result = function()
        outputs = [result] if isinstance(result, Tensor) else list(cast("Iterable[Tensor]", result))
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
    theirs: Outcome, function: Function, leaves: Sequence[Tensor] = (), tolerance: float = 2e-5
) -> bool:
    try:
        ours = observe(function, leaves)
    except Declined:
        return False
    return len(ours) == len(theirs) and all(
        is_close(a, b, tolerance) for a, b in zip(ours, theirs, strict=True)
    )


def mark(value: object) -> object:
    """Returns something that is equal for as long as a value, or what it contains, is unchanged."""
    if isinstance(value, Tensor):
        return id(value), version_of(value)
    if isinstance(value, dict | list | set):
        return [mark(item) for item in (value.values() if isinstance(value, dict) else value)]
    if is_config(value):
        return mark(vars(value))
    return repr(value) if isinstance(value, bool | int | float | str) else id(value)


def _state(module: nn.Module) -> dict[str, object]:
    return {name: x for name, x in (vars(module) | buffers_of(module)).items() if not is_bookkeeping(name)}


def keeping_nothing(
    twin: nn.Module, modules: Iterable[nn.Module] | None = None
) -> AbstractContextManager[None]:
    """Declines if the stand-in's modules, or just those given, keep anything from their calls meanwhile.

    It declines at once if foreign code may keep anything outside the stand-in, so such code never runs here.
    """
    require_stateless(twin.modules())
    return leaving_unchanged(twin.modules() if modules is None else modules)


@contextmanager
def leaving_unchanged(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Declines if an attribute or a buffer of these modules changes meanwhile."""
    modules = list(modules)
    states = [_state(module) for module in modules]  # These also keep the ids from being used again.
    marks = [mark(state) for state in states]
    yield
    for module, earlier in zip(modules, marks, strict=True):
        if mark(_state(module)) != earlier:
            raise Declined(f"{class_of(module).__name__} keeps something from each call")


def observe_module(
    twin: nn.Module, inputs: Sequence[object], leaves: Sequence[Tensor] = (), **kwargs: object
) -> Outcome:
    """Returns what `observe` does, for a stand-in that is to be replaced.

    It must do the same in train and in eval mode and keep nothing. If it is foreign, it must not branch.
    """
    call, is_foreign = partial(twin, *inputs, **kwargs), first_foreign(twin.modules()) is not None
    with keeping_nothing(twin):
        seen = observe(call, leaves)
        set_mode(twin, False)
        is_same = agrees(seen, call, leaves, 0.0)
        for training in (False, True):
            set_mode(twin, training)
            if is_foreign:
                require_one_mode(twin.modules())
                require_no_branch(twin, tuple(inputs), kwargs, cast(Tensor, inputs[0]).shape[:-1])
    if not is_same:
        raise Declined("it computes something else in eval mode")
    return seen


def set_mode(twin: nn.Module, training: bool) -> None:
    """Sets the flag alone, since a class's own `train` may do much more."""
    for module in twin.modules():
        module.__dict__["training"] = training
