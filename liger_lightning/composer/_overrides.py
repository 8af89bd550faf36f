"""Replaces a method on one ComposerModel, in a way that copies keep and pickles leave out."""

import copy
from collections.abc import Callable
from functools import partial

from composer.models import ComposerModel


class _Override(partial[object]):
    """It calls a function of ours with the model as its first argument, in place of the method `name`."""

    name: str

    def __reduce__(self) -> tuple[object, ...]:
        # A pickle gets the class's own method, and so names nothing of ours. `Liger` overrides it again.
        model = self.args[0]
        return partial, (getattr(type(model), self.name), model)

    def __deepcopy__(self, memo: dict[int, object]) -> "_Override":
        twin = _Override(self.func, *copy.deepcopy(self.args, memo))
        twin.name = self.name
        return twin


def override(model: ComposerModel, name: str, function: Callable[..., object], *args: object) -> None:
    """Makes `model.name(...)` call `function(model, *args, ...)`."""
    method = vars(model)[name] = _Override(function, model, *args)
    method.name = name
