"""Typed state passes from the forward to the backward pass as records, through `save_for_backward`."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor

_HOLE = object()
_Tree = TypeVar("_Tree")


class Record:
    """Its attributes are tensors, records, lists of those, or settings, which are passed on as they are."""


class Encoded(Record):
    """This is a matrix in the form that one kind of linear layer reads, as the kernel before it wrote it."""

    def __getitem__(self, rows: slice) -> "Encoded":
        raise NotImplementedError

    def plain(self) -> Tensor:
        """Returns the matrix itself. It is at hand wherever an adapter reads it."""
        raise NotImplementedError


# This is what a projection multiplies: an activation or a gradient.
Operand = Tensor | Encoded


def plain(x: Operand | None) -> Tensor:
    assert x is not None
    return x.plain() if isinstance(x, Encoded) else x


def _opened(value: Any) -> tuple[Any, Any, Iterable[tuple[int | str, object]]]:
    """Returns a shallow copy, what holds the copy's items, and the original's items with their keys."""
    if type(value) is list:
        return (items := value.copy()), items, enumerate(value)
    copy = object.__new__(type(value))
    copy.__dict__ = value.__dict__.copy()
    return copy, copy.__dict__, value.__dict__.items()


def flatten(value: _Tree, tensors: list[Tensor]) -> _Tree:
    """Returns a copy of a list or record whose tensors have moved to `tensors`, where hooks can see them."""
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


def unflatten(value: _Tree, tensors: Iterator[Tensor]) -> _Tree:
    """Undoes `flatten`."""
    copy, holder, items = _opened(value)
    for key, item in items:
        if item is _HOLE:
            holder[key] = next(tensors)
        elif item is not None and (type(item) is list or isinstance(item, Record)):
            holder[key] = unflatten(item, tensors)
    return copy
