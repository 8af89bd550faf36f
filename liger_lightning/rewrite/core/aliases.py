"""This module lets a pass take gradients of a model's weights without touching the weights themselves."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ..._compat.modules import parameters_of


@contextmanager
def aliased_weights(modules: Iterable[nn.Module]) -> Iterator[dict[Tensor, Tensor]]:
    """Swaps each trained weight for an alias, which has no hook and no stream. Yields them by weight."""
    places = [(own, name, x) for own in map(parameters_of, modules) for name, x in own.items()]
    places = [(own, name, x) for own, name, x in places if x is not None and x.requires_grad]
    aliases: dict[Tensor, Tensor] = {}
    try:
        for own, name, weight in places:
            own[name] = aliases.setdefault(weight, nn.Parameter(weight.detach()))
        yield aliases
    finally:
        for own, name, weight in places:
            own[name] = weight
