"""This module captures the layers for one capacity: a graph of their forward pass, and a few of backward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import starmap
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn

from ...._compat.graphs import TorchDispatchMode
from ...._compat.modules import parameters_of
from ...._compat.operators import OpOverload, reads_values
from ...._compat.tensors import tree_leaves
from ....block.recompute import Recompute
from ....ops._attention import Segments
from ...core.aliases import aliased_weights
from ...core.calls import first_of
from ...core.declined import Declined
from ...core.layer_context import LayerContext, blank_mask
from ...core.layout import Layout
from ..layer import run_layer, user_checkpoints
from .accumulation import FixedCasts, LaterProducts, Product, large_among
from .capacity import Capacity, Table
from .inputs import MASK, SHARED_KEYS, Inputs, Layer, Slots
from .lent_keys import LentKeys
from .pool import Pool

# A group's gradients are copied out of the pool before the next group runs, so the pool holds few of them,
# and DDP can start on the first ones early.
GROUP_BYTES = 2**28


@dataclass
class LayerGroup:
    """These layers in a row share one backward graph. `slots` say where their trained weights are.

    `sources` are the places of their per-layer inputs that need a gradient, and `source_grads` those.
    `large` are the places of the large `grads`. `products` have been left out of the graph.
    """

    layers: range
    slots: list[tuple[dict[str, Tensor], str]]
    backward: Callable[[], None] | None = None
    grads: tuple[Tensor | None, ...] = ()
    large: tuple[int, ...] = ()
    products: tuple[Product, ...] = ()
    sources: tuple[int, ...] = ()
    source_grads: tuple[Tensor | None, ...] = ()

    @property
    def weights(self) -> list[Tensor]:
        return list(starmap(getitem, self.slots))


def groups_of(layers: list[Layer]) -> list[LayerGroup]:
    groups: list[LayerGroup] = []
    for number, layer in enumerate(layers):
        holders = list(map(parameters_of, layer.module.modules()))
        first, slots = number, {x: (own, name) for own in holders for name, x in own.items() if _trains(x)}
        if groups and sum(x.nbytes for x in (*groups[-1].weights, *slots)) <= GROUP_BYTES:
            last = groups.pop()
            first, slots = last.layers.start, dict(zip(last.weights, last.slots, strict=True)) | slots
        groups.append(LayerGroup(range(first, number + 1), list(slots.values())))
    return groups


def _trains(weight: Tensor | None) -> bool:
    return weight is not None and weight.requires_grad


class OnlyReplayable(TorchDispatchMode):
    """It stops a layer's own code before it voids the capture, or builds a value of this one call into it."""

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            raise Declined("a layer's own code draws random numbers, as dropout does")
        devices = {x.device.type for x in tensors if x.ndim or "copy" in name}
        devices |= {torch.device(kwargs["device"]).type} if kwargs.get("device") and "copy" in name else set()
        if reads_values(func, args, kwargs) or len(devices) > 1:
            raise Declined(f"a layer's own code waits for the device, in {name}")
        return func(*args, **kwargs)


@contextmanager
def _apart_from_training(modules: list[nn.Module]) -> Iterator[None]:
    """Keeps the capture from the weights' hooks and streams, and from autocast's cache."""
    caches_casts = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        with aliased_weights(modules), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches_casts)


class Capture:
    """It holds the layers' graphs for one capacity.

    Its tensors are lent by the pool. They hold until another capture of that pool is replayed.
    """

    def __init__(self, capacity: Capacity, groups: list[LayerGroup]) -> None:
        self.capacity, self.groups = capacity, [replace(group) for group in groups]
        self.drawers: dict[int, int] = {}  # It maps each block that has dropout to the row of its key.
        self.dx: Tensor | None = None
        self.casts: FixedCasts | None = None  # The caller sets them where gradients accumulate.

    def record(
        self,
        pool: Pool,
        size: float,
        layers: list[Layer],
        modules: list[nn.Module],
        inputs: Inputs,
        contexts: list[LayerContext],
    ) -> None:
        """Captures the graphs.

        `size` is about what the pool will need. `contexts` has each layer's context.
        """
        device, tokens = inputs.x.device, self.capacity.tokens
        # A capture runs on aliases of the weights, so it reads them anew.
        contexts = [replace(x, read_ahead=None) for x in contexts]
        self.table = table = Table.empty(self.capacity, 2 * len(layers), device)
        segments = Segments(table.cu_seqlens, (tokens,), tokens, None, False, True, tree=table.tree)
        layout = Layout((1, tokens), None, segments)
        ends: list[tuple[Tensor, Tensor, LaterProducts | None]] = []
        lent = LentKeys()
        with _apart_from_training(modules), contexts[0].stats.capturing() as self.stats:
            with pool.capture() as self.forward:
                pool.grow_to(size)
                # These stay to the end, so that the forward pass can be replayed once more on them.
                sources = [
                    x.new_empty(shape)
                    for (x, _), shape in zip(inputs.sources, inputs.shapes(tokens), strict=True)
                ]
                y = sources[0].requires_grad_(inputs.x.requires_grad)
                for place in inputs.trained:
                    sources[place].requires_grad_()
                for group in self.groups:
                    group.sources = tuple(inputs.trained_by(group.layers))
                    y = x = y.detach().requires_grad_(y.requires_grad)
                    if not layers[group.layers.start].is_block:  # Its code may work in place.
                        y = x.clone()
                    later = LaterProducts(group.weights) if self.casts else None
                    for number in group.layers:
                        context = replace(contexts[number], layout=layout, masks=None, key_of=self._key_of)
                        context = replace(context, casts=self.casts, products=later)
                        y = _run(layers[number], context, inputs, number, [y, *sources[1:]], lent)
                    ends.append((x, y, later))
                    lent.end_group()
                dy: Tensor | None
                dy = top = torch.empty_like(y)
            self.sources, self.y = [pool.lent(x.detach()) for x in sources], pool.lent(y.detach())
            self.dy = pool.lent(top)
            del x, y
            with torch.autocast(device.type, enabled=False):
                for group in reversed(self.groups):
                    dy = self._record_backward(pool, group, *ends.pop(), dy, sources, lent)
            self.dx = None if dy is None else pool.lent(dy)
        if self.casts:
            self.casts.record()

    def _record_backward(
        self,
        pool: Pool,
        group: LayerGroup,
        x: Tensor,
        y: Tensor,
        later: LaterProducts | None,
        dy: Tensor | None,
        sources: list[Tensor],
        lent: LentKeys,
    ) -> Tensor | None:
        keys, dkeys = lent.take_last_group()
        if not y.requires_grad:
            return None
        assert dy is not None
        own, borrowed = [*group.weights, *(sources[place] for place in group.sources)], lent.leaves()
        leaves = [*own, *borrowed, x] if x.requires_grad else [*own, *borrowed]
        with pool.capture() as group.backward:
            grads = torch.autograd.grad([y, *keys], leaves, [dy, *dkeys], allow_unused=True)
            lent.add_gradients(grads[len(own) : len(own) + len(borrowed)])
        held = tuple(None if x is None else pool.lent(x) for x in grads[: len(own)])
        group.grads, group.source_grads = held[: len(group.slots)], held[len(group.slots) :]
        group.large, group.products = large_among(group.grads), later.lent(pool) if later else ()
        return grads[-1] if x.requires_grad else None

    def _key_of(self, owner: nn.Module) -> Tensor:
        return self.table.keys[self.drawers.setdefault(id(owner), len(self.drawers))]


def _run(
    layer: Layer, context: LayerContext, inputs: Inputs, number: int, sources: list[Tensor], lent: LentKeys
) -> Tensor:
    def value_of(x: object) -> object:
        if type(x) is Slots:
            return x.of(sources)
        return blank_mask(sources[0]) if x is MASK else lent.mapping if x is SHARED_KEYS else x

    given = {name: value_of(x) for name, x in inputs.arguments[number].items()}
    arguments, plan = (
        inputs.calls[number].changed(given).with_x(inputs.hidden_states(number, sources)),
        layer.plan,
    )
    context = replace(context, spans=inputs.spans_of(number, sources))
    if user_checkpoints(layer.module):
        context = replace(context, recompute=Recompute.FULL)
    if not layer.is_block:
        with OnlyReplayable():
            return first_of(arguments.pass_to(run_layer, plan, context, layer.module))
    assert plan.whole is not None
    y = plan.whole.run(layer.module, arguments.x, arguments, context)
    if y is None:
        raise Declined("the layers' dtypes do not suit their input")
    context.stats.note("block", layer.module)
    return y
