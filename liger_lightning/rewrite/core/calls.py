"""This module names a call's arguments, and runs a module's own code with some children taken over."""

import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar, cast

from torch import Tensor, nn

_T = TypeVar("_T")
_ABSENT = object()
# A layer or a mixer returns its hidden states alone, or first in a tuple.
Result = Tensor | tuple[Any, ...]


@lru_cache(maxsize=1024)
def _parameters(forward: Callable[..., object]) -> tuple[tuple[str, ...], frozenset[str]]:
    found = list(inspect.signature(forward).parameters.values())[1:]
    positional = tuple(p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return positional, frozenset(p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))


def parameter_names(module: nn.Module) -> frozenset[str]:
    return _parameters(type(module).forward)[1]


def embedding_of(model: nn.Module) -> nn.Module:
    return cast("Callable[[], nn.Module]", model.get_input_embeddings)()


def head_of(model: nn.Module) -> nn.Module:
    """Returns the module that makes a Hugging Face model's logits. It is None for a model without one."""
    return cast("Callable[[], nn.Module]", model.get_output_embeddings)()


class Arguments(dict[str, Any]):
    """It holds a call's arguments by name. Those that were given by position are passed on by position."""

    positional = 0
    first = "hidden_states"

    @classmethod
    def of(cls, module: nn.Module, args: tuple[object, ...], kwargs: Mapping[str, object]) -> "Arguments":
        names = _parameters(type(module).forward)[0]
        if len(args) > len(names):
            names = (*names, *(f"#{number}" for number in range(len(args) - len(names))))
        found = cls(zip(names, args, strict=False))
        if found.keys() & kwargs.keys():
            raise TypeError(f"forward() got multiple values for {', '.join(found.keys() & kwargs.keys())}")
        found.update(kwargs)
        found.positional = len(args)
        found.first = names[0] if names and names[0] in found else "hidden_states"
        return found

    @property
    def x(self) -> Any:
        """Returns the first argument, which for a layer or a mixer is the hidden states."""
        return self.get(self.first)

    def changed(self, values: Mapping[str, object]) -> "Arguments":
        found = Arguments(self)
        found.update(values)
        found.positional, found.first = self.positional, self.first
        return found

    def with_x(self, x: Tensor | None) -> "Arguments":
        return self.changed({self.first: x})

    def split(self) -> tuple[tuple[object, ...], dict[str, object]]:
        rest = dict(self)
        return tuple(map(rest.pop, islice(self, self.positional))), rest

    def pass_to(self, function: Callable[..., _T], *before: object, **more: object) -> _T:
        args, kwargs = self.split()
        return function(*before, *args, **kwargs, **more)


def first_of(result: Result) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def with_first(result: Result, change: Callable[[Tensor], Tensor]) -> Result:
    return change(result) if isinstance(result, Tensor) else type(result)([change(result[0]), *result[1:]])


def as_result(y: Tensor, results: int | None) -> Result:
    """Returns `y` first in a tuple of length `results`, whose other places are for weights and caches."""
    return y if results is None else (y, *[None] * (results - 1))


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(change: Callable[[Tensor], Tensor], value: _T) -> _T:
    if type(value) is tuple or type(value) is list:
        items = [map_tensors(change, item) for item in cast("list[object]", value)]
        return cast(_T, items if type(value) is list else tuple(items))
    return cast(_T, change(value)) if isinstance(value, Tensor) else value


def map_output(change: Callable[[Tensor], Tensor], output: _T) -> _T:
    """Changes each tensor of a model's output, which is a tuple or a mapping."""
    if not isinstance(output, MutableMapping):
        return map_tensors(change, output)
    for name, value in list(output.items()):
        output[name] = map_tensors(change, value)
    return output


class Proxy:
    """It looks like `module`, but a call goes to `call`."""

    __slots__ = ("_call", "_module")

    def __init__(self, module: nn.Module, call: Callable[..., object]) -> None:
        object.__setattr__(self, "_module", module)
        object.__setattr__(self, "_call", call)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._call(*args, **kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._module, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self._module)


@contextmanager
def viewed(module: nn.Module, children: Mapping[str, object] | None) -> Iterator[nn.Module]:
    """Yields a second object with the module's class and state, which has `children` in place of its own.

    The module itself is not touched, so calls may overlap. What its code assigns is handed back to it.
    """
    if not children:
        yield module
        return
    view, before = object.__new__(type(module)), {**module.__dict__, **children}
    view.__dict__.update(before)
    try:
        yield view
    finally:
        for name, value in view.__dict__.items():
            if before.get(name, _ABSENT) is not value:
                module.__dict__[name] = value
