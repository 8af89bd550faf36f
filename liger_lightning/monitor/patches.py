"""Wrapping methods on instances for the length of a fit, where a trainer has no hook."""

import functools
from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []
        self._active = True

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original method, then its arguments. Wrapping a method again does nothing."""
        if any(made[0] is target and made[1] == name for made in self._made):
            return
        original = getattr(target, name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if self._active else original(*args, **kwargs)

        self._made.append((target, name, vars(target).get(name), wrapped))
        setattr(target, name, wrapped)

    def undo(self) -> None:
        self._active = False
        while self._made:
            target, name, previous, wrapped = self._made.pop()
            if vars(target).get(name) is not wrapped:
                continue  # Someone has wrapped ours since, and ours now only passes calls on.
            if previous is None:
                delattr(target, name)
            else:
                setattr(target, name, previous)
