"""This module lets a layer's second run find its switches as the first run did.

A script may call `eval()`, or switch or scale adapters, between a forward and its backward pass. It cannot
know that `recompute="auto"` will run the layer again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch import nn

from ..._compat.training import ADAPTER_SWITCHES

_NAMES = ("training", *ADAPTER_SWITCHES)


class Switches:
    """It notes how the switches of a layer and its children stand."""

    def __init__(self, layer: nn.Module) -> None:
        self._noted: list[tuple[dict[str, Any], str, object]] = [
            (own, name, copy(own[name]))
            for own in map(vars, layer.modules())
            for name in _NAMES
            if _is_plain(own.get(name))
        ]

    @contextmanager
    def as_noted(self) -> Iterator[None]:
        changed = [(own, name, then, own[name]) for own, name, then in self._noted if own[name] != then]
        for own, name, then, _ in changed:
            own[name] = then
        try:
            yield
        finally:
            for own, name, _, now in changed:
                own[name] = now


def _is_plain(value: object) -> bool:
    """Returns whether it can be compared without asking a device."""
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str)
