"""This module holds what one call of a backbone hands to its layers and their mixers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..._compat.graphs import is_observed
from ...block.branch import Branch
from ...block.dropout import draw_key
from ...block.kept_casts import Casts
from ...block.linear import Linear
from ...block.norm import BlockNorm
from ...block.recompute import Recompute
from ...ops._accumulation import WeightProducts
from ...ops._self_attention import Heads
from ...ops._two_way_spans import TwoWaySpans
from .layout import Layout
from .masks import GivenMasks
from .options import Options
from .stats import Stats


class BranchWeights(NamedTuple):
    """These are a branch's norms and projections, which do not depend on the batch. They serve one call."""

    norm: BlockNorm | None
    linears: list[Linear]  # The output projection comes last.
    post: BlockNorm | None


# It has weights that were read before the wait for the batch, by the ids of their pattern and their layer.
ReadAhead = dict[tuple[int, int], BranchWeights | None]


class LinearConverter(Protocol):
    """A converter changes how a branch's projections multiply, as FP8 does."""

    def __call__(
        self,
        context: "LayerContext",
        layer: nn.Module,
        owners: tuple[nn.Module, nn.Module],
        branch: Branch,
        x: Tensor,
    ) -> Branch:
        """Returns `branch` with another kind of linear layer. `owners` are its first and last projections."""


@dataclass(frozen=True)
class LayerContext:
    """It travels as an argument, so a checkpoint runs a layer again with its own batch's layout.

    Attributes:
        masks: Says whether a mask is the usual one, where code that was not probed may have built it.
        windows: In a probe, the small window that stands for each real one.
        key_of: In a capture, returns where on the device a module's block will find its dropout key.
        lacks_room: `recompute="auto"` has found that "cheap" does not fit this batch.
        spans: The tokens that see later ones in this layer, by its mask.
        casts: Where micro-batches keep their weights' casts.
        products: In a capture, what may take over the products that make the weights' gradients.
        read_ahead: Each branch takes its weights out of this, if they are there.
    """

    layout: Layout
    options: Options
    stats: Stats
    recompute: Recompute = Recompute.CHEAP
    masks: GivenMasks | None = None
    windows: dict[int, int] | None = None
    key_of: Callable[[nn.Module], Tensor] | None = None
    convert_linears: LinearConverter | None = None
    lacks_room: bool = False
    spans: TwoWaySpans | None = None
    casts: Casts | None = None
    products: WeightProducts | None = None
    read_ahead: ReadAhead | None = None

    @property
    def backend(self) -> str:
        return self.options.backend

    @property
    def is_captured(self) -> bool:
        return self.key_of is not None

    @property
    def keeps_padding(self) -> bool:
        return self.masks is not None and self.masks.keeps_padding

    def on(self, device: torch.device) -> "LayerContext":
        layout = self.layout.to(device)
        return self if layout is self.layout else replace(self, layout=layout)

    def draw_key(self, owner: nn.Module, device: torch.device) -> int | Tensor:
        return draw_key(device) if self.key_of is None else self.key_of(owner)

    def kept_casts(self) -> Casts | None:
        """Returns None under a checkpoint of either kind, which is there to save memory."""
        if self.casts is None or self.is_captured:
            return self.casts
        return self.casts if torch.is_grad_enabled() and not is_observed() else None

    def window(self, real: int | None) -> int | None:
        return real if real is None or self.windows is None else self.windows[real]

    def heads(self, heads: Heads) -> Heads:
        if self.windows is None and self.spans is None:
            return heads
        return heads._replace(window=self.window(heads.window), spans=self.spans)

    def with_spans(self, arguments: Mapping[str, object], window: int | None) -> "LayerContext":
        """Returns the context for a layer whose one mask may let spans of tokens see each other both ways."""
        names, segments = mask_names(arguments), self.layout.segments
        is_plain_run = segments.tree is segments.cache is segments.shares is None
        if self.masks is None or self.keeps_padding or len(names) != 1 or not is_plain_run:
            return self
        spans = self.masks.spans_of(arguments[names[0]], window, segments.cu_seqlens.device)
        return self if spans is None else replace(self, spans=spans)

    def has_usual_masks(self, arguments: Mapping[str, object], window: int | None) -> bool:
        """Returns whether our attention, which computes no pad position, gives what these masks ask for."""
        if self.masks is None:
            return True
        given = (arguments[name] for name in mask_names(arguments))
        if self.spans is not None:
            device = self.spans.queries.device
            return {self.masks.spans_of(mask, window, device) for mask in given} == {self.spans}
        return not self.keeps_padding and all(self.masks.is_usual(mask, window) for mask in given)


def mask_names(arguments: Mapping[str, object]) -> list[str]:
    return [name for name, value in arguments.items() if "mask" in name and value is not None]


def blank_mask(like: Tensor) -> Tensor:
    """Returns an empty 4-D mask. transformers passes it on as it is, and code that used it would fail."""
    return like.new_empty((1, 1, 0, 0), dtype=torch.bool)
