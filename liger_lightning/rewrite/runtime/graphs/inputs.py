"""This module holds the layers' calls back until all have been made, and sorts their arguments."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...._compat.graphs import is_observed
from ...core.calls import Arguments, Result, as_result, tensors_in
from ...core.declined import Declined
from ...core.layer_context import LayerContext
from ...discovery.plans import IDLE, LayerPlan

_CONSTANTS = (type(None), bool, int, float, str)
MASK = object()


class Slots(NamedTuple):
    """It stands for an argument that has a value for each token, as places in `Inputs.sources`."""

    places: tuple[int, ...]
    kind: type | None  # It is the type of the sequence that holds them, if there is one.

    def of(self, tensors: list[Tensor]) -> object:
        found = [tensors[place] for place in self.places]
        return found[0] if self.kind is None else self.kind(found)


@dataclass(frozen=True)
class Layer:
    """It holds a layer with its plan, and what a capture must know of it."""

    module: nn.Module
    plan: LayerPlan
    is_block: bool
    axes: dict[str, int]  # It reads these arguments for each token.
    windows: frozenset[int | None]

    @classmethod
    def of(cls, module: nn.Module, plan: LayerPlan) -> "Layer":
        is_block = plan.whole is not None and plan.whole.can_run(module)
        axes = dict(plan.reads + tuple(axis for mixer in plan.mixers for axis in mixer.signature.passed))
        if is_block:
            axes = {name: axis for name, axis in axes.items() if name == "position_embeddings"}
        return cls(module, plan, is_block, axes, frozenset(mixer.strategy.window for mixer in plan.mixers))


class DeferredLayers:
    """It stands for the hidden states between layers, so that code which uses them fails."""

    def __init__(self, layers: list[Layer], run: Callable[[list[Arguments]], Tensor]) -> None:
        self.layers, self.run, self.calls = layers, run, list[Arguments]()
        self.has_run = False

    def call(self, number: int, /, *args: object, **kwargs: object) -> Result:
        layer = self.layers[number]
        given = Arguments.of(layer.module, args, kwargs)
        if number != len(self.calls) or (number and given.x is not self):
            raise Declined("its layers do not simply follow each other")
        self.calls.append(given)
        if len(self.calls) < len(self.layers):
            return as_result(self, layer.plan.results)  # type: ignore[arg-type]
        if is_observed() or not torch.is_grad_enabled():
            raise Declined("it checkpoints its layers")
        self.has_run, calls, self.calls = True, self.calls, []
        return as_result(self.run(calls), layer.plan.results)


class Inputs:
    """It holds the tensors to copy into a graph, with their tokens' axes, and the layers' other arguments."""

    def __init__(self, layers: list[Layer], calls: list[Arguments], context: LayerContext) -> None:
        self.calls, self.x, self.shape = calls, calls[0].x, context.layout.shape
        if type(self.x) is not Tensor or self.x.ndim != 3 or self.x.shape[:2] != self.shape:
            raise Declined("the layers' input is not a plain (batch, length, width) tensor")
        self.sources, self._places = [(self.x, 1)], dict[int, Slots]()
        self.arguments = [self._read(layer, call, context) for layer, call in zip(layers, calls, strict=True)]

    def _read(self, layer: Layer, call: Arguments, context: LayerContext) -> dict[str, object]:
        if context.masks is not None and (
            layer.plan.unseen_argument(call)
            or not all(context.has_usual_masks(call, x) for x in layer.windows)
        ):
            raise Declined("the call has a mask or an input of its own, as for images")
        found: dict[str, object] = {}
        for name, value in call.items():
            if name == call.first:
                continue
            if name in layer.axes and value is not None:
                found[name] = self._places.get(id(value)) or self._slots(name, value, layer.axes[name])
            elif layer.is_block or name in IDLE:
                found[name] = None
            elif isinstance(value, _CONSTANTS):
                found[name] = value
            elif "mask" in name:
                found[name] = MASK
            else:
                raise Declined(f"the layers are given {name}")
        return found

    def _slots(self, name: str, value: object, axis: int) -> Slots:
        tensors, first = tensors_in(value), len(self.sources)
        for x in tensors:
            if x.requires_grad or x.device != self.x.device or x.shape[axis:][:1] != self.shape[1:]:
                raise Declined(f"the layers are given {name}")
            self.sources.append((x, axis + x.ndim))
        kind = None if isinstance(value, Tensor) else type(value)
        self._places[id(value)] = slots = Slots(tuple(range(first, len(self.sources))), kind)
        return slots

    def shapes(self, tokens: int) -> list[tuple[int, ...]]:
        """Returns the shapes of the sources, as one row of so many tokens."""
        shapes = []
        for x, axis in self.sources:
            shape = [*x.shape[:axis], tokens, *x.shape[axis + 1 :]]
            if axis and shape[axis - 1] == self.shape[0]:
                shape[axis - 1] = 1
            shapes.append(tuple(shape))
        return shapes

    def signature(self) -> Hashable:
        """Returns a key that is equal for calls that one capture can serve, if it is large enough."""
        device = self.x.device.type
        return (
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            self.x.requires_grad,
            *(x.dtype for x, _ in self.sources),
            *self.shapes(0),
            *(tuple(arguments.items()) for arguments in self.arguments),
        )
