"""A plan holds what discovery has learned of a backbone. It is data: runtime/ runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

from torch import Tensor, nn

from ..._compat.modules import children_of
from ..._compat.wrappers import unwrapped
from ..core.calls import Arguments, Result
from ..core.layer_context import LayerContext
from ..modules.block import BlockPattern
from ..modules.mixer import MixerSignature, MixerStrategy, TokenAxes
from ..modules.shared_keys import SharedKeys

# Layers hand these arguments on without reading them.
IDLE = {"position_ids", "cache_position", "labels", "shift_labels", "logits_to_keep", "num_items_in_batch"}


@dataclass(frozen=True)
class MixerPlan:
    """It says how one child of a layer is called, and by which strategy it runs on real tokens."""

    name: str
    signature: MixerSignature
    strategy: MixerStrategy

    @property
    def needs_masks(self) -> bool:
        strategy = self.strategy
        return not strategy.takes_boundaries and (strategy.crosses_tokens or bool(self.signature.masks))

    @property
    def sharing(self) -> SharedKeys | None:
        """Returns how it shares keys and values with other layers, where all that it shares is known."""
        form = self.strategy.branch_form
        return None if form is None else form.sharing


@dataclass(frozen=True)
class LayerPlan:
    """It says how one layer can run on real tokens.

    Attributes:
        results: The length of the tuple that its forward returns, or None for a bare tensor.
        seen: The arguments that it had in the probe.
        reads: The arguments that its own code reads for each token.
        whole: The block that can replace all of it.
        halves: The branches that can run as half blocks, under its own code.
        has_one_branch: It has only a norm and one other child, so a half block is all of its work.
        takes_spans: Its one attention follows a mask that lets spans of tokens see each other both ways.
    """

    results: int | None
    seen: frozenset[str]
    reads: TokenAxes
    mixers: tuple[MixerPlan, ...]
    whole: BlockPattern | None = None
    halves: tuple[BlockPattern, ...] = ()
    has_experts: bool = False
    has_one_branch: bool = False
    takes_spans: bool = False

    def kind(self, halves: int) -> str | None:
        """Returns what the report calls this layer when so many of its halves are ours."""
        is_whole = self.has_one_branch or halves + self.has_experts >= 2
        return None if not halves else "block" if is_whole else "half_block"

    @property
    def is_known(self) -> bool:
        """Returns whether all of its branches are of a form that the block can run."""
        return self.whole is not None or self.kind(len(self.halves)) == "block"

    def with_spans(self, context: LayerContext, arguments: Arguments) -> LayerContext:
        """Returns the context with the two-way spans of the call's mask, if it has any that we can run."""
        if context.masks is None or not self.takes_spans:
            return context
        window = next(mixer.strategy.window for mixer in self.mixers if mixer.strategy.is_attention)
        return context.with_spans(arguments, window)

    def unseen_argument(self, arguments: Arguments) -> str | None:
        """Returns the name of a tensor that the probe did not give the layer, if the call has one."""
        unseen = (name for name in arguments.keys() - self.seen - IDLE if "mask" not in name)
        return next((name for name in unseen if isinstance(arguments[name], Tensor | tuple | list)), None)


@dataclass(frozen=True)
class BackbonePlan:
    """It says how a backbone's layers can run on real tokens.

    Attributes:
        path: The names that lead from the backbone to its list of layers.
        skips_mask: It runs without its mask, which then is never built.
        restores: Its own code works on the hidden states between layers, so they get their padding back.
        right_only: Its mixers see padding that comes before a token.
        validates_masks: Its masks depend on something that no probe can show, so each is checked.
        counts_columns: Its embeddings depend on a token's column, whatever `position_ids` say.
        needs_built_mask: Where it builds no mask, its tokens see later ones. So a wrapper must build one.
    """

    path: tuple[str, ...]
    layers: tuple[LayerPlan, ...]
    skips_mask: bool = False
    restores: bool = False
    right_only: bool = False
    validates_masks: bool = False
    counts_columns: bool = False
    needs_built_mask: bool = False

    @property
    def has_only_attention(self) -> bool:
        return all(x.strategy.is_attention for layer in self.layers for x in layer.mixers)

    @property
    def hands_on_only_states(self) -> bool:
        """Returns whether each layer's whole result goes, as it is, to the next layer."""
        return not self.restores and all(x.results is None or x.whole is not None for x in self.layers)

    @property
    def windows(self) -> set[int | None]:
        return {x.strategy.window for layer in self.layers for x in layer.mixers}

    @property
    def takes_trees(self) -> bool:
        """Returns whether each mixer reads a prefix tree as it is, with no copy for each row."""
        strategies = (x.strategy for layer in self.layers for x in layer.mixers)
        return all(x.takes_trees or not x.crosses_tokens for x in strategies)


class Executor(NamedTuple):
    """These functions run plans. Discovery is given them, so that it tests the very code that will run."""

    run_layer: Callable[..., Result]
    run_backbone: Callable[[nn.Module, BackbonePlan, LayerContext, Arguments], Result]


def layers_at(backbone: nn.Module, path: tuple[str, ...]) -> nn.ModuleList:
    for name in path:
        backbone = unwrapped(children_of(backbone)[name])
    return cast(nn.ModuleList, backbone)
