"""A fingerprint holds all that a probe's verdict on a module depends on, and is the key to that verdict."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from ..._compat.modules import buffers_of, children_of, is_bookkeeping, whole_shape
from ..._compat.transformers import IMPLEMENTATIONS
from ..._compat.wrappers import unwrapped
from ..core.declined import Declined
from ..core.patch import foreign_patch
from .code import Code, class_of, code_of
from .origin import is_config
from .probe import sandbox
from .stand_in import has_bias, own_weights, widths

_T = TypeVar("_T")
_SCALARS = (bool, int, float, str, type(None), torch.dtype, Enum)
# Trainers set these on a config at any time. They choose what a call returns, not what it computes.
_IDLE = {"use_cache", "return_dict", "output_hidden_states", "output_attentions", "architectures", "dtype"}
_IDLE |= {"torch_dtype", "transformers_version", "bos_token_id", "eos_token_id", "id2label", "label2id"}
_MOST_VERDICTS = 512


class _Fingerprints:
    """It makes fingerprints. `indices` is False to overlook which layer of its model a module is."""

    def __init__(self, indices: bool) -> None:
        self.indices = indices
        self.configs: dict[int, object] = {}
        self.codes: dict[type, Code] = {}

    def of(self, module: nn.Module | None, is_root: bool = False) -> Hashable:
        if module is None:
            return None
        if not is_root and (found := widths(module)):
            return found, has_bias(module)
        module = unwrapped(module)
        kind, weights = class_of(module), own_weights(module)
        if kind not in self.codes:
            self.codes[kind] = code_of(kind)
        settings = tuple(
            (name, self.value(value))
            for name, value in vars(module).items()
            if not (is_bookkeeping(name) or name in weights)
            if self.indices or not (type(value) is int and "layer" in name)
        )
        held = Code.of_attributes(module, self.codes[kind])
        reached = held and (held.state, self.value([x for *_, x in held.bindings]))
        return (
            *(self.codes[kind], foreign_patch(module), settings, reached),
            tuple((name, whole_shape(getattr(module, name))) for name in weights),
            tuple((name, self.value(value)) for name, value in buffers_of(module).items()),
            tuple((name, self.of(child)) for name, child in children_of(module).items()),
        )

    def value(self, value: object) -> object:
        if isinstance(value, _SCALARS):
            return type(value), repr(value)
        if isinstance(value, Tensor):
            return tuple(value.shape)
        if isinstance(value, list | tuple):
            return tuple(map(self.value, value))
        if isinstance(value, set | frozenset):
            return frozenset(map(self.value, value))
        if isinstance(value, dict):
            return tuple((str(key), self.value(item)) for key, item in value.items())
        if is_config(value):
            if id(value) not in self.configs:
                self.configs[id(value)] = None
                settings = {
                    name: item
                    for name, item in vars(value).items()
                    if name in IMPLEMENTATIONS
                    or not (name in _IDLE or name in ("_name_or_path", "_commit_hash"))
                }
                self.configs[id(value)] = type(value), self.value(settings)
            return self.configs[id(value)]
        if isinstance(value, partial):
            return self.value((value.func, value.args, value.keywords))
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            value = value.__func__
        if not callable(value) or isinstance(value, nn.Module):
            with suppress(TypeError):
                return type(value), self.value(
                    {n: x for n, x in vars(value).items() if isinstance(x, _SCALARS)}
                )
            return type(value)
        # A verdict must keep no model alive.
        with suppress(TypeError):
            hash(reference := weakref.ref(value))
            return reference
        return id(value)


def fingerprint(module: nn.Module, indices: bool = True) -> Hashable:
    """Returns what is equal for modules that one probe speaks for. Linear children count by their widths."""
    return _Fingerprints(indices).of(module, is_root=True)


_verdicts: dict[Hashable, tuple[object, str | None]] = {}


def verdict(probe: Callable[..., _T], module: nn.Module, *options: Hashable) -> _T:
    """Returns `probe(module, *options)`, which is run once for all modules that are alike."""
    key = probe, options, fingerprint(module)
    found = _verdicts.pop(key, None)
    if found is None:
        try:
            with sandbox():
                found = probe(module, *options), None
        except Declined as reason:
            found = None, str(reason)  # The exception's traceback would keep the module alive.
    _verdicts[key] = found
    if len(_verdicts) > _MOST_VERDICTS:
        del _verdicts[next(iter(_verdicts))]
    if found[1] is not None:
        raise Declined(found[1])
    return cast(_T, found[0])


_class_verdicts: dict[object, tuple[Code, Any]] = {}


def forget_changed_classes() -> None:
    """Drops the verdicts on classes whose code has changed.

    It runs once for each forward of a model, so that reading a layer stays cheap.
    """
    for key in [key for key, (code, _) in _class_verdicts.items() if not code.holds()]:
        del _class_verdicts[key]


def class_verdict(probe: Callable[..., _T], module: nn.Module, *state: Hashable) -> _T | None:
    """Returns what `probe` found for this class of module in this state, or None if it declined."""
    key = probe, type(module), state
    if (known := _class_verdicts.get(key)) is None:
        code, found = code_of(class_of(module)), None
        if not code.is_foreign:
            with sandbox(), suppress(Declined):
                found = probe(module, *state)
        known = _class_verdicts[key] = code, found
    if not known[0].is_foreign:
        return known[1]
    with suppress(Declined):  # Its instances may differ in any setting.
        return verdict(probe, module, *state)
    return None


def down_to_linears(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the module and all below it, but no linear layer below it."""
    yield module
    for child in children_of(module).values():
        if child is not None and not widths(child):
            yield from down_to_linears(child)
