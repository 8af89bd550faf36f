"""This module runs a stand-in on a small padded batch, and records its layers' and their children's calls."""

import copy
from collections import UserDict
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from ..core.calls import Arguments, Result, first_of, tensors_in
from .stand_in import LowRankLinear

# The length is a prime, so that no other axis of a tensor is likely to have that size.
SHAPE = (2, 13)
_SIMPLE = (Tensor, tuple, bool, int, float, str, type(None))


def probe_mask(right_only: bool) -> Tensor:
    mask = torch.ones(SHAPE, dtype=torch.long)
    mask[1, 8:] = 0
    if not right_only:
        mask[0, :2] = mask[1, 3] = 0
    return mask


class DeterministicDropout(TorchFunctionMode):
    """Dropout halves its input, so that runs can be compared and it still shows."""

    on_count: Callable[[], None] | None = None

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if func is F.dropout:
            return args[0] * 0.5 if kwargs["p"] and kwargs["training"] else args[0]
        if func is F.scaled_dot_product_attention and kwargs.get("dropout_p"):
            return func(*args, **kwargs | {"dropout_p": 0.0}) * 0.5
        result = func(*args, **kwargs)
        if func is torch.arange and len(result) == SHAPE[1] and self.on_count is not None:
            self.on_count()
        return result


@dataclass
class TracedCall:
    """It records one call of a module, and the calls of its children.

    Layers may share tensors through a mapping. `arguments` then has a copy of it, so that a probe's own calls
    disturb no other. `found` is what it held before the call, and `left` is what the call put there.
    """

    module: nn.Module
    arguments: Arguments
    x: Any  # x and y copy the first argument and result, which a layer may go on to change in place.
    y: Any = None
    result: Any = None
    counts_positions: bool = False  # It counts them from its input's length, which is wrong on one row.
    children: dict[str, list["TracedCall"]] = field(default_factory=dict)
    found: dict[Hashable, object] = field(default_factory=dict)
    left: dict[Hashable, object] = field(default_factory=dict)

    @property
    def results(self) -> int | None:
        return None if isinstance(self.result, Tensor) else len(self.result)

    @property
    def is_on_tokens(self) -> bool:
        return all(isinstance(t, Tensor) and t.ndim > 2 and t.shape[:2] == SHAPE for t in (self.x, self.y))

    @property
    def others(self) -> dict[str, list[Tensor]]:
        """Returns the tensors in each argument but the first."""
        found = {name: tensors_in(x) for name, x in self.arguments.items() if name != self.arguments.first}
        return {name: tensors for name, tensors in found.items() if tensors}

    @property
    def shares_state(self) -> bool:
        return not all(isinstance(value, _SIMPLE) for value in self.arguments.values())

    @property
    def mapping(self) -> str | None:
        """Returns the name of the mapping through which it may share tensors, if it has no other way to."""
        names = [name for name, value in self.arguments.items() if not isinstance(value, _SIMPLE)]
        is_one = len(names) == 1 and isinstance(self.arguments[names[0]], dict | UserDict)
        return names[0] if is_one else None

    def again(self, x: Tensor) -> Tensor:
        # The copy is for a module that changes its input in place.
        return first_of(self.arguments.with_x(x.clone()).pass_to(self.module))


@contextmanager
def tracing(layers: nn.ModuleList, deep: Container[nn.Module]) -> Iterator[list[TracedCall]]:
    """Yields the layers' calls, in order. Below those of the `deep` ones lie their children's."""
    calls: list[TracedCall] = []
    running: list[TracedCall] = []
    mappings: list[dict[Hashable, object]] = []

    def watch(module: nn.Module, name: str | None) -> list[RemovableHandle]:
        def before(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            arguments = Arguments.of(module, args, kwargs)
            call = TracedCall(
                module, arguments, arguments.x.clone() if isinstance(arguments.x, Tensor) else None
            )
            (calls if name is None or not running else running[-1].children.setdefault(name, [])).append(call)
            running.append(call)
            mappings.append({} if call.mapping is None else arguments[call.mapping])
            if call.mapping is not None:
                call.found, arguments[call.mapping] = dict(mappings[-1]), copy.copy(mappings[-1])

        def after(_: nn.Module, args: object, result: Result) -> None:
            call = running.pop()
            call.left = {key: x for key, x in mappings.pop().items() if call.found.get(key) is not x}
            call.result, tensors = result, tensors_in(result)
            call.y = tensors[0].clone() if tensors and tensors[0] is first_of(result) else None

        return [
            module.register_forward_pre_hook(before, with_kwargs=True),
            module.register_forward_hook(after),
        ]

    def on_count() -> None:
        if running:
            running[-1].counts_positions = True

    with ExitStack() as stack:
        for layer in dict.fromkeys(layers):
            watched = [(None, layer), *layer.named_children()]
            watched += [
                x for child in layer.children() for x in child.named_children() if type(x[1]) is LowRankLinear
            ]
            watched = watched if layer in deep else watched[:1]
            for name, module in {module: (name, module) for name, module in watched}.values():
                for handle in watch(module, name):
                    stack.enter_context(handle)
        stack.enter_context(mode := DeterministicDropout())
        mode.on_count = on_count
        yield calls


def token_axis(tensors: list[Tensor]) -> int | None:
    """Returns the tokens' axis from the end, or None unless all have their tokens along the same one."""
    axes = {tuple(axis - x.ndim for axis, size in enumerate(x.shape) if size == SHAPE[1]) for x in tensors}
    return next(iter(axes))[0] if len(axes) == 1 and len(next(iter(axes))) == 1 else None
