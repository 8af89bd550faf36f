"""These functions read who would see a gradient on its way into `.grad`, by torch's private names."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from .tensors import backward_fills_grad, is_in_backward

_ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def is_ordinary_backward(ctx: object) -> bool:
    """Returns whether autograd itself runs `ctx` for a plain `backward()`, with no operator watched.

    Compiled autograd passes a stand-in for `ctx`, and so does `FusedFunction` under `create_graph`.
    """
    return (
        isinstance(ctx, BackwardCFunction)
        and is_in_backward()
        and backward_fills_grad()
        and not (
            torch.is_grad_enabled() or torch.is_anomaly_enabled() or torch._C._len_torch_dispatch_stack()
        )
    )


def leaf_of(node: Any) -> Tensor | None:
    """Returns the tensor whose `.grad` this node writes, if it is such a node."""
    return node.variable if type(node) is _ACCUMULATE_GRAD else None


def tensor_has_hooks(x: Tensor) -> bool:
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def node_has_hooks(node: Node) -> bool:
    """Returns whether it has a hook from Python. Only a new hook's handle leads to the others."""
    for register in (node.register_prehook, node.register_hook):
        with register(_nothing) as handle:
            if len(handle.hooks_dict_ref() or ()) != 1:
                return True
    return False


def _nothing(*_: object) -> None:
    pass


def is_shared(x: Tensor) -> bool:
    """Returns whether another tensor lies on x's memory. One holder is x, and one the storage's object."""
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2
