"""This module holds what the cores of recurrent mixers share: their weights, and their memory model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from ..ops._chunks import CHUNK
from ..ops._delta_mixer import DeltaSegments
from .branch import Core
from .gate import OutputGate
from .recompute import Recompute
from .record import Record

_Saved = TypeVar("_Saved", bound=Record)


@dataclass(frozen=True)
class RecurrentMemory:
    """This is such a mixer's `MixerMemory`, from its convolution's width and the state of each value."""

    convolved: int
    state_size: int
    # The backward pass works in so many tensors as wide as the convolution, and as the output.
    copies: ClassVar[tuple[int, int]]

    def saved(self, qkv: int, mixed: int, normed: int, level: Recompute, is_long: bool) -> int:
        if level.reruns_layer:
            return 0
        return qkv + normed + mixed + (self.convolved if level.keeps_activations else 0)

    def scratch(self, mixed: int) -> int:
        # The last term is each chunk's state, and its gradient.
        return self.copies[0] * self.convolved + self.copies[1] * mixed + 2 * mixed * self.state_size // CHUNK

    def backward_bytes(self, qkv: int, mixed: int, work: int) -> int:
        return (self.convolved + self.scratch(mixed)) * work


class RecurrentCore(Core[_Saved]):
    def __init__(self, weights: list[Any], gate: OutputGate, rows: DeltaSegments | None) -> None:
        """`weights` are the convolution's weight and its bias or None, and then the recurrence's own."""
        self.weights, self.gate, self.rows = weights, gate, rows
        self.wants = tuple(x is not None and x.requires_grad for x in weights)

    def _wanted(self, values: Sequence[Tensor | None]) -> list[Tensor]:
        return [x for x, wanted in zip(values, self.wants, strict=True) if wanted and x is not None]

    def trained(self) -> list[Tensor]:
        return self.gate.trained() + self._wanted(self.weights)
