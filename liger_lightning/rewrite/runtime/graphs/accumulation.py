"""Where gradients accumulate, this module takes the work on large weights out of the layers' graphs.

A graph writes to fixed addresses, and `.grad` has none. So the products that make those weights' gradients
follow each replay as plain launches. Their casts lie outside the pool, where other captures leave them alone.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ...._compat.graphs import copies_of
from ....block.kept_casts import KeptCast, key_of
from ....ops._accumulation import InPlace, already_added
from ....ops._precision import product
from .pool import Pool

# A pass over fewer bytes takes the device less time than the host needs to spare it.
LEAST_BYTES = 2**22
# The pool holds a product's operands in place of its result. They may be this many times as large.
MOST_GROWTH = 2


class Product(NamedTuple):
    """`dy.T @ x` is the gradient of a group's weights at `places`, one above the other."""

    places: tuple[int, ...]
    dy: Tensor
    x: Tensor
    dtype: torch.dtype


class LaterProducts:
    """It collects the products that are left out of a group's backward graph, during its capture."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._places = {id(x): place for place, x in enumerate(weights)}
        self._products: list[Product] = []

    def take(self, owners: Sequence[int], dy: Tensor, x: Tensor, dtype: torch.dtype) -> list[Tensor] | None:
        size = dy.shape[1] * x.shape[1] * dtype.itemsize
        is_worth_it = size >= LEAST_BYTES and dy.nbytes + x.nbytes <= MOST_GROWTH * size
        if not (is_worth_it and all(owner in self._places for owner in owners)):
            return None
        self._products.append(Product(tuple(self._places[owner] for owner in owners), dy, x, dtype))
        return cast("list[Tensor]", [None for _ in owners])

    def lent(self, pool: Pool) -> tuple[Product, ...]:
        """Ends the group's capture. The operands hold until the pool's next replay."""
        products, self._products = self._products, []
        return tuple(own._replace(dy=pool.lent(own.dy), x=pool.lent(own.x)) for own in products)


def large_among(grads: Sequence[Tensor | None]) -> tuple[int, ...]:
    """Returns the places of the gradients that are worth adding in place."""
    return tuple(place for place, x in enumerate(grads) if x is not None and x.nbytes >= LEAST_BYTES)


def gradients(
    weights: Sequence[Tensor],
    in_pool: Sequence[Tensor | None],
    large: Sequence[int],
    products: Sequence[Product],
    into: InPlace,
) -> list[Tensor | None]:
    """Returns what autograd is to get for a group's weights, right after its backward graph's replay."""
    grads: list[Tensor | None] = [None] * len(weights)
    to_copy = {place: grad for place, grad in enumerate(in_pool) if grad is not None}
    for place in large:
        if (total := into.total(id(weights[place]), to_copy[place].dtype)) is not None:
            grads[place] = already_added(total.add_(to_copy.pop(place)))
    for place, copy in zip(to_copy, copies_of(list(to_copy.values())), strict=True):
        grads[place] = copy
    for places, dy, x, dtype in products:
        parts: Sequence[Tensor] | None = into.take([id(weights[place]) for place in places], dy, x, dtype)
        if parts is None:
            parts = product(dy.t(), x, dtype).split_with_sizes([len(weights[place]) for place in places])
        for place, part in zip(places, parts, strict=True):
            earlier = grads[place]  # Layers may share a weight.
            grads[place] = part if earlier is None or earlier.is_sparse else earlier + part
    return grads


class FixedCasts:
    """It holds the casts that all captures of one pool read, and a graph that brings them up to date."""

    def __init__(self, pool: Pool, device: torch.device) -> None:
        self.pool, self.device, self.bytes = pool, device, 0
        self.is_fresh = False  # They have been refreshed for the forward that is under way.
        self._kept: dict[Hashable, tuple[KeptCast, list[Tensor]]] = {}
        self._graph: Callable[[], None] | None = None

    def of(self, weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor | None:
        if (key := key_of(weights, dtype)) is None or sum(x.nbytes for x in weights) < LEAST_BYTES:
            return None
        if key not in self._kept:
            with self.pool.outside():
                kept = KeptCast(weights, dtype)
            # A weight that is replaced must be freed. The snapshot then stops every replay.
            self._kept[key] = kept, [self.pool.lent(x.detach()) for x in weights]
            self.bytes, self._graph = self.bytes + kept.matrix.nbytes, None
        return self._kept[key][0].matrix

    def record(self) -> None:
        """Follows each capture of the layers, which may have asked for new casts."""
        if self._graph is not None or not self._kept:
            return
        for kept, _ in self._kept.values():
            kept.forget()
        with self.pool.capture() as graph:
            for kept, weights in self._kept.values():
                kept.refresh(weights)
        self._graph, self.is_fresh = graph, False

    def refresh(self, is_ahead: bool = False) -> None:
        """It is called right before each replay, and has nothing to do if it was called ahead of that."""
        if self._graph is not None and not self.is_fresh:
            self._graph()
        self.is_fresh = is_ahead
