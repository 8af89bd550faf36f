"""Replace a module-level function for one instance: it runs its class's code with a copy of the globals."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any

from .probe import Declined


def globals_used(forward: Any) -> dict[str, Any]:
    inner = inspect.unwrap(forward)
    names = inner.__code__.co_names if isinstance(inner, FunctionType) else ()
    return {name: inner.__globals__[name] for name in names if name in inner.__globals__}


@cache
def with_global(function: Any, name: str, replacement: Callable[..., Any]) -> FunctionType:
    """`function`, with each call of the global `name` going to `replacement(that global, ...)`."""
    inner = getattr(function, "__wrapped__", None)
    names, cells = function.__globals__, function.__closure__
    if inner is None:
        # With `__name__` in the copy, Dynamo mistakes it for the real module's globals.
        names = {key: value for key, value in names.items() if key != "__name__"}
        names[name] = partial(replacement, function.__globals__[name])
    elif any(_holds(cell, inner) for cell in cells or ()):
        cells = tuple(
            CellType(with_global(inner, name, replacement)) if _holds(cell, inner) else cell for cell in cells
        )
    else:
        raise Declined("its forward has a decorator that we cannot see through")
    rebuilt = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    return rebuilt


def _holds(cell: CellType, value: Any) -> bool:
    with suppress(ValueError):  # The cell is empty.
        return cell.cell_contents is value
    return False
