"""These rules say which values of an operator's results rest on unknown values of its arguments."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..._compat.operators import OpOverload, arguments_by_name
from ..._compat.tensors import tree_leaves, tree_map_only

# These move the values of their first argument, and so move its flags in the same way.
_MOVE = {"view", "_unsafe_view", "alias", "detach", "expand", "squeeze", "unsqueeze", "t", "transpose"}
_MOVE |= {"permute", "slice", "select", "split", "split_with_sizes", "unbind", "cat", "stack", "flip", "roll"}
_MOVE |= {"repeat", "index", "index_select", "masked_select"}
# Each result of these rests on all values along `dim`.
_ALONG = {"sum", "mean", "prod", "var", "std", "any", "all", "linalg_vector_norm", "cumsum", "logsumexp"}
_ALONG |= {"max", "min", "amax", "amin", "argmax", "argmin", "topk", "sort", "median", "kthvalue"}
_ALONG |= {"_softmax", "_log_softmax"}
# These are pointwise without torch's tag for it, the losses only where they reduce nothing.
_POINTWISE = {"_to_copy", "masked_fill", "log_sigmoid_forward", "fill", "zero", "copy"}
_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"}
# A known operand of this value decides the result, whatever the other one is. No class is -100.
_DECIDING = {"mul": 0, "logical_and": 0, "bitwise_and": 0, "eq": -100, "ne": -100}


class Flagged(Tensor):
    """It is a tensor with a flag in `unknown` for each value of `contents` that may be wrong."""

    contents: Tensor
    unknown: Tensor


def flags_of(x: object) -> Tensor:
    if isinstance(x, Flagged):
        return x.unknown
    no = torch.zeros((), dtype=torch.bool, device=x.device if isinstance(x, Tensor) else "cpu")
    return no.expand(x.shape) if isinstance(x, Tensor) else no


def flags_of_results(
    func: OpOverload, args: Sequence[Any], kwargs: dict[str, object]
) -> Callable[[int, Tensor], Tensor] | None:
    """Returns what gives the flags of a result and its number, or None for an operator that has no rule."""
    name, given = func.overloadpacket.__name__.rstrip("_"), arguments_by_name(func, args, kwargs)
    if torch.Tag.inplace_view in func.tags or "out" in kwargs:
        return None
    if torch.Tag.pointwise in func.tags or name in _POINTWISE or (name in _LOSSES and not given["reduction"]):
        return _for_all(_pointwise(name, args))
    if name in ("mm", "bmm"):
        return _for_all(flags_of(args[0]).any(-1, keepdim=True) | flags_of(args[1]).any(-2, keepdim=True))
    if name == "gather":
        index = _contents(args[2])
        return _for_all(flags_of(args[0]).gather(args[1], index) | flags_of(args[2]))
    if name == "index_put" and not (_has_flags(args[1]) or given["accumulate"]):
        return _for_all(torch.ops.aten.index_put(flags_of(args[0]).clone(), args[1], flags_of(args[2])))
    if _has_flags((args[1:], kwargs)):
        return None
    unknown = flags_of(args[0])
    if name in _MOVE and not any(isinstance(x, torch.dtype) for x in args):
        first = tree_map_only(Tensor, flags_of, args[0])
        moved = first.reshape(args[1]) if name.endswith("view") else func(first, *args[1:], **kwargs)
        return lambda number, _: tree_leaves(moved)[number]
    if name == "constant_pad_nd":
        return _for_all(func(unknown, args[1]))
    if name in _ALONG:
        axes = [axis for axis in tree_leaves(given.get("dim")) if axis is not None] or list(
            range(unknown.ndim)
        )
        along = unknown.any(axes, keepdim=True)
        return lambda _, y: along if y.ndim == along.ndim else along.squeeze(axes)
    if name in ("nll_loss_forward", "nll_loss2d_forward") and unknown.ndim > 1:
        rows = unknown.any(1) & (given["target"] != given["ignore_index"])
        # The second result is the targets' weight.
        return lambda number, y: flags_of(y) if number else rows if y.ndim else rows.any()
    return None


def _for_all(flags: Tensor) -> Callable[[int, Tensor], Tensor]:
    return lambda *_: flags


def _has_flags(value: object) -> bool:
    return any(isinstance(x, Flagged) for x in tree_leaves(value))


def _contents(x: Tensor) -> Tensor:
    return x.contents if isinstance(x, Flagged) else x


def _is(x: Tensor, value: int) -> Tensor:
    """Returns where `x` is known to have this value."""
    return torch.as_tensor(_contents(x) == value) & ~flags_of(x)


def _pointwise(name: str, args: Sequence[Any]) -> Tensor:
    unknown = reduce(torch.logical_or, [x.unknown for x in args if isinstance(x, Flagged)])
    if name in _DECIDING:
        for x in args[:2]:
            # A learned factor that is 0 is no mask, since its own gradient would read every value.
            is_learned = getattr(x, "requires_grad", False) and x.shape != unknown.shape
            if not (is_learned and sum(size > 1 for size in x.shape) < 2):
                unknown = unknown & ~_is(x, _DECIDING[name])
    elif name == "masked_fill":
        unknown = unknown & ~(_is(args[1], True) & ~flags_of(args[2]))
    elif name == "where":
        taken = (_is(args[0], True) & ~flags_of(args[1])) | (_is(args[0], False) & ~flags_of(args[2]))
        unknown = unknown & ~taken
    return unknown
