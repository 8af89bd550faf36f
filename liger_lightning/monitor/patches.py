"""Wraps methods on instances for the length of a fit, where a trainer has no hook."""

import functools
from collections.abc import Callable


class Patches:
    """It remembers the methods that it has wrapped, so that `undo` can put them back."""

    def __init__(self) -> None:
        self._made: list[tuple[object, str, object, object]] = []
        self._active = True

    def wrap(self, target: object, name: str, wrapper: Callable[..., object]) -> None:
        """`wrapper` gets the original method, then its arguments. Wrapping a method again does nothing."""
        if any(made[0] is target and made[1] == name for made in self._made):
            return
        original = getattr(target, name)

        @functools.wraps(original)
        def wrapped(*args: object, **kwargs: object) -> object:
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
