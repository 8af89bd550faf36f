"""This module sorts the arguments of the layers' calls into a graph's inputs and its constants."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ....ops._two_way_spans import TwoWaySpans
from ...core.calls import Arguments, tensors_in
from ...core.declined import Declined
from ...core.layer_context import LayerContext
from ...core.layout import Layout
from ...discovery.plans import IDLE, LayerPlan
from ..deferred import added_before

_CONSTANTS = (type(None), bool, int, float, str)
MASK, SHARED_KEYS = object(), object()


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
    mappings: frozenset[str]  # Its attention shares keys and values through these arguments.

    @classmethod
    def of(cls, module: nn.Module, plan: LayerPlan) -> "Layer":
        is_block = plan.whole is not None and plan.whole.can_run(module)
        axes = dict(plan.reads + tuple(axis for mixer in plan.mixers for axis in mixer.signature.passed))
        if is_block:
            third = plan.whole.third if plan.whole else None
            read = "position_embeddings", third and third.argument
            axes = {name: axis for name, axis in axes.items() if name in read}
        windows = frozenset(mixer.strategy.window for mixer in plan.mixers)
        mappings = frozenset(mixer.sharing.argument for mixer in plan.mixers if mixer.sharing)
        return cls(module, plan, is_block, axes, windows, mappings)


class Inputs:
    """It holds the tensors to copy into a graph, with their tokens' axes, and the layers' other arguments.

    `trained` has the places of the sources, other than the first, that need a gradient. `added` maps a
    layer's number to the place of what is added to its input. `spans` maps it to the place of the flags of
    its two-way spans, and to how many spans a capture has room for.
    """

    def __init__(self, layers: list[Layer], calls: list[Arguments], context: LayerContext) -> None:
        self.calls, self.x, self.shape = calls, calls[0].x, context.layout.shape
        if type(self.x) is not Tensor or self.x.ndim != 3 or self.x.shape[:2] != self.shape:
            raise Declined("the layers' input is not a plain (batch, length, width) tensor")
        self.sources, self._places = [(self.x, 1)], dict[int, Slots]()
        self.arguments: list[dict[str, object]] = []
        self.spans: dict[int, tuple[int, int]] = {}
        for number, (layer, call) in enumerate(zip(layers, calls, strict=True)):
            own = layer.plan.with_spans(context, call)
            self.arguments.append(self._read(layer, call, own))
            if own.spans is not None:
                self.spans[number] = self._flags(own.spans, context.layout)
        self.added: dict[int, int] = {}
        for number, added in enumerate(map(added_before, calls)):
            if added is not None:
                self.added[number] = len(self.sources)
                self.sources.append((added, 1))
        self.trained = [place for place, (x, _) in enumerate(self.sources) if place and x.requires_grad]

    def _read(self, layer: Layer, call: Arguments, context: LayerContext) -> dict[str, object]:
        if context.masks is not None and (
            layer.plan.unseen_argument(call)
            or not all(context.has_usual_masks(call, x) for x in layer.windows)
        ):
            raise Declined("the layers get an input of their own, or a mask that we do not know")
        found: dict[str, object] = {}
        for name, value in call.items():
            if name == call.first:
                continue
            if name in layer.axes and value is not None:
                found[name] = self._places.get(id(value)) or self._slots(name, value, layer)
            elif name in layer.mappings:
                found[name] = SHARED_KEYS
            elif layer.is_block or name in IDLE:
                found[name] = None
            elif isinstance(value, _CONSTANTS):
                found[name] = value
            elif "mask" in name:
                found[name] = MASK
            else:
                raise Declined(f"the layers are given {name}")
        return found

    def _flags(self, spans: TwoWaySpans, layout: Layout) -> tuple[int, int]:
        if id(spans) not in self._places:
            self._places[id(spans)] = Slots((len(self.sources),), None)
            self.sources.append((layout.restore(spans.sees_next[None]).view(self.shape), 1))
        # The spare rows may make one more span.
        return self._places[id(spans)].places[0], max(1 << len(spans.segments.lengths).bit_length(), 16)

    def _slots(self, name: str, value: object, layer: Layer) -> Slots:
        tensors, first, axis = tensors_in(value), len(self.sources), layer.axes[name]
        for x in tensors:
            # A per-layer input has the hidden states' form, so its gradient can leave as theirs does.
            may_train = (name, -2) in layer.plan.reads and x.shape[:-1] == self.shape
            is_on_tokens = x.device == self.x.device and x.shape[axis:][:1] == self.shape[1:]
            if not is_on_tokens or (x.requires_grad and not may_train):
                raise Declined(f"the layers are given {name}")
            self.sources.append((x, axis + x.ndim))
        kind = None if isinstance(value, Tensor) else type(value)
        self._places[id(value)] = slots = Slots(tuple(range(first, len(self.sources))), kind)
        return slots

    def trained_by(self, layers: range) -> list[int]:
        """Returns those of `trained` that these layers read."""
        slots = (x for number in layers for x in self.arguments[number].values() if type(x) is Slots)
        places = {place for x in slots for place in x.places} | set(map(self.added.get, layers))
        return [place for place in self.trained if place in places]

    def hidden_states(self, number: int, sources: list[Tensor]) -> Tensor:
        """Returns a layer's input. The previous layer's output stands first among the graph's `sources`."""
        x, place = sources[0], self.added.get(number)
        return x if place is None else x + sources[place].to(x.dtype)

    def spans_of(self, number: int, sources: list[Tensor]) -> TwoWaySpans | None:
        """Returns a layer's two-way spans, from the graph's `sources`."""
        if number not in self.spans:
            return None
        place, most = self.spans[number]
        return TwoWaySpans.replayed(sources[place][0], most)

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
            *((x.dtype, x.requires_grad) for x, _ in self.sources),
            *self.shapes(0),
            tuple(self.added),
            tuple(self.spans.items()),
            *(tuple(arguments.items()) for arguments in self.arguments),
        )
