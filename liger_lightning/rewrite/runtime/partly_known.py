"""Where pad positions cannot be computed, a script may still read the real tokens, and nothing else.

A `PartlyKnown` tensor has a flag for each value that rests on a pad position. Operators pass flags on,
and masking or selecting clears them. A result with no flag left is a plain tensor.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._compat import tensors as private
from ..._compat.operators import OpOverload, arguments_by_name

# These move the values of their first argument, and so move its flags in the same way.
_MOVE = {
    "view",
    "_unsafe_view",
    "alias",
    "detach",
    "expand",
    "squeeze",
    "unsqueeze",
    "t",
    "transpose",
    "permute",
}
_MOVE |= {"slice", "select", "split", "split_with_sizes", "unbind", "cat", "stack", "flip", "roll", "repeat"}
_MOVE |= {"index", "index_select", "gather", "masked_select"}
# Each result of these rests on all values along `dim`.
_ALONG = {"sum", "mean", "prod", "var", "std", "any", "all", "linalg_vector_norm", "cumsum", "logsumexp"}
_ALONG |= {"max", "min", "amax", "amin", "argmax", "argmin", "topk", "sort", "_softmax", "_log_softmax"}
# A known operand of this value decides the result, whatever the other one is. No class is -100.
_DECIDING = {"mul": 0, "logical_and": 0, "bitwise_and": 0, "eq": -100, "ne": -100}


class PartlyKnown(Tensor):
    """`unknown` has the flags, and `message` is the error for whatever would read a flagged value."""

    contents: Tensor
    unknown: Tensor
    message: str
    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, values: Tensor, unknown: Tensor, message: str) -> Tensor:
        if not (values.numel() and unknown.any()):
            return values
        if not values.ndim:
            raise RuntimeError(message)
        x = private.wrapper_tensor(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=values.device,
        )
        x.contents, x.unknown, x.message = values, unknown.to(values.device).expand(values.shape), message
        return x

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(self.message)

    tolist = numpy = data_ptr = untyped_storage = _refuse
    __array__ = __dlpack__ = __reduce_ex__ = __deepcopy__ = _refuse

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"tensor(size={tuple(self.shape)}, with pad positions that were not computed)"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if (
            torch.is_inference_mode_enabled()
            and (parts := func.decompose(*args, **kwargs)) is not NotImplemented
        ):
            return parts
        flagged = [x for x in private.tree_leaves((args, kwargs)) if isinstance(x, PartlyKnown)]
        plain = private.tree_map_only(PartlyKnown, lambda x: x.contents, (args, kwargs))
        # A gradient that reaches a pad position is refused where the padding was skipped.
        is_harmless = private.is_in_backward() or name.endswith("_like") or name.startswith("new_")
        if is_harmless or not any(x.unknown.any() for x in flagged):
            return func(*plain[0], **plain[1])
        flags, message = _flags_of_results(func, name.rstrip("_"), args, kwargs), flagged[0].message
        changes = args[0] if name.endswith("_") else None
        # A change in place must add no flag, which views of the tensor would miss.
        if (
            flags is None
            or "out" in kwargs
            or (changes is not None and (flags(changes) & ~_flags(changes)).any())
        ):
            raise RuntimeError(message)
        results = func(*plain[0], **plain[1])
        if isinstance(changes, PartlyKnown):
            changes.unknown = flags(changes).expand(changes.shape)
        if changes is not None:
            return changes
        # A view shares its base's version counter, so it is an inference tensor only if its base is.
        with torch.inference_mode(
            args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
        ):
            return private.tree_map_only(Tensor, lambda y: cls.of(y, flags(y), message), results)


def _flags(x: object) -> Tensor:
    if isinstance(x, PartlyKnown):
        return x.unknown
    no = torch.zeros((), dtype=torch.bool, device=x.device if isinstance(x, Tensor) else "cpu")
    return no.expand(x.shape) if isinstance(x, Tensor) else no


def _is(x: object, value: int) -> Tensor:
    """Returns where `x` is known to have this value."""
    return torch.as_tensor((x.contents if isinstance(x, PartlyKnown) else x) == value) & ~_flags(x)


def _flags_of_results(
    func: OpOverload, name: str, args: Sequence[Any], kwargs: dict[str, object]
) -> Callable[[Tensor], Tensor] | None:
    """Returns what gives the flags of each result in turn, or None for an operator that has no rule."""
    if torch.Tag.pointwise in func.tags or name in ("_to_copy", "masked_fill"):
        unknown = _pointwise(name, args)
        return lambda _: unknown
    if any(isinstance(x, PartlyKnown) for x in private.tree_leaves((args[1:], kwargs))):
        return None
    if name in _MOVE and not any(isinstance(x, torch.dtype) for x in args):
        first = private.tree_map_only(Tensor, _flags, args[0])
        moved = first.reshape(args[1]) if name.endswith("view") else func(first, *args[1:], **kwargs)
        each = iter(private.tree_leaves(moved))
        return lambda _: next(each)
    given, unknown = arguments_by_name(func, args, kwargs), _flags(args[0])
    if name in _ALONG:
        axes = [axis for axis in private.tree_leaves(given.get("dim")) if axis is not None]
        axes = axes or list(range(unknown.ndim))
        along = unknown.any(axes, keepdim=True)
        return lambda y: along if y.ndim == along.ndim else along.squeeze(axes)
    if name in ("nll_loss_forward", "nll_loss2d_forward") and unknown.ndim > 1:
        rows = unknown.any(1).flatten() & (given["target"] != given["ignore_index"]).flatten()
        return None if rows.any() else lambda _: rows.any()
    return None


def _pointwise(name: str, args: Sequence[Any]) -> Tensor:
    unknown = reduce(torch.logical_or, [_flags(x) for x in args if isinstance(x, PartlyKnown)])
    if name in _DECIDING:
        return unknown & ~(_is(args[0], _DECIDING[name]) | _is(args[1], _DECIDING[name]))
    if name == "masked_fill":
        return unknown & ~(_is(args[1], True) & ~_flags(args[2]))
    if name == "where":
        taken = (_is(args[0], True) & ~_flags(args[1])) | (_is(args[0], False) & ~_flags(args[2]))
        return unknown & ~taken
    return unknown
