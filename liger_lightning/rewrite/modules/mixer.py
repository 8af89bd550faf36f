"""Mixers are the children of a layer that look across tokens, or read positions. This is their protocol."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor, nn

from ...block.memory import LayerWidths
from ..core.calls import Arguments, Result, first_of, map_tensors
from ..core.layer_context import LayerContext
from ..probing.compare import first_alike, runs_alike
from ..probing.trace import TracedCall
from .block import BranchForm
from .leaf import LeafKind

# For each argument that has a value for each token, this has its name and the tokens' axis from the end.
TokenAxes = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class MixerSignature:
    """It says how a layer calls its mixer.

    Attributes:
        own: The arguments that the layer makes, which have real tokens alone.
        passed: The arguments that come from the backbone, for the padded batch.
        results: The length of the tuple that it returns, or None for a bare tensor.
        shares_state: An argument lets it share tensors with other layers.
    """

    own: tuple[str, ...]
    passed: TokenAxes
    masks: tuple[str, ...]
    results: int | None
    shares_state: bool

    def padded(self, context: LayerContext, arguments: Arguments) -> Arguments:
        """Returns the arguments as the original model would give them."""
        layout, tokens = context.layout, sum(context.layout.segments.lengths)

        def from_a_layer(x: Tensor) -> Tensor:
            # What the backbone passes may be an earlier layer's result.
            return layout.restore(x) if x.shape[:2] == (1, tokens) and tokens != layout.shape[1] else x

        changes = {name: from_a_layer for name, _ in self.passed if name in arguments}
        changes |= dict.fromkeys(self.own, layout.restore)
        return arguments.changed(
            {name: map_tensors(change, arguments[name]) for name, change in changes.items()}
        )


def compacted(arguments: Arguments, axes: TokenAxes, context: LayerContext) -> Arguments:
    """Returns the arguments without the padding of those that `axes` names."""
    along = context.layout.compact_along
    return arguments.changed(
        {
            name: map_tensors(partial(along, axis=axis), arguments[name])
            for name, axis in axes
            if name in arguments
        }
    )


class MixerStrategy(ABC):
    """A strategy runs a mixer on real tokens. A subclass is a frozen dataclass, listed in `registry.MIXERS`.

    Only `recognise` and `run` must be given. The defaults of the rest are safe.
    """

    # Its own code runs on the padded batch, just as in the original model.
    keeps_padding: ClassVar[bool] = False
    # It is causal attention, which is right only where the layer's mask is the usual one.
    is_attention: ClassVar[bool] = False
    # It reads the examples' boundaries from `cu_seqlens` on the device, and needs no mask.
    takes_boundaries: ClassVar[bool] = False
    # It is right where the segments are the nodes of a prefix tree, as `attend` and `segments_of` are.
    takes_trees: ClassVar[bool] = False
    # It has a rewrite for calls that bring no layout too.
    leaf: ClassVar[LeafKind | None] = None

    @classmethod
    @abstractmethod
    def recognise(cls, probe: "MixerProbe") -> "MixerStrategy | None":
        """Returns the strategy for the probe's module, once the probe has accepted it."""

    @abstractmethod
    def run(
        self, signature: MixerSignature, context: LayerContext, module: nn.Module, arguments: Arguments
    ) -> Result:
        """Returns what the module would, for the real tokens of `context.layout` as one row."""

    @property
    def window(self) -> int | None:
        """Returns how many tokens each one sees, if that is limited."""
        return None

    @property
    def crosses_tokens(self) -> bool:
        return True

    @property
    def can_be_replayed(self) -> bool:
        """Returns whether a CUDA graph of it is right for any batch of the same size."""
        return self.takes_boundaries or not self.crosses_tokens

    @property
    def can_fork(self) -> bool:
        """Returns whether several examples can go on from one run of tokens."""
        return self.takes_trees or self.keeps_padding or not self.crosses_tokens

    @property
    def reads_positions(self) -> bool:
        """Returns whether it may take its tokens' positions from the backbone, as RoPE does."""
        return True

    def can_decode(self, module: nn.Module, signature: MixerSignature) -> bool:
        """Returns whether `generate` may give it one token of each row.

        It may if every op by which it crosses tokens keeps its past in `Segments.cache`.
        """
        return False

    def query_heads(self, module: nn.Module) -> int | None:
        """Returns how many heads ranks can divide among them, if only our attention mixes its tokens."""
        return None

    @property
    def branch_form(self) -> BranchForm | None:
        """Returns what gives the block a core for this mixer, if the block can run it."""
        return None

    @staticmethod
    def saved_widths(module: nn.Module) -> LayerWidths | None:
        """Returns the module's part of the memory model, where its projections alone do not tell that."""
        return None

    @staticmethod
    def reference_bytes(module: nn.Module) -> int:
        """Returns the bytes for each token that the module's own code takes in `verify`, if they are many."""
        return 0

    @staticmethod
    def as_defined(model: nn.Module, in_a_probe: bool) -> AbstractContextManager[object]:
        """Returns a context in which the model's own mixers of this kind can serve as the reference."""
        return nullcontext()

    @staticmethod
    def original_rounds_away(
        part: nn.Module, name: str, ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]
    ) -> bool:
        """Returns whether `verify` should overlook that result, because the original loses it in rounding."""
        return False


@dataclass(frozen=True)
class MixerProbe:
    """It tries strategies on a stand-in's traced call.

    Attributes:
        real: The module that the traced one stands for.
        crosses: False for a module that only reads its tokens' positions.
    """

    context: LayerContext
    call: TracedCall
    real: nn.Module
    signature: MixerSignature
    crosses: bool

    def run(self, strategy: MixerStrategy, x: Tensor) -> Tensor:
        arguments, compact = self.call.arguments, self.context.layout.compact
        own = [name for name in self.signature.own[1:] if isinstance(arguments[name], Tensor)]
        given = arguments.changed({name: compact(arguments[name]) for name in own})
        return first_of(strategy.run(self.signature, self.context, self.call.module, given.with_x(x)))

    def accepts(self, strategy: MixerStrategy) -> bool:
        """Returns whether it gives the traced output. `first` is the thorough test."""
        return runs_alike(self.context, self.call, partial(self.run, strategy))

    def first(self, candidates: Iterable[MixerStrategy]) -> MixerStrategy | None:
        """Returns the first candidate whose outputs and gradients are the module's, at several scales."""
        return first_alike(self.context, self.call, candidates, self.run)
