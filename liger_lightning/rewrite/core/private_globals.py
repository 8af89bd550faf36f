"""This module replaces global names for one instance, which runs its class's code with globals of its own."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import CellType, FunctionType
from typing import Any

from torch import nn

from .declined import Declined

# Each pair has a name, and what makes its replacement from the function's real globals.
Overrides = tuple[tuple[str, Callable[..., object]], ...]


def globals_used(forward: Callable[..., object]) -> dict[str, Any]:
    inner = inspect.unwrap(forward)
    names = inner.__code__.co_names if isinstance(inner, FunctionType) else ()
    return {name: inner.__globals__[name] for name in names if name in inner.__globals__}


class _Globals(dict[str, object]):
    """It holds the replaced names.

    Every other name is read from the real globals at each use, so that none goes stale.
    """

    def __init__(self, real: dict[str, object]) -> None:
        super().__init__(
            {name: real[name] for name in ("__builtins__", "__package__", "__spec__") if name in real}
        )
        self.real = real

    def __missing__(self, name: str) -> object:
        return self.real[name]


def call_with_globals(
    module: nn.Module, overrides: Overrides, args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    forward = with_globals(type(module).forward, overrides) if overrides else type(module).forward
    return forward(module, *args, **kwargs)


@lru_cache(maxsize=256)
def with_globals(function: Any, overrides: Overrides) -> FunctionType:
    inner = getattr(function, "__wrapped__", None)
    names, cells = function.__globals__, function.__closure__
    if inner is None:
        names = _Globals(names)
        names.update({name: make(function.__globals__) for name, make in overrides})
    elif any(_holds(cell, inner) for cell in cells or ()):
        cells = tuple(
            CellType(with_globals(inner, overrides)) if _holds(cell, inner) else cell for cell in cells
        )
    else:
        raise Declined("its forward has a decorator that we cannot see through")
    rebuilt = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    return rebuilt


def _holds(cell: CellType, value: object) -> bool:
    with suppress(ValueError):  # The cell is empty.
        return cell.cell_contents is value
    return False
