"""A module's call: its arguments by name, and its own code run with some children called in another way."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from typing import Any

from torch import Tensor, nn

_ABSENT = object()


@lru_cache(maxsize=1024)
def _parameters(forward: Any) -> tuple[tuple[str, ...], frozenset[str]]:
    found = list(inspect.signature(forward).parameters.values())[1:]
    positional = tuple(p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return positional, frozenset(p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def parameter_names(module: nn.Module) -> frozenset[str]:
    return _parameters(type(module).forward)[1]


class Arguments(dict[str, Any]):
    """In the order of the call, so that those given by position are passed on by position."""

    positional = 0
    first = "hidden_states"

    @classmethod
    def of(cls, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Arguments":
        names = _parameters(type(module).forward)[0]
        if len(args) > len(names):
            names = (*names, *(f"#{number}" for number in range(len(args) - len(names))))
        found = cls(zip(names, args, strict=False))
        if found.keys() & kwargs.keys():
            raise TypeError(f"forward() got multiple values for {', '.join(found.keys() & kwargs.keys())}")
        found.update(kwargs)
        found.positional, found.first = (
            len(args),
            names[0] if names and names[0] in found else "hidden_states",
        )
        return found

    @property
    def x(self) -> Any:
        return self.get(self.first)

    def changed(self, values: dict[str, Any]) -> "Arguments":
        found = Arguments(self | values)
        found.positional, found.first = self.positional, self.first
        return found

    def with_x(self, x: Tensor) -> "Arguments":
        return self.changed({self.first: x})

    def split(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        rest = dict(self)
        return tuple(map(rest.pop, islice(self, self.positional))), rest

    def pass_to(self, function: Callable[..., Any], *before: Any, **more: Any) -> Any:
        args, kwargs = self.split()
        return function(*before, *args, **kwargs, **more)


def first_of(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def with_first(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return change(result) if isinstance(result, Tensor) else type(result)([change(result[0]), *result[1:]])


def as_result(y: Tensor, results: int | None) -> Any:
    """`results` is the length of the tuple that a module returns. The rest are weights and caches."""
    return y if results is None else (y, *[None] * (results - 1))


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map_tensors(change, item) for item in value)
    return change(value) if isinstance(value, Tensor) else value


class Proxy:
    """Looks like `module`, but a call goes to `call`."""

    __slots__ = ("_call", "_module")

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        object.__setattr__(self, "_module", module)
        object.__setattr__(self, "_call", call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._module, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # type: ignore[override]
        return type(self._module)


@contextmanager
def viewed(module: Any, children: dict[str, Any]) -> Iterator[Any]:
    """A second object with the module's class and state, whose code finds `children` in place of its own.

    The module itself is not touched, so calls may overlap. What the code assigns is handed back to it.
    """
    if not children:
        yield module
        return
    view, before = object.__new__(type(module)), module.__dict__ | children
    view.__dict__.update(before)
    try:
        yield view
    finally:
        for name, value in view.__dict__.items():
            if before.get(name, _ABSENT) is not value:
                module.__dict__[name] = value
