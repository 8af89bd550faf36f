"""Some of transformers' functions call another package's kernel if it is installed, or else PyTorch."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType
from typing import Any


def _choosers(value: Any, depth: int = 3) -> Iterator[dict[str, CellType]]:
    """Yields the variables of each such function, which decorators or a Hub kernel's module may hide."""
    function = value if isinstance(value, FunctionType) else getattr(type(value), "forward", None)
    if isinstance(function, FunctionType):
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if {"implementation", "torch_function", "is_new_implementation"} <= cells.keys():
            yield cells
            return
        for cell in cells.values() if depth else ():
            with suppress(ValueError):  # The cell is empty.
                yield from _choosers(cell.cell_contents, depth - 1)


@contextmanager
def in_pytorch(functions: Iterable[Any]) -> Iterator[None]:
    """For a while, these run their PyTorch code, and do not tell the user to install the package."""
    before = []
    try:
        for cells in (cells for function in functions for cells in _choosers(function)):
            values = {"implementation": cells["torch_function"].cell_contents}
            values |= {"is_new_implementation": True, "supported_devices": None}
            for name in values.keys() & cells.keys():
                before.append((cells[name], cells[name].cell_contents))
                cells[name].cell_contents = values[name]
        yield
    finally:
        for cell, value in reversed(before):
            cell.cell_contents = value
