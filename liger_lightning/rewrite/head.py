"""The head's rewrite: while a model computes its own loss, the head returns lazy logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .head_call import HeadCall
from .lazy_logits import defer
from .patch import foreign_patch, install, is_hooked, is_plain, original, patch_of
from .probe import Declined, agrees, observe, sample


@dataclass
class _Deferral:
    head: nn.Module  # With its wrappers.
    backend: str
    count: int | None
    calls: list[HeadCall] = field(default_factory=list)


_deferral: ContextVar[_Deferral | None] = ContextVar("deferral", default=None)


def _linear(head: nn.Module) -> Any:
    return head._modules.get("_fsdp_wrapped_module") or head


def lazy_forward(
    module: Any, /, *args: Any, liger_task: Callable[[Tensor], Tensor] | None = None, **kwargs: Any
) -> Any:
    if liger_task is not None:
        return liger_task(args[0])
    deferral = None if torch.compiler.is_compiling() else _deferral.get()
    if deferral is None or _linear(deferral.head) is not module or kwargs:
        return original(module, *args, **kwargs)
    if not (is_plain(args[0]) and is_plain(module.weight)):
        return original(module, *args)
    call = HeadCall(deferral.head, args[0], module.weight, module.bias, deferral.backend, deferral.count)
    deferral.calls.append(call)
    return defer(call)


def prepare(head: nn.Module) -> None:
    """Patch the head, or decline it. Each forward asks again: adapters and resizing replace a head."""
    linear = _linear(head)
    if type(linear).forward is not nn.Linear.forward:
        raise Declined(
            f"its head is a {type(linear).__module__}.{type(linear).__name__}, not a plain linear layer"
        )
    if reason := foreign_patch(linear):
        raise Declined(f"its head is not ours to change: {reason}")
    if is_hooked(head) or is_hooked(linear):
        raise Declined("a hook on its head needs real logits")
    patch = patch_of(linear)
    if patch is None or patch.rewrite is not lazy_forward:
        install(linear, lazy_forward)


@contextmanager
def deferring(head: nn.Module, backend: str, count: int | None) -> Iterator[list[HeadCall]]:
    deferral = _Deferral(head, backend, count)
    token = _deferral.set(deferral)
    try:
        yield deferral.calls
    finally:
        _deferral.reset(token)
        for call in deferral.calls:
            call.close()


def predicts_next_token(loss_function: Any) -> bool:
    """Whether this is the usual loss, in which position i is scored against label i + 1."""
    logits, labels = sample(2, 5, 7), torch.randint(7, (2, 5))
    labels[0, 2] = -100

    def usual() -> Tensor:
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    try:
        theirs = observe(lambda: loss_function(logits=logits, labels=labels, vocab_size=7), [logits])
    except Declined:
        return False
    return agrees(theirs, usual, [logits])
