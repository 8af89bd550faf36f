"""Hands each gradient to the optimizer as soon as it is whole, and refuses loops where that is wrong."""

import threading
import weakref
from collections.abc import Callable, Iterable

import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.graphs import backward_keeps_its_graph
from .._compat.tensors import after_this_backward, backward_id
from ..block.weight_memory import WAITING_SHARE
from ._applied import ONE_PASS, clear, refusal
from ._shards import has_ranks, is_sharded

# A parameter belongs to the newest optimizer that was built on it.
_hooks = WeakIdKeyDictionary()


def refuse_settings(
    optimizers: Iterable[object], accumulates: str | None, clips: str | None, scales: str | None
) -> None:
    """Refuses a trainer before a weight moves. Each text names the setting that asks for it, if any."""
    if not any(getattr(optimizer, "in_backward", False) for optimizer in optimizers):
        return
    for what, setting, mend in (
        ("accumulate", accumulates, ONE_PASS),
        ("clip", clips, "Turn clipping off"),
        ("skip a step that overflows", scales, "Train in bf16"),
    ):
        if setting:
            raise ValueError(refusal(f"it cannot {what}, as {setting} asks", mend))


def release(params: Iterable[Tensor]) -> None:
    """Takes the parameters from any earlier optimizer, which may be unused but not yet freed."""
    for param in params if _hooks else ():
        if param in _hooks:
            _hooks.pop(param).remove()
            clear([param])


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


class BackwardHooks:
    """Calls `update`, an optimizer's method, on parameters whose gradients are whole.

    Autograd runs a leaf's hook once, after every use of it, so a tied weight waits for all of its parts.
    """

    def __init__(self, update: Callable[[list[Tensor]], None]) -> None:
        self._update, self._lock = weakref.WeakMethod(update), threading.Lock()
        self._handles: list[RemovableHandle] = []
        self._params: list[Tensor] = []
        self._total_bytes = 0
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
            if param.grad is not None and (method := arrived()):
                method(param)

        for param in params:
            trains = param.requires_grad
            if trains or (param.is_floating_point() and not param.is_inference()):
                # A frozen weight may thaw later, and torch hooks only those that train.
                _hooks[param] = handle = param.requires_grad_().register_post_accumulate_grad_hook(hook)
                self._params.append(param.requires_grad_(trains))
                self._handles.append(handle)

    def _arrived(self, param: Tensor) -> None:
        with self._lock:  # Each GPU has its own thread.
            if self._backward != backward_id():
                self._begin(param)
            self._waiting.append(param)
            self._waiting_bytes += param.nbytes
            if self._waiting_bytes >= WAITING_SHARE * self._total_bytes:
                self._flush()

    def _flush(self) -> None:
        params, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if params and (update := self._update()):
            update(params)

    def _begin(self, param: Tensor) -> None:
        if problem := self._problem(param):
            param.grad = None
            raise RuntimeError(problem)
        self._backward = backward_id()
        self._total_bytes = sum(x.nbytes for x in self._params if x.requires_grad)
        after_this_backward(self._flush)

    def _problem(self, param: Tensor) -> str | None:
        if is_sharded(param) or (has_ranks() and dist.get_world_size() > 1):
            return refusal("it cannot wait for other ranks' gradients", "Train in one process")
        if backward_keeps_its_graph():
            return refusal("a retained graph would be stale", "Sum the losses, and call backward once")
        if self._backward is not None:
            what = "it cannot accumulate. An earlier backward pass has been applied, with no step() since"
            return refusal(what, f"{ONE_PASS}, with use_reentrant=False for any checkpointing")
        return None
