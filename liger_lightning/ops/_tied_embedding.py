"""This module holds an embedding whose weight is also the head's.

Autograd would give the embedding a gradient of the weight's size, nearly all zeros, and add the head's to it.
Here one node gets both, and adds the tokens' rows into the head's, which may be in `.grad` by then.
"""

from typing import Any

import torch
from torch import Tensor

from .._compat.accumulation import leaf_of
from .._compat.tensors import is_batched_gradient, is_transformed
from ._accumulation import InPlace
from ._autograd import Context, FusedFunction, refuse_transform

_dense_gradient = torch.ops.aten.embedding_dense_backward.default


class _Tied(FusedFunction):
    has_second_derivative = True

    @staticmethod
    def forward(ctx: Context, weight: Tensor, ids: Tensor, padding: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        ctx.set_materialize_grads(False)
        ctx.classes, ctx.padding, ctx.is_a_tie = len(weight), padding, True
        return torch.embedding(weight, ids), weight.detach()

    @staticmethod
    def backward(ctx: Context, dy: Tensor | None, dweight: Tensor | None) -> tuple[Tensor | None, None, None]:
        if is_transformed() or is_batched_gradient(dy) or is_batched_gradient(dweight):
            refuse_transform()
        if dy is None:
            return dweight, None, None
        (ids,) = ctx.saved_tensors
        total = dweight
        if dweight is not None and dweight.is_sparse:
            total = InPlace(ctx).total(id(leaf_of(ctx.next_functions[0][0])), dy.dtype)
        # Adding rows makes three copies of them, which beats the dense way only while they are few.
        if total is None or torch.is_grad_enabled() or 3 * ids.numel() > ctx.classes:
            dense = _dense_gradient(dy, ids, ctx.classes, ctx.padding, False)
            return dense if dweight is None else dense.add_(dweight), None, None
        ids = ids.flatten().long()
        # Equal ids share a slot, so they write equal rows: no atomics, and the same bits on every run.
        slots = torch.searchsorted(ids.sort().values, ids)
        if ctx.padding >= 0:
            slots.masked_fill_(ids == ctx.padding, len(ids))
        sums = _dense_gradient(dy.reshape(len(ids), dy.shape[-1]), slots, len(ids) + 1, len(ids), False)
        rows = sums.index_select(0, slots).add_(total.index_select(0, ids))
        total.index_copy_(0, ids, rows)
        return dweight, None, None


def past_the_tie(node: Any, output: int) -> Any:
    """Takes the edge that a head's weight has in autograd, and returns the node that gets its gradient."""
    return node.next_functions[0][0] if output == 1 and getattr(node, "is_a_tie", False) else node


def embed_tied(ids: Tensor, weight: Tensor, padding_idx: int | None) -> tuple[Tensor, Tensor]:
    """Returns the tokens' rows, and the head's weight, whose gradient must be a tensor that nobody keeps."""
    return _Tied.apply(weight, ids, -1 if padding_idx is None else padding_idx % len(weight))
