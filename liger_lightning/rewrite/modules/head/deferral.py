"""This is the head's rewrite: while a model computes its own loss, the head returns lazy logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...._compat.modules import children_of
from ...._compat.wrappers import unwrapped
from ....block.linear import Dense
from ....block.lora import Lora
from ....ops._precision import matmul_dtype
from ...core.auditing import current_audit
from ...core.batch_info import PendingBatchInfo
from ...core.declined import Declined
from ...core.forward_context import current_forward
from ...core.hooks import is_hooked
from ...core.options import Options
from ...core.patch import foreign_patch, install, is_plain, original, rewrite_of
from ...probing import stand_in
from ...probing.fingerprint import class_verdict
from ...probing.origin import is_foreign_name
from ...probing.probe import agrees, observe, observe_module, sample
from ..linear import readers as linears
from .call import HeadCall
from .embedding import Tie, current_tie
from .lazy_logits import defer


@dataclass
class _Deferral:
    """It collects the head's calls during one forward of a model."""

    head: nn.Module  # It has its wrappers.
    backend: str
    pending: PendingBatchInfo | None  # It counts the targets that are going to be scored.
    calls: list[HeadCall] = field(default_factory=list)
    tie: Tie = field(default_factory=Tie)


_deferral: ContextVar[_Deferral | None] = ContextVar("deferral", default=None)


def _linear(head: Any) -> Any:
    """Returns the module that makes the logits: inside FSDP1's wrapper, or peft's for `modules_to_save`."""
    head = unwrapped(head)
    if "modules_to_save" not in children_of(head):
        return head
    active = [
        name for name in head.active_adapters if name in head.modules_to_save and not head.disable_adapters
    ]
    return head.modules_to_save[active[0]] if active else head.original_module


def _operands(module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Returns the input, weight and bias of the one linear layer that `module` amounts to."""
    if "base_layer" not in children_of(module):
        return (x, module.weight, getattr(module, "bias", None)) if is_plain(module.weight) else None
    linear, dropout = linears.lora_parts(module) or (None, None)
    if isinstance(linear, Dense):
        return x, linear.weight, linear.bias
    if not (isinstance(linear, Lora) and isinstance(base := linear.base, Dense)):
        return None
    # The adapter and any bias become further columns, as many as keep the rows aligned for cuBLAS.
    inner = F.linear((x if dropout is None else dropout(x)).to(linear.a.dtype), linear.a) * linear.scale
    columns = linear.b
    if base.bias is not None:
        inner, columns = F.pad(inner, (0, 1), value=1), torch.cat([columns, base.bias[:, None]], 1)
    dtype, spare = matmul_dtype(base.weight), (0, -columns.shape[1] % 8)
    wider = torch.cat([x.to(dtype), F.pad(inner, spare).to(dtype)], -1)
    return wider, base.weight, F.pad(columns, spare).to(dtype)


def lazy_forward(
    module: Any, /, *args: Any, liger_task: Callable[[Tensor], Tensor] | None = None, **kwargs: object
) -> object:
    if liger_task is not None:
        return liger_task(args[0])
    deferral = None if torch.compiler.is_compiling() else _deferral.get()
    if deferral is None or _linear(deferral.head) is not module or kwargs:
        return original(module, *args, **kwargs)
    unembeds = len(args) == 2 and args[1] is True if isinstance(module, nn.Embedding) else len(args) == 1
    operands = _operands(module, args[0]) if unembeds and is_plain(args[0]) else None
    if operands is None:
        return original(module, *args)
    count = None if deferral.pending is None else deferral.pending.result.targets
    call = HeadCall(deferral.head, *operands, deferral.backend, count, deferral.tie)
    call.audit, caller = current_audit.get(), current_forward.get()
    call.accumulates = caller is not None and caller.accumulates
    deferral.calls.append(call)
    return defer(call)


def _unembeds(embedding: nn.Module) -> bool:
    """Returns whether `embedding(x, True)` is a linear layer with its weight, as in llm-foundry's MPT."""
    twin, x = stand_in.shell(embedding), sample(2, 3, stand_in.WIDTH)
    twin.weight = stand_in.random_weight(7, stand_in.WIDTH)
    leaves = [x, twin.weight]
    return agrees(observe_module(twin, [x, True], leaves), partial(F.linear, x, twin.weight), leaves)


def prepare(head: nn.Module, options: Options) -> bool:
    """Patches the head, or declines it. Each forward asks again: adapters and resizing replace a head.

    Returns whether it was not patched before.
    """
    linear = _linear(head)
    is_new, kind = rewrite_of(linear) is not lazy_forward, type(linear)
    if "base_layer" in children_of(linear):
        if linear is not head or linears.lora_parts(linear) is None:
            raise Declined("its head has adapters other than one plain LoRA, or is sharded apart with them")
    elif not linears.is_plain_class(linear) and not (
        isinstance(linear, nn.Embedding) and class_verdict(_unembeds, linear)
    ):
        raise Declined(f"its head is a {kind.__module__}.{kind.__name__}, not a plain linear layer")
    if reason := foreign_patch(linear):
        raise Declined(f"its head is not ours to change: {reason}")
    if is_foreign_name(getattr(F.cross_entropy, "__module__", None)):
        raise Declined("something has replaced PyTorch's cross_entropy")
    if is_hooked(head) or is_hooked(linear):
        raise Declined("a hook on its head needs real logits")
    if is_new:
        install(linear, lazy_forward, options)
    return is_new


@contextmanager
def deferring(head: nn.Module, backend: str, pending: PendingBatchInfo | None) -> Iterator[list[HeadCall]]:
    deferral = _Deferral(head, backend, pending)
    token, tie_token = _deferral.set(deferral), current_tie.set(deferral.tie)
    try:
        yield deferral.calls
    finally:
        _deferral.reset(token)
        current_tie.reset(tie_token)
        for call in deferral.calls:
            call.close()


def predicts_next_token(loss_function: Any) -> bool:
    """Returns whether this is the usual loss, in which position i is scored against label i + 1."""
    logits, labels = sample(2, 5, 7), torch.randint(7, (2, 5))
    labels[0, 2] = -100

    def usual() -> Tensor:
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    try:
        theirs = observe(lambda: loss_function(logits=logits, labels=labels, vocab_size=7), [logits])
    except Declined:
        return False
    return agrees(theirs, usual, [logits])
