"""This module shrinks a stand-in's settings that limit how far a token sees, since probes are short."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..core.declined import Declined
from .code import code_of
from .origin import is_config
from .trace import SHAPE

_SMALLEST = 3


def _is_limit(name: str) -> bool:
    return bool(re.search("window|chunk", name)) and not re.search("layer|pattern|feed_forward", name)


@cache
def _class_limits(kind: type) -> list[str]:
    return [name for name in dir(kind) if _is_limit(name)]


def shrink(holders: Iterable[Any]) -> dict[int, int]:
    """Changes a stand-in's modules and configs. Returns the small limit that stands for each real one."""
    small: dict[int, int] = {}

    def shrunk(value: Any) -> object:
        if type(value) in (list, tuple):
            return type(value)(map(shrunk, value))
        if type(value) is dict:
            return {key: shrunk(item) for key, item in value.items()}
        return small.setdefault(value, _SMALLEST + len(small)) if type(value) is int and value > 0 else value

    def within(settings: dict[str, object]) -> None:
        for name, value in settings.items():
            if isinstance(name, str) and _is_limit(name):
                settings[name] = shrunk(value)
            elif type(value) is dict and not str(name).startswith("_"):
                within(value)

    holders = list(holders)
    for holder in holders:
        within(vars(holder))
    for holder in holders:
        for name in set(_class_limits(holder.__class__)) - vars(holder).keys():
            value = getattr(holder, name, None)
            if type(value) is int and value > SHAPE[1]:
                vars(holder)[name] = shrunk(value)
                if getattr(holder, name) == value:
                    raise Declined(f"{type(holder).__name__}.{name} is a limit that a probe cannot show")
    if _SMALLEST + len(small) > SHAPE[1] - 3:
        raise Declined("it has more window sizes than a probe can tell apart")
    return small


def unshown(module: nn.Module, run: Callable[[], list[Tensor]]) -> str | None:
    """Returns the name of a large setting that the module reads, and that changes `run` when it is small."""
    names = code_of(type(module)).names
    suspects = [
        (settings, name, value)
        for settings in map(vars, (module, *filter(is_config, vars(module).values())))
        for name in sorted(names & settings.keys())
        if type(value := settings[name]) is int and value > SHAPE[1]
        if not re.search("layer|_id$|heads|hidden_size|vocab", name)
    ]
    with torch.no_grad():
        before = run() if suspects else []
        for settings, name, value in suspects:
            settings[name] = _SMALLEST
            try:
                after = run()
            except Exception:  # The setting is a size.
                continue
            finally:
                settings[name] = value
            if len(after) != len(before) or not all(map(torch.equal, after, before)):
                return name
    return None
