"""All that a probe's verdict on a module depends on: as a key to verdicts, and as a quick watch."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.modules import CHILDREN, HOOKS, buffers_of, children_of, is_bookkeeping, whole_shape
from ..._compat.transformers import IMPLEMENTATIONS
from ..._compat.wrappers import unwrapped
from ..core.declined import Declined
from ..core.patch import foreign_patch
from .code import Code, class_of, code_of, held_code, is_config
from .probe import sandbox
from .stand_in import has_bias, own_weights, widths

_SCALARS = (bool, int, float, str, type(None), torch.dtype, Enum)
# Trainers set these on a config at any time. They choose what a call returns, not what it computes.
_IDLE = {"use_cache", "return_dict", "output_hidden_states", "output_attentions", "architectures", "dtype"}
_IDLE |= {"torch_dtype", "transformers_version", "bos_token_id", "eos_token_id", "id2label", "label2id"}
_MOST_VERDICTS = 512
# A module that changes at every call would spend its time in probes.
MOST_CHANGES_IN_A_ROW = 8


class _Fingerprints:
    """`indices` is False to overlook which layer of its model a module is."""

    def __init__(self, indices: bool) -> None:
        self.indices = indices
        self.configs: dict[int, Any] = {}
        self.codes: dict[type, Code] = {}

    def of(self, module: nn.Module | None) -> Hashable:
        if module is None:
            return None
        if found := widths(module):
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
        held = held_code(module, self.codes[kind])
        reached = held and self.value([x for *_, x in held.bindings] + held.containers)
        return (
            *(self.codes[kind], foreign_patch(module), settings, reached),
            tuple((name, whole_shape(getattr(module, name))) for name in weights),
            tuple((name, self.value(value)) for name, value in buffers_of(module).items()),
            tuple((name, self.of(child)) for name, child in children_of(module).items()),
        )

    def value(self, value: Any) -> Any:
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
        if isinstance(getattr(value, "__self__", None), nn.Module):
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
    """Equal for modules that one probe can speak for. Linear layers count by their widths alone."""
    return _Fingerprints(indices).of(module)


_verdicts: dict[Hashable, tuple[Any, str | None]] = {}


def verdict(probe: Callable[..., Any], module: nn.Module, *options: Hashable) -> Any:
    """`probe(module, *options)`, which is run once for all modules that are alike."""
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
    return found[0]


_class_verdicts: dict[Any, tuple[Code, Any]] = {}


def forget_changed_classes() -> None:
    """Once for each forward of a model: reading a layer must stay cheap."""
    for key in [key for key, (code, _) in _class_verdicts.items() if not code.holds()]:
        del _class_verdicts[key]


def class_verdict(probe: Callable[..., Any], module: nn.Module, *state: Hashable) -> Any:
    """What `probe` found for this class of module in this state; None if it declined."""
    key = probe, type(module), state
    if (known := _class_verdicts.get(key)) is None:
        found = None
        with sandbox(), suppress(Declined):
            found = probe(module, *state)
        known = _class_verdicts[key] = code_of(class_of(module)), found
    return known[1]


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, set) else value


def down_to_linears(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in children_of(module).values():
        if child is not None and not widths(child):
            yield from down_to_linears(child)


class Watch:
    """Sees in microseconds that a fingerprint may have changed. It must not keep `root` alive."""

    def __init__(self, root: nn.Module, below: list[nn.Module]) -> None:
        self.below, self.kinds = below, [type(module) for module in (root, *below)]
        self.getters, configs = [], {}
        for module in (root, *below):
            state = vars(module)
            names = [name for name in state if not (is_bookkeeping(name) or isinstance(state[name], Tensor))]
            names += ["forward"] * ("forward" in state and module is not root)
            self.getters.append(itemgetter(CHILDREN, *HOOKS, *names))
            pending = [state[name] for name in names]
            while pending:
                if is_config(config := pending.pop()) and id(config) not in configs:
                    configs[id(config)] = vars(config)
                    pending += vars(config).values()
        self.states, self.configs = [vars(module) for module in below], list(configs.values())
        sizes, values = self._now(root)
        self.expected = sizes, [tuple(map(_copied, own)) for own in values]
        self.expected_configs = _copied(self.configs)
        by_class = {kind: code_of(kind) for kind in {class_of(module) for module in (root, *below)}}
        codes = [
            *by_class.values(),
            *filter(None, (held_code(x, by_class[class_of(x)]) for x in (root, *below))),
        ]
        self.bindings = list({(x[0], x[1]): x for code in codes for x in code.bindings}.values())

    def _now(self, root: nn.Module) -> tuple[list[int], list[Any]]:
        states = [vars(root), *self.states]
        return list(map(len, states)), [get(state) for get, state in zip(self.getters, states, strict=True)]

    def holds(self, root: nn.Module) -> bool:
        for get, name, value in self.bindings:
            if get(name) is not value:
                return False
        try:
            return (
                self._now(root) == self.expected
                and self.configs == self.expected_configs
                and [type(root), *map(type, self.below)] == self.kinds
            )
        except (KeyError, RuntimeError, ValueError):  # An attribute is gone, or has become an array.
            return False
