"""Typed state that passes from the forward to the backward pass through `save_for_backward`."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

_HOLE = object()


class Record:
    """Its attributes are tensors, records, lists of those, or settings, which are passed on as they are."""


def _opened(value: Any) -> tuple[Any, Any, Any]:
    """A shallow copy, what holds its items, and the original's items with their keys."""
    if type(value) is list:
        return (copy := value.copy()), copy, enumerate(value)
    copy = object.__new__(type(value))
    copy.__dict__ = value.__dict__.copy()
    return copy, copy.__dict__, value.__dict__.items()


def flatten(value: Any, tensors: list[Tensor]) -> Any:
    """A copy of a list or record whose tensors have moved to `tensors`, where saved-tensor hooks see them."""
    copy, holder, items = _opened(value)
    for key, item in items:
        if item is None:
            continue
        if type(item) is list or isinstance(item, Record):
            holder[key] = flatten(item, tensors)
        elif type(item) is Tensor or isinstance(item, Tensor):
            tensors.append(item)
            holder[key] = _HOLE
    return copy


def unflatten(value: Any, tensors: Iterator[Tensor]) -> Any:
    """Undoes `flatten`."""
    copy, holder, items = _opened(value)
    for key, item in items:
        if item is _HOLE:
            holder[key] = next(tensors)
        elif item is not None and (type(item) is list or isinstance(item, Record)):
            holder[key] = unflatten(item, tensors)
    return copy
