"""This module keeps each image's two-way span at its own tokens in a packed row that has no mask.

There, transformers looks a sliding layer's spans up by position and not by column. So every example would get
the first one's spans, and its text would see later text.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

from ..._compat.transformers import TO_MASKS_BY_POSITION
from ..core.calls import Arguments
from ..core.declined import Declined
from ..core.private_globals import globals_used, with_globals


def forward_for(model: nn.Module, arguments: Arguments) -> Callable[..., object]:
    """Returns the wrapper's own forward, which for such a call builds its masks by column."""
    forward = type(model).forward
    return _by_column(forward) if arguments.get("attention_mask") is None else forward


def _by_column(function: Callable[..., object], depth: int = 0) -> Callable[..., object]:
    """Returns the function with its own version of the next global on the way to the lookup."""
    name = TO_MASKS_BY_POSITION[depth]
    with suppress(Declined):
        if isinstance(function, FunctionType) and name in globals_used(function):
            return with_globals(function, ((name, _MAKERS[depth]),))
    return function


def _call_by_column(depth: int, space: Mapping[str, Any], /, *args: object, **kwargs: object) -> object:
    if depth + 1 == len(TO_MASKS_BY_POSITION):
        return args[0]  # It is the mask's function, as it was.
    return _by_column(space[TO_MASKS_BY_POSITION[depth]], depth + 1)(*args, **kwargs)


# They are made once, since `with_globals` keeps its results by them.
_MAKERS = [partial(partial, _call_by_column, depth) for depth in range(len(TO_MASKS_BY_POSITION))]
