"""Attention may leave its keys and values in a mapping, from which later layers take them."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..core.calls import Arguments
from ..core.layout import Layout
from ..probing.code import first_foreign
from ..probing.trace import SHAPE, TracedCall

_POSITIONS = ("position_embeddings", "position_ids", "cache_position")


@dataclass(frozen=True)
class SharedKeys:
    """It names the mapping's argument, and the entry that a layer reads or writes. It may do neither.

    An entry is the keys and the values, as (rows, heads, length, size). Ours have the real tokens alone.
    """

    argument: str
    reads: Hashable = None
    writes: Hashable = None

    def taken(self, arguments: Arguments, layout: Layout) -> list[Tensor]:
        """Returns the keys and values that it reads, on real tokens and with their heads side by side."""
        pair = () if self.reads is None else arguments[self.argument][self.reads]
        return [layout.compact(x.transpose(1, 2)).flatten(2) for x in pair]

    def leave(self, arguments: Arguments, x: Tensor, pair: Sequence[Tensor]) -> None:
        """Writes its entry, if it has one, from the (tokens, heads, size) tensors that the input `x` gave."""
        if self.writes is not None:
            entry = tuple(own.view(*x.shape[:2], *own.shape[1:]).transpose(1, 2) for own in pair)
            arguments[self.argument][self.writes] = entry

    def apart(self, arguments: Arguments, layout: Layout) -> Arguments:
        """Returns the arguments with a copy of the mapping, in which what it reads has its padding back."""
        mapping = copy.copy(arguments[self.argument])
        if self.reads is not None:
            pair = (x.detach().transpose(1, 2) for x in mapping[self.reads])
            mapping[self.reads] = tuple(layout.restore(x).transpose(1, 2) for x in pair)
        return arguments.changed({self.argument: mapping})


def _is_a_pair(entry: object) -> bool:
    return (
        type(entry) is tuple
        and len(entry) == 2
        and all(isinstance(x, Tensor) and x.ndim == 4 and x.shape[::2] == SHAPE for x in entry)
    )


def ways_of_sharing(call: TracedCall) -> list[SharedKeys]:
    """Returns what a traced attention may do with its mapping.

    Whatever else layers hand on, such as a choice of tokens, may matter only on rows longer than a probe's.
    So there is no way where there is anything else.
    """
    name, entries = call.mapping, [*call.found.values(), *call.left.values()]
    has_more = any(x not in _POSITIONS and "mask" not in x for x in call.others)
    if name is None or has_more or len(call.left) > 1 or not all(map(_is_a_pair, entries)):
        return []
    if first_foreign(call.module.modules()) is not None:
        return []
    if call.left:
        return [SharedKeys(name, writes=key) for key in call.left]
    return [SharedKeys(name), *(SharedKeys(name, reads=key) for key in call.found)]
