"""This module follows the forwards that wait for a backward pass, to foresee how many more will come."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

Forward = TypeVar("Forward")


@dataclass(eq=False)
class _Waiting:
    """It is a hook on a forward's output. Only the autograd graph holds it, so it goes when that does."""

    among: "weakref.WeakSet[_Waiting]"
    on_backward: Callable[[], None]

    def __call__(self, _: object) -> None:
        self.among.discard(self)
        self.on_backward()


class OpenForwards(Generic[Forward]):
    """It expects the forwards before the next backward pass to be like those before the last one."""

    def __init__(self) -> None:
        self._waiting: weakref.WeakSet[_Waiting] = weakref.WeakSet()
        self._latest: list[Forward] = []
        self._earlier: list[Forward] = []

    def expected(self) -> list[Forward]:
        """Returns the forwards that should follow the one that is starting."""
        if (count := len(self._waiting)) < len(self._latest):
            self._earlier, self._latest = self._latest, self._latest[:count]
        return self._earlier[len(self._latest) + 1 :]

    def add(self, forward: Forward, output: object, on_backward: Callable[[], None]) -> None:
        """Counts the forward as open until a gradient reaches its `output`, or that is freed."""
        parts = tuple(output.values()) if isinstance(output, Mapping) else output
        first = parts[0] if isinstance(parts, tuple) and parts else parts
        if isinstance(first, Tensor) and first.grad_fn is not None:
            self._latest.append(forward)
            self._waiting.add(hook := _Waiting(self._waiting, on_backward))
            first.grad_fn.register_prehook(hook)
