"""Hands each gradient to the optimizer as soon as it is whole, and refuses loops where that is wrong."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable

import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import loops
from ._shards import has_ranks, is_sharded

# Gradients wait until they are this share of all, so that a step has few launches however many weights.
WAITING_SHARE = 1 / 64
# A parameter belongs to the newest optimizer that was built on it.
_hooks = WeakIdKeyDictionary()


def refusal(what: str, mend: str) -> str:
    return (
        f"AdamW(in_backward=True) updates each weight as its gradient arrives, so {what}. "
        f"{mend}, or use in_backward=False."
    )


def release(params: Iterable[Tensor]) -> None:
    """Takes the parameters from any earlier optimizer, which may be unused but not yet freed."""
    for param in params if _hooks else ():
        if param in _hooks:
            _hooks.pop(param).remove()


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


class BackwardHooks:
    """Calls `update`, an optimizer's method, on parameters whose gradients are whole, and frees those.

    Autograd runs a leaf's hook once, after every use of it, so a tied weight waits for all of its parts.
    """

    def __init__(self, update: Callable[[list[Tensor]], None]) -> None:
        self._update, self._lock = weakref.WeakMethod(update), threading.Lock()
        self._handles: list[RemovableHandle] = []
        self._total_bytes, self._may_have_scaler = 0, True
        self.reset()
        weakref.finalize(self, _remove, self._handles)

    def reset(self) -> None:
        """Starts the next step."""
        self._backward: int | None = None
        self._waiting: list[Tensor] = []
        self._waiting_bytes = 0

    def watch(self, params: Iterable[Tensor]) -> None:
        arrived = weakref.WeakMethod(self._arrived)

        def hook(param: Tensor) -> None:
            if method := arrived():
                method(param)

        for param in params:
            if param.requires_grad:  # One that thaws later is updated by `step`.
                _hooks[param] = handle = param.register_post_accumulate_grad_hook(hook)
                self._handles.append(handle)
                self._total_bytes += param.numel() * param.element_size()

    def _arrived(self, param: Tensor) -> None:
        with self._lock:  # Each GPU has its own thread.
            if self._backward != loops.backward_id():
                self._begin(param)
            self._waiting.append(param)
            self._waiting_bytes += param.nbytes
            if self._waiting_bytes >= WAITING_SHARE * self._total_bytes:
                self._flush()

    def _flush(self) -> None:
        params, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if params and (update := self._update()):
            update(params)
            for param in params:
                param.grad = None

    def _begin(self, param: Tensor) -> None:
        loop = loops.running_loop()
        if problem := self._problem(loop, param):
            param.grad = None
            raise RuntimeError(problem)
        if loop.may_clip:
            warnings.warn(refusal("this loop's clipping finds no gradient", "Remove it"), stacklevel=1)
        self._backward = loops.backward_id()
        loops.after_backward(self._flush)

    def _problem(self, loop: loops.Loop, param: Tensor) -> str | None:
        one_batch = "Run each step's batch in one backward pass"
        if is_sharded(param) or (has_ranks() and dist.get_world_size() > 1):
            return refusal("it cannot wait for other ranks' gradients", "Train in one process")
        if loop.is_nested:
            return refusal("reentrant checkpointing may hide a part of one", "Pass use_reentrant=False")
        if loop.accumulates:
            return refusal(f"it cannot accumulate, as {loop.accumulates} asks", one_batch)
        if loop.clips:
            return refusal(f"it cannot clip, as {loop.clips} asks", "Turn clipping off")
        if loop.keeps_graph:
            return refusal("a retained graph would be stale", "Sum the losses, and call backward once")
        if self._backward is not None:
            what = (
                "it cannot accumulate, and the last backward pass, which no step() followed, has been applied"
            )
            return refusal(what, f"{one_batch} and call step() after it")
        if self._may_have_scaler and loop.loss_is_a_product:
            if loops.has_active_scaler():
                return refusal("a GradScaler could not cancel a step that overflows", "Train in bf16")
            self._may_have_scaler = False
        return None
