"""This module adds a weight's gradient into its `.grad` inside the product, where nothing can tell.

Autograd is then given a sparse gradient with no entries, which it adds at no cost. None would not do: the
engine makes streams wait only for real gradients, and DDP may read `.grad` on another stream.
"""

import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from .._compat.accumulation import is_ordinary_backward, leaf_of, node_has_hooks, tensor_has_hooks
from ._autograd import Context
from ._precision import add_product

_cpu_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class WeightProducts(Protocol):
    """It may take over the product that makes some weights' gradients."""

    def take(self, owners: Sequence[int], dy: Tensor, x: Tensor, dtype: torch.dtype) -> list[Tensor] | None:
        """Returns what autograd is to get for each weight, or None to leave `dy.T @ x` to the caller.

        `owners` are the ids of the weights, whose outputs lie side by side in `dy`.
        """


@cache
def _no_entries(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device, layout=torch.sparse_coo)


def already_added(total: Tensor) -> Tensor:
    """Returns what stands for a gradient that is in `total` by now."""
    return _no_entries(total.shape, total.dtype, total.device)


def any_has_a_gradient(weights: Iterable[Tensor]) -> bool:
    """Returns whether `InPlace` may find anything to add into."""
    return any([x.grad is not None for x in weights if x.is_leaf])  # noqa: C419


class InPlace:
    """It finds the `.grad`s that one call of a backward function may add into.

    `nodes` are where the gradients go next. By default they are those of all the function's inputs.
    """

    def __init__(self, ctx: Context, nodes: Iterable[Node] | None = None) -> None:
        self._ctx, self._nodes = ctx, nodes

    @cached_property
    def _leaves(self) -> dict[int, tuple[Tensor, Node]]:
        """Maps each weight's id to it and its node. One weight's hook may read another's `.grad`."""
        nodes = [node for node, _ in self._ctx.next_functions] if self._nodes is None else self._nodes
        leaves = {id(x): (x, node) for node in nodes if (x := leaf_of(node)) is not None}
        weights = [x for x, _ in leaves.values()]
        if not weights or (weights[-1].is_cpu and not _is_the_only_thread()):
            return {}
        if all(x.grad is None for x in weights) or any(map(tensor_has_hooks, weights)):
            return {}
        return leaves if is_ordinary_backward(self._ctx) else {}

    def total(self, owner: int, dtype: torch.dtype) -> Tensor | None:
        """Returns the `.grad` of the weight with this id, if a gradient in `dtype` may be added into it."""
        if owner not in self._leaves:
            return None
        weight, node = self._leaves[owner]
        total = weight.grad
        if type(total) is not Tensor or total.layout != torch.strided or total.requires_grad:
            return None
        fits = weight.requires_grad and total.dtype == dtype and total.is_contiguous()
        return total if fits and total.shape == weight.shape and not node_has_hooks(node) else None

    def take(self, owners: Sequence[int], dy: Tensor, x: Tensor, dtype: torch.dtype) -> list[Tensor] | None:
        totals = []
        for owner in owners:
            if (total := self.total(owner, dtype)) is None:
                return None
            totals.append(total)
        if (whole := _as_one(totals)) is not None:
            add_product(whole, dy.t(), x)
        else:
            for total, own in zip(totals, dy.split_with_sizes(list(map(len, totals)), 1), strict=True):
                add_product(total, own.t(), x)
        return list(map(already_added, totals))


def _as_one(totals: list[Tensor]) -> Tensor | None:
    """Returns the matrix that they were cut from, as they are if one product has made them."""
    first = totals[0]
    if len(totals) == 1:
        return first
    for upper, lower in pairwise(totals):
        is_next = lower.storage_offset() == upper.storage_offset() + upper.numel()
        if not (is_next and lower.untyped_storage() is upper.untyped_storage()):
            return None
    return first.as_strided((sum(map(len, totals)), first.shape[1]), (first.shape[1], 1))


def _is_the_only_thread() -> bool:
    """Threads may run backward passes side by side on a CPU, and only autograd's own addition has a lock."""
    _cpu_threads.add(threading.current_thread())
    return len(_cpu_threads) == 1 or sum(x.is_alive() for x in list(_cpu_threads)) == 1
